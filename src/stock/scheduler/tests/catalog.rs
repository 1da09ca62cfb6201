//! The scheduler with a catalog lease.

use super::*;
use crate::stock::{
    batch::BATCH_TIMEOUT,
    catalog_lease::{
        CATALOG_IDLE_TIMEOUT, MAX_EXCLUDED_ITEMS, MAX_IDLE_REPLACEMENTS, RETIREMENT_MARGIN, SUSPENSION,
    },
};

impl Fixture {
    /// Request 0 is a granted catalog lease.
    fn with_catalog_lease() -> Self {
        let mut fixture = Self::new();
        fixture.scheduler.provider.is_caching = true;
        let _responses = [fixture.admit_sale(&["a"]), fixture.admit_sale(&["b"])];
        assert_eq!(fixture.count_requests(), 1, "the first sales wait for the catalog lease");
        assert_eq!(fixture.grant_request(0).len(), 2);
        fixture
    }

    fn exclude_items(&mut self, index: usize, stock_ids: &[&str]) {
        let items = stock_ids.iter().map(|&id| id.into()).collect();
        self.send_event(index, LockEvent::Excluded(Arc::new(items)));
    }

    /// Returns the job if it is ready at once.
    fn try_sale(&mut self, stock_ids: &[&str]) -> Option<Job> {
        let _response = self.admit_sale(stock_ids);
        self.scheduler.take_ready_jobs().next()
    }

    fn list_names(&self, index: usize) -> Vec<String> {
        self.get_request(index).names.iter().map(|name| name.to_string()).collect()
    }
}

#[test]
fn sales_continue_under_contended_lease_which_is_released_after_its_last_job() {
    let mut fixture = Fixture::with_catalog_lease();
    fixture.exclude_items(0, &["a"]);
    fixture.send_event(0, LockEvent::Contended);
    let job = fixture.try_sale(&["b", "c"]).expect("other items don't wait for the replacement");
    assert_eq!(fixture.count_requests(), 2);

    fixture.exclude_items(1, &["a"]);
    fixture.grant_request(1);
    assert!(!fixture.is_released(0));
    drop(job);
    assert!(fixture.is_released(0));
    assert!(fixture.try_sale(&["a"]).is_none());
    fixture.exclude_items(1, &[]);
    assert!(fixture.try_sale(&["a"]).is_some(), "the exclusion ends with the intent");
}

#[test]
fn cart_with_excluded_or_mapped_item_requests_all_its_locks_and_holds_no_catalog_lease() {
    let mut fixture = Fixture::with_catalog_lease();
    fixture.exclude_items(0, &["a"]);
    let _responses = [fixture.admit_sale(&["b", "a"]), fixture.admit_sale(&["b", "mapped"])];
    assert_eq!(fixture.list_names(1), ["stock:a", "stock:b"]);
    assert_eq!(fixture.list_names(2), ["stock:b", "stock:mapped"]);
    fixture.send_event(0, LockEvent::Contended);
    fixture.grant_request(3);
    assert!(fixture.is_released(0));
}

#[test]
fn lost_catalog_lease_permits_no_further_write() {
    let mut fixture = Fixture::with_catalog_lease();
    let job = fixture.try_sale(&["a"]).unwrap();
    fixture.send_event(0, LockEvent::Ended(RequestError::shutting_down()));
    assert_eq!(job.get_write_deadline(), Some(fixture.now));
    assert!(fixture.try_sale(&["a"]).is_none());
    assert_eq!(fixture.list_names(1), fixture.list_names(0));
}

#[test]
fn idle_seller_releases_after_timeout_or_repeated_contention() {
    let mut fixture = Fixture::with_catalog_lease();
    fixture.advance_clock(CATALOG_IDLE_TIMEOUT / 2);
    assert!(!fixture.is_released(0));
    fixture.advance_clock(CATALOG_IDLE_TIMEOUT / 2);
    assert!(fixture.is_released(0));

    let mut fixture = Fixture::with_catalog_lease();
    for index in 0..MAX_IDLE_REPLACEMENTS {
        fixture.send_event(index, LockEvent::Contended);
        fixture.grant_request(index + 1);
    }
    fixture.send_event(MAX_IDLE_REPLACEMENTS, LockEvent::Contended);
    assert!(fixture.is_released(MAX_IDLE_REPLACEMENTS));
    assert_eq!(fixture.count_requests(), MAX_IDLE_REPLACEMENTS + 1);
}

