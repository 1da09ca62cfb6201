//! The scheduler and the lease cache, on a virtual clock and a recording lease provider.

mod catalog;

use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Semaphore;

use super::*;
use crate::{
    lock::catalog::build_catalog_request,
    model::limits::MAX_CACHED_LEASES,
    proto::StockLine,
    stock::{
        Action, Operation,
        job::{JobState, ResponseReceiver},
        lease_cache::IDLE_TIMEOUT,
    },
};

const WAIT: Duration = Duration::from_secs(5);
const TTL: Duration = Duration::from_secs(10);

/// A request, and a reference that is dead once the request is withdrawn or its lease is released.
type RecordedRequest = (LockRequest, Weak<()>);

/// Keeps each request at the index of its [`CallerId`].
#[derive(Clone, Default)]
struct RecordingProvider {
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
    is_caching: bool,
}

impl LeaseProvider for RecordingProvider {
    fn request_lease(&self, request: LockRequest) -> Result<(CallerId, ReleaseOnDrop), RequestError> {
        let (mut requests, guard) = (self.requests.lock().unwrap(), Arc::new(()));
        requests.push((request, Arc::downgrade(&guard)));
        Ok((CallerId(requests.len() as u64 - 1), Box::new(guard)))
    }

    fn request_catalog_lease(&self, owner: Owner) -> Result<(CallerId, ReleaseOnDrop), RequestError> {
        self.request_lease(build_catalog_request(owner))
    }

    fn is_caching(&self) -> bool {
        self.is_caching
    }

    fn is_catalog_item(&self, stock_id: &str) -> bool {
        stock_id != "mapped"
    }

    fn get_unready_cause(&self) -> Option<RequestError> {
        None
    }
}

struct Fixture {
    scheduler: Scheduler<RecordingProvider>,
    now: Instant,
}

impl Fixture {
    fn new() -> Self {
        let template = Some("stock:{id}".parse().unwrap());
        let scheduler = Scheduler::new(RecordingProvider::default(), template, Owner::new("sales").unwrap());
        Self { scheduler, now: Instant::now() }
    }

    fn admit_sale(&mut self, stock_ids: &[&str]) -> ResponseReceiver {
        self.admit_job(JobClass::Interactive, stock_ids)
    }

    fn admit_job(&mut self, class: JobClass, stock_ids: &[&str]) -> ResponseReceiver {
        let lines = stock_ids.iter().map(|&stock_id| StockLine { stock_id: stock_id.into(), quantity: 1 });
        let operation = Operation { wait: WAIT, ..Operation::new(Action::Sell, lines.collect()) };
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let (job, receiver) = JobState::create(operation, class, 0, self.now, None, permit);
        self.scheduler.admit(job, self.now);
        receiver
    }

    fn count_requests(&self) -> usize {
        self.scheduler.provider.requests.lock().unwrap().len()
    }

    fn get_request(&self, index: usize) -> LockRequest {
        self.scheduler.provider.requests.lock().unwrap()[index].0.clone()
    }

    fn is_released(&self, index: usize) -> bool {
        self.scheduler.provider.requests.lock().unwrap()[index].1.strong_count() == 0
    }

    fn send_event(&mut self, index: usize, event: LockEvent) {
        self.scheduler.handle_lock_event(CallerId(index as u64), event, self.now);
    }

    /// Returns the jobs that became ready.
    fn grant_request(&mut self, index: usize) -> Vec<Job> {
        let names = self.get_request(index).names;
        let lease =
            Lease { id: LeaseId(0), names, token: 0, issued_at: self.now, valid_until: self.now + TTL };
        self.send_event(index, LockEvent::Held(lease));
        self.scheduler.take_ready_jobs().collect()
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.now += duration;
        self.scheduler.handle_tick(self.now);
        self.scheduler.admit_backlog(self.now);
    }
}

#[test]
fn sales_of_one_item_share_a_request_and_then_the_cached_lease() {
    let mut fixture = Fixture::new();
    let _receivers = [fixture.admit_sale(&["hat"]), fixture.admit_sale(&["hat"])];
    assert_eq!(fixture.grant_request(0).len(), 2);
    let _receiver = fixture.admit_sale(&["hat"]);
    assert_eq!(fixture.scheduler.take_ready_jobs().count(), 1);
    assert_eq!(fixture.count_requests(), 1);

    assert!(!fixture.is_released(0));
    fixture.advance_clock(IDLE_TIMEOUT);
    assert!(fixture.is_released(0));
    assert_eq!(fixture.scheduler.get_next_tick(fixture.now), None);
}

#[test]
fn contended_lease_serves_no_new_job_and_is_released_after_its_last() {
    for is_contended_before_grant in [false, true] {
        let mut fixture = Fixture::new();
        let _receiver = fixture.admit_sale(&["hat"]);
        if is_contended_before_grant {
            fixture.send_event(0, LockEvent::Contended);
        }
        let jobs = fixture.grant_request(0);
        if !is_contended_before_grant {
            fixture.send_event(0, LockEvent::Contended);
        }
        let _receiver = fixture.admit_sale(&["hat"]);
        assert_eq!((jobs.len(), fixture.count_requests(), fixture.scheduler.has_ready_jobs()), (1, 2, false));
        assert!(!fixture.is_released(0));
        drop(jobs);
        assert!(fixture.is_released(0));
    }
}

