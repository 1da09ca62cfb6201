//! Operations of one slot that Redis applies atomically, and at most once.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

use super::{job::Job, script::Packer};
use crate::model::{Reason, RequestError};

/// The longest that a batch may take to reach Redis, and so to retain its leases when no reply arrives.
pub(super) const BATCH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Batch {
    /// Greater than the id of every earlier batch of this process.
    pub id: i64,
    pub slot: u16,
    pub jobs: Vec<Job>,
    pub packed_operations: Vec<u8>,
    pub has_writes: bool,
    /// Redis's clock when the first copy was sent.
    pub first_sent_ms: Option<i64>,
    /// No copy that was sent so far can apply after this.
    pub latest_deadline: Instant,
    /// When a copy first had an unknown outcome. From then on the batch must not change.
    pub outcome_unknown_since: Option<Instant>,
}

impl Batch {
    pub fn new(id: i64, jobs: Vec<Job>, now: Instant) -> Self {
        Self {
            id,
            slot: jobs[0].slot,
            packed_operations: Packer::pack_operations(jobs.iter().map(|job| &job.operation)),
            has_writes: jobs.iter().any(|job| job.operation.is_write()),
            jobs,
            first_sent_ms: None,
            latest_deadline: now,
            outcome_unknown_since: None,
        }
    }

    /// The deadline for a copy that is sent at `now`: within every lease that the batch relies on.
    pub fn compute_deadline(&self, now: Instant) -> Instant {
        self.jobs.iter().filter_map(|job| job.get_write_deadline()).fold(now + BATCH_TIMEOUT, Instant::min)
    }
}

/// The error for an operation that was not applied.
pub(super) fn create_unavailable_error(cause: impl Display) -> RequestError {
    RequestError::new(Reason::RedisUnavailable, format!("{cause}. This attempt changed nothing; retry it"))
}

/// The error for an operation that may have been applied.
pub(super) fn create_unknown_outcome_error(job: &Job, cause: impl Display) -> RequestError {
    if !job.operation.is_write() {
        create_unavailable_error(cause)
    } else if job.operation.is_idempotent {
        let message = format!("{cause}. The write may have applied; it is idempotent, so retry it unchanged");
        RequestError::new(Reason::RedisUnavailable, message)
    } else {
        let message = format!("{cause}. The write may have applied; a request_id would make a retry safe");
        RequestError::new(Reason::OutcomeUnknown, message)
    }
}