#[test]
fn too_many_intents_or_a_rejection_suspend_the_catalog_lease() {
    let mut fixture = Fixture::with_catalog_lease();
    let items = (0..=MAX_EXCLUDED_ITEMS).map(|index| index.to_string()).collect();
    fixture.send_event(0, LockEvent::Excluded(Arc::new(items)));
    assert!(fixture.is_released(0));
    assert!(fixture.try_sale(&["a"]).is_none());
    assert_eq!(fixture.list_names(1), ["stock:a"]);

    fixture.advance_clock(SUSPENSION);
    let _response = fixture.admit_sale(&["b"]);
    assert_eq!(fixture.list_names(2), fixture.list_names(0));
    fixture.send_event(2, LockEvent::Ended(RequestError::shutting_down()));
    assert_eq!(fixture.list_names(3), ["stock:b"]);
}

/// Returns a job that still has lease 0, which lease 1 has replaced.
fn replace_lease_under_job(fixture: &mut Fixture) -> Job {
    let job = fixture.try_sale(&["b"]).unwrap();
    fixture.send_event(0, LockEvent::Contended);
    fixture.grant_request(1);
    job
}

#[test]
fn stalled_job_keeps_a_replaced_lease_only_until_its_batch_can_no_longer_apply() {
    let mut fixture = Fixture::with_catalog_lease();
    let job = replace_lease_under_job(&mut fixture);
    assert_eq!(job.get_write_deadline(), Some(fixture.now + BATCH_TIMEOUT));
    fixture.advance_clock(BATCH_TIMEOUT);
    assert!(!fixture.is_released(0));
    fixture.advance_clock(RETIREMENT_MARGIN);
    assert!(fixture.is_released(0));
}

#[test]
fn replaced_lease_that_is_lost_permits_no_further_write() {
    let mut fixture = Fixture::with_catalog_lease();
    let job = replace_lease_under_job(&mut fixture);
    fixture.send_event(0, LockEvent::Ended(RequestError::shutting_down()));
    assert_eq!(job.get_write_deadline(), Some(fixture.now));
}

#[test]
fn job_waiting_for_catalog_lease_is_not_polled_and_times_out_on_time() {
    let mut fixture = Fixture::new();
    fixture.scheduler.provider.is_caching = true;
    let (mut response, deadline) = (fixture.admit_sale(&["a"]), fixture.now + WAIT + FINAL_ATTEMPT_TIMEOUT);
    while let Some(tick_at) = fixture.scheduler.get_next_tick(fixture.now) {
        assert_eq!(tick_at, deadline.min(fixture.now + CATALOG_TICK_INTERVAL));
        fixture.advance_clock(tick_at - fixture.now);
    }
    assert_eq!(fixture.now, deadline);
    assert_eq!(response.try_recv().unwrap().unwrap_err().reason, Reason::ZookeeperUnavailable);
}

#[test]
fn idle_catalog_lease_is_released_at_its_only_tick() {
    let mut fixture = Fixture::with_catalog_lease();
    assert_eq!(fixture.scheduler.get_next_tick(fixture.now), Some(fixture.now + CATALOG_IDLE_TIMEOUT));
    fixture.advance_clock(CATALOG_IDLE_TIMEOUT);
    assert!(fixture.is_released(0));
    assert_eq!(fixture.scheduler.get_next_tick(fixture.now), None);
}

#[test]
fn drain_releases_catalog_lease_of_stalled_job() {
    let mut fixture = Fixture::with_catalog_lease();
    let job = fixture.try_sale(&["a"]).unwrap();
    fixture.scheduler.drain(fixture.now);
    assert_eq!(job.get_write_deadline(), Some(fixture.now + BATCH_TIMEOUT));
    assert!(!fixture.is_released(0));
    fixture.advance_clock(BATCH_TIMEOUT + RETIREMENT_MARGIN);
    assert!(fixture.is_released(0));
}