#[test]
fn lost_lease_ends_the_write_deadline_of_its_jobs() {
    let mut fixture = Fixture::new();
    let _receiver = fixture.admit_sale(&["hat"]);
    let jobs = fixture.grant_request(0);
    assert_eq!(jobs[0].get_write_deadline(), Some(fixture.now + TTL - TTL / 10));
    fixture.send_event(0, LockEvent::Ended(RequestError::new(Reason::LeaseLost, "session expired")));
    assert_eq!(jobs[0].get_write_deadline(), Some(fixture.now));
}

#[test]
fn waiting_cart_holds_no_cached_lease_and_requests_all_its_locks() {
    let mut fixture = Fixture::new();
    let _receiver = fixture.admit_sale(&["hat"]);
    fixture.grant_request(0);
    let _receiver = fixture.admit_sale(&["hat", "cap"]);
    assert_eq!(fixture.get_request(1).names.len(), 2);
    fixture.send_event(0, LockEvent::Contended);
    assert!(fixture.is_released(0));
}

#[test]
fn elapsed_wait_makes_one_try_once_whose_error_reaches_the_caller() {
    let mut fixture = Fixture::new();
    let mut receiver = fixture.admit_sale(&["hat"]);
    fixture.advance_clock(WAIT);
    assert!(fixture.is_released(0));
    assert_eq!(fixture.get_request(1).wait, Some(Duration::ZERO));
    let error = RequestError::new(Reason::LockBusy, "held by a recount");
    fixture.send_event(1, LockEvent::Ended(error.clone()));
    assert_eq!(receiver.try_recv().unwrap(), Err(error));
}

#[test]
fn cancelled_job_withdraws_its_request() {
    let mut fixture = Fixture::new();
    drop(fixture.admit_sale(&["hat"]));
    fixture.advance_clock(WAITING_TICK_INTERVAL);
    assert!(fixture.is_released(0));
}

#[test]
fn job_that_finds_its_queue_full_tries_once_and_waits_in_the_backlog_only_if_its_lock_is_busy() {
    let mut fixture = Fixture::new();
    let limit = MAX_PENDING_LOCK_REQUESTS;
    let _receivers = Vec::from_iter((0..limit + 2).map(|index| fixture.admit_sale(&[&index.to_string()])));
    let waits = [limit - 1, limit, limit + 1].map(|index| fixture.get_request(index).wait);
    assert_eq!(waits, [None, Some(Duration::ZERO), Some(Duration::ZERO)]);
    assert_eq!(fixture.grant_request(limit).len(), 1);

    fixture.send_event(limit + 1, LockEvent::Ended(RequestError::new(Reason::LockBusy, "held by a recount")));
    fixture.advance_clock(Duration::ZERO);
    assert_eq!(fixture.count_requests(), limit + 2);
    fixture.grant_request(0);
    fixture.advance_clock(Duration::ZERO);
    assert_eq!(fixture.get_request(limit + 2).wait, None);
    assert_eq!(fixture.grant_request(limit + 2).len(), 1);
}

#[test]
fn bulk_and_expiry_backlogs_leave_interactive_jobs_their_capacity() {
    let mut fixture = Fixture::new();
    let mut receivers = Vec::new();
    for class in [JobClass::Bulk, JobClass::Expiry] {
        receivers.extend((0..5_000).map(|index| fixture.admit_job(class, &[&format!("{class:?}-{index}")])));
    }
    let request_count = fixture.count_requests();
    assert!(request_count <= MAX_PENDING_LOCK_REQUESTS);
    let _receivers = [fixture.admit_sale(&["hat"]), fixture.admit_sale(&["hat", "cap"])];
    assert_eq!([0, 1].map(|offset| fixture.get_request(request_count + offset).wait), [None, None]);
}

#[test]
fn full_cache_evicts_the_least_recently_used_leases() {
    let mut fixture = Fixture::new();
    for index in 0..=MAX_CACHED_LEASES {
        let _receiver = fixture.admit_sale(&[&index.to_string()]);
        fixture.grant_request(index);
        fixture.now += Duration::from_micros(1);
    }
    assert!(fixture.is_released(0));
    assert!(!fixture.is_released(MAX_CACHED_LEASES / 2) && !fixture.is_released(MAX_CACHED_LEASES));
}

#[test]
fn drain_rejects_waiting_jobs_and_releases_cached_leases() {
    let mut fixture = Fixture::new();
    let _receiver = fixture.admit_sale(&["hat"]);
    fixture.grant_request(0);
    let mut receiver = fixture.admit_sale(&["cap"]);
    fixture.scheduler.drain(fixture.now);
    assert_eq!(receiver.try_recv().unwrap(), Err(RequestError::shutting_down()));
    assert!(fixture.is_released(0) && fixture.is_released(1));
}
