//! Makes `Acquire` idempotent. Calls with the same `request_id` share one request to the lock task.
//!
//! A `request_id` gives access to a lease id, so it is never logged, quoted in an error or sent to ZooKeeper.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    time::{sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{errors, handle::Locks, min_hold::MinHold, request::LockRequest};
use crate::{
    admission::{BUDGET, MemoryClass, Reservation},
    model::{Lease, Reason, RequestError, limits::MAX_WAIT},
};

/// How long a request keeps its queue position after its last call was cancelled. Covers a gRPC reconnect.
const RESEND_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// An estimate of a [`Record`] with its channels, its task and the longest `request_id`.
const RECORD_BYTES: usize = 2_560;

type Outcome = Option<Result<Lease, RequestError>>;

/// The requests that are waiting or hold a lease, by `request_id`.
#[derive(Clone)]
pub struct IdempotentRequests {
    locks: Locks,
    /// Calls attach and detach, and outcomes are published, only while this is locked.
    records: Arc<Mutex<HashMap<Arc<str>, Arc<Record>>>>,
}

struct Record {
    request_id: Arc<str>,
    request: LockRequest,
    min_hold: Option<Duration>,
    wait_deadline: Instant,
    /// Each attached call has a receiver.
    outcome: watch::Sender<Outcome>,
    resent: Notify,
    /// The last attached call has timed out, so no resend is expected.
    timed_out: CancellationToken,
    _memory: Reservation,
}

/// Removes a record when the lock task removes its waiter or lease.
struct RecordGuard(IdempotentRequests, Arc<Record>);

impl Drop for RecordGuard {
    fn drop(&mut self) {
        remove_record(&mut self.0.lock_records(), &self.1);
    }
}

impl IdempotentRequests {
    pub fn new(locks: Locks) -> Self {
        Self { locks, records: Arc::default() }
    }

