//! An admitted operation, as it passes through the scheduler and the batcher.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    lease_cache::LeaseGuard,
    operation::{Operation, StockResponse},
};
use crate::{
    model::{
        Reason, RequestError,
        limits::{MAX_INTERACTIVE_BATCH_OPERATIONS, MAX_PIPELINE_LINES},
    },
    telemetry::{SLOW_CALL_THRESHOLD, SlowCall, log_slow_call},
};

/// How long ZooKeeper gets to respond to the try-once that follows an elapsed `wait`.
pub(super) const FINAL_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);

/// Each class has its own queues, which are served round-robin, so that none delays another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum JobClass {
    /// A single call, or a small batch.
    Interactive,
    /// A large batch, or a listing.
    Bulk,
    /// The sweeper's expiry of reservations.
    Expiry,
}

impl JobClass {
    pub const ALL: [Self; 3] = [Self::Interactive, Self::Bulk, Self::Expiry];

    /// The class of a caller's request.
    pub fn for_operation_count(operation_count: usize) -> Self {
        if operation_count <= MAX_INTERACTIVE_BATCH_OPERATIONS { Self::Interactive } else { Self::Bulk }
    }
}

/// Boxed, because a job moves through several queues that each have spare capacity.
pub(super) type Job = Box<JobState>;

pub(super) type ResponseReceiver = oneshot::Receiver<Result<StockResponse, RequestError>>;

pub(super) struct JobState {
    pub operation: Operation,
    pub class: JobClass,
    pub slot: u16,
    pub arrived_at: Instant,
    /// When the caller needs its response, whatever `wait` is.
    pub deadline: Option<Instant>,
    /// When `wait` elapsed and the final try-once started.
    pub final_attempt_since: Option<Instant>,
    /// When the job first had its locks.
    pub ready_since: Option<Instant>,
    /// The leases under which it writes. None is released while a job has it.
    pub leases: Vec<Arc<LeaseGuard>>,
    response: oneshot::Sender<Result<StockResponse, RequestError>>,
    _admission: OwnedSemaphorePermit,
}

impl JobState {
    pub fn create(
        operation: Operation,
        class: JobClass,
        slot: u16,
        arrived_at: Instant,
        deadline: Option<Instant>,
        _admission: OwnedSemaphorePermit,
    ) -> (Job, ResponseReceiver) {
        let (response, receiver) = oneshot::channel();
        let (final_attempt_since, ready_since, leases) = Default::default();
        let job = Self {
            operation,
            class,
            slot,
            arrived_at,
            deadline,
            final_attempt_since,
            ready_since,
            leases,
            response,
            _admission,
        };
        (Box::new(job), receiver)
    }

    pub fn respond(self, result: Result<StockResponse, RequestError>) {
        self.log_if_slow(&result);
        // The leases are dropped first, so that the caller's next request finds them released.
        drop(self.leases);
        _ = self.response.send(result);
    }

    fn log_if_slow(&self, result: &Result<StockResponse, RequestError>) {
        let duration = self.arrived_at.elapsed();
        if duration < SLOW_CALL_THRESHOLD || self.class == JobClass::Expiry {
            return;
        }
        let lock_wait = self.ready_since.map_or(duration, |since| since - self.arrived_at);
        log_slow_call(&SlowCall {
            operation: self.operation.action.into(),
            stock_id: self.operation.lines.first().map_or("", |line| &line.stock_id),
            lock_wait,
            redis_time: duration.saturating_sub(lock_wait),
            error_reason: result.as_ref().err().map(|error| error.reason),
        });
    }

    pub fn reject(self, error: RequestError) {
        self.respond(Err(error));
    }

    pub fn is_cancelled(&self) -> bool {
        self.response.is_closed()
    }

    /// Fails if more than a pipeline's worth of jobs are queued, and this one has used half of its time in the
    /// queue. A FIFO queue would otherwise spend all of Redis's time on replies that miss their deadlines. A bulk
    /// job queues behind its own batch, so it fails only at its deadline.
    pub fn check_queue_time(&self, queued_job_count: usize, now: Instant) -> Result<(), RequestError> {
        let is_backlogged = queued_job_count * self.operation.lines.len() > MAX_PIPELINE_LINES;
        let Some(deadline) = self.deadline.filter(|_| is_backlogged) else { return Ok(()) };
        let queue_time = now.saturating_duration_since(self.ready_since.unwrap_or(self.arrived_at));
        let min_remaining = if self.class == JobClass::Interactive { queue_time } else { Duration::ZERO };
        if now + min_remaining < deadline {
            return Ok(());
        }
        let message = format!(
            "the operation was not applied: after {} ms in the queue for Redis, too little of the call's \
             deadline remained; retry with backoff",
            queue_time.as_millis()
        );
        Err(RequestError::new(Reason::LimitReached, message).with("limit", MAX_PIPELINE_LINES))
    }

    /// When `wait`, or the final attempt after it, ends.
    pub fn get_lock_deadline(&self) -> Instant {
        let end = match self.final_attempt_since {
            Some(since) => since + FINAL_ATTEMPT_TIMEOUT,
            None => self.arrived_at + self.operation.wait,
        };
        self.deadline.map_or(end, |deadline| end.min(deadline))
    }

    /// The instant by which Redis must have applied the job. `None` if it needs no lock.
    pub fn get_write_deadline(&self) -> Option<Instant> {
        self.leases.iter().map(|lease| lease.get_write_deadline()).min()
    }
}