    pub async fn acquire(
        &self,
        request_id: &str,
        mut request: LockRequest,
        min_hold: Option<Duration>,
    ) -> Result<Lease, RequestError> {
        let wait_deadline = Instant::now() + request.wait.unwrap_or(MAX_WAIT);
        let deadline = request.response_deadline.map_or(wait_deadline, |limit| limit.min(wait_deadline));
        loop {
            let (record, receiver, is_new) = self.attach_call(request_id, &request, min_hold, deadline)?;
            if is_new {
                self.start_request(&record);
                return self.wait_for_outcome(&record, receiver, None).await;
            }
            let granted_id = receiver.borrow().as_ref().and_then(|result| Some(result.as_ref().ok()?.id));
            if let Some(id) = granted_id {
                // A renewal proves that the lease is still valid, and gives this call a full `ttl`.
                match self.locks.renew(id, request.ttl).await {
                    Err(error) if error.reason == Reason::LeaseLost => {
                        remove_record(&mut self.lock_records(), &record);
                    }
                    result => return result,
                }
            } else {
                let timeout_at = (deadline < record.wait_deadline).then_some(deadline);
                match self.wait_for_outcome(&record, receiver, timeout_at.or(request.response_deadline)).await
                {
                    // The first call's `wait` has elapsed, and this call's has not.
                    Err(error) if record.is_wait_timeout(&error) && Instant::now() < deadline => {}
                    result => return result,
                }
            }
            request.wait = Some(wait_deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Also returns whether the record is new.
    fn attach_call(
        &self,
        request_id: &str,
        request: &LockRequest,
        min_hold: Option<Duration>,
        wait_deadline: Instant,
    ) -> Result<(Arc<Record>, watch::Receiver<Outcome>, bool), RequestError> {
        let mut records = self.lock_records();
        if let Some(record) = records.get(request_id) {
            record.validate_resend(request, min_hold)?;
            record.resent.notify_one();
            return Ok((record.clone(), record.outcome.subscribe(), false));
        }
        let (outcome, receiver) = watch::channel(None);
        let record = Arc::new(Record {
            request_id: request_id.into(),
            request: request.clone(),
            min_hold,
            wait_deadline,
            outcome,
            resent: Notify::new(),
            timed_out: CancellationToken::new(),
            _memory: BUDGET.reserve(MemoryClass::Interactive, RECORD_BYTES)?,
        });
        records.insert(record.request_id.clone(), record.clone());
        Ok((record, receiver, true))
    }

    /// Queues the request before it returns, which keeps the order of arrival.
    fn start_request(&self, record: &Arc<Record>) {
        let admitted = MinHold::new(&self.locks, &record.request, record.min_hold).and_then(|min_hold| {
            let guard = Box::new(RecordGuard(self.clone(), record.clone()));
            Ok((self.locks.acquire_with_guard(record.request.clone(), Some(guard))?, min_hold))
        });
        let (pending_lease, min_hold) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return self.publish_outcome(record, Err(error)),
        };
        let (requests, record) = (self.clone(), record.clone());
        tokio::spawn(async move {
            let result = tokio::select! {
                biased;
                result = pending_lease => result,
                () = requests.wait_until_abandoned(&record) => return,
            };
            requests.complete_request(&record, result, min_hold).await;
        });
    }

    async fn complete_request(
        &self,
        record: &Arc<Record>,
        mut result: Result<Lease, RequestError>,
        min_hold: Option<Box<MinHold>>,
    ) {
        if let Ok(lease) = &result {
            // No caller has received this lease, and a cancelled waiter must not block the lock.
            if self.remove_if_detached(record) {
                _ = self.locks.release(lease.id).await;
                return;
            }
            if let Some(min_hold) = min_hold
                && let Err(error) = min_hold.start(lease).await
            {
                result = Err(error);
            }
        }
        self.publish_outcome(record, result);
    }

    fn publish_outcome(&self, record: &Arc<Record>, result: Result<Lease, RequestError>) {
        let mut records = self.lock_records();
        if result.is_err() {
            remove_record(&mut records, record);
        }
        record.outcome.send_replace(Some(result));
    }

    /// Returns when the record has had no call for the grace period, and has been removed.
    async fn wait_until_abandoned(&self, record: &Arc<Record>) {
        loop {
            record.outcome.closed().await;
            tokio::select! {
                biased;
                () = record.resent.notified() => continue,
                () = record.timed_out.cancelled() => {}
                () = sleep(RESEND_GRACE_PERIOD) => {}
            }
            if self.remove_if_detached(record) {
                return;
            }
        }
    }

    async fn wait_for_outcome(
        &self,
        record: &Record,
        mut receiver: watch::Receiver<Outcome>,
        timeout_at: Option<Instant>,
    ) -> Result<Lease, RequestError> {
        tokio::select! {
            _ = receiver.wait_for(Option::is_some) => {}
            () = sleep_until(timeout_at.unwrap_or(record.wait_deadline).into()), if timeout_at.is_some() => {}
        }
        let _records = self.lock_records();
        let outcome = receiver.borrow().clone();
        drop(receiver);
        outcome.unwrap_or_else(|| {
            // A call that is still attached keeps its grace period.
            if record.outcome.is_closed() {
                record.timed_out.cancel();
            }
            Err(self
                .locks
                .get_unready_cause()
                .unwrap_or_else(|| errors::lock_busy(&record.request.names[0], None)))
        })
    }

    fn remove_if_detached(&self, record: &Arc<Record>) -> bool {
        let mut records = self.lock_records();
        let is_detached = record.outcome.is_closed();
        if is_detached {
            remove_record(&mut records, record);
        }
        is_detached
    }

    fn lock_records(&self) -> MutexGuard<'_, HashMap<Arc<str>, Arc<Record>>> {
        self.records.lock().expect("a panic ends the process")
    }
}

/// Keeps a later record that has the same `request_id`.
fn remove_record(records: &mut HashMap<Arc<str>, Arc<Record>>, record: &Arc<Record>) {
    if records.get(&record.request_id).is_some_and(|current| Arc::ptr_eq(current, record)) {
        records.remove(&record.request_id);
    }
}

impl Record {
    /// Whether `error` means that `wait` elapsed. During an outage, that is reported as `ZookeeperUnavailable`.
    fn is_wait_timeout(&self, error: &RequestError) -> bool {
        match error.reason {
            Reason::LockBusy => true,
            Reason::ZookeeperUnavailable => self.wait_deadline <= Instant::now(),
            _ => false,
        }
    }

    /// The error names no value of the first request, which may be another caller's.
    fn validate_resend(&self, resend: &LockRequest, min_hold: Option<Duration>) -> Result<(), RequestError> {
        let first = &self.request;
        let differences = [
            ("name or names", first.names != resend.names),
            ("mode or permits", first.mode != resend.mode),
            ("ttl", first.ttl != resend.ttl),
            ("owner", first.owner != resend.owner),
            ("parent_lease_id", first.parent != resend.parent),
            ("min_hold", self.min_hold != min_hold),
        ];
        let Some((field, _)) = differences.into_iter().find(|&(_, differs)| differs) else { return Ok(()) };
        let message = format!(
            "request_id is in use by an Acquire with a different {field}; use a new random id for each request"
        );
        Err(RequestError::new(Reason::RequestIdReused, message))
    }
}
