//! Semaphores: locks with `permits`.

use std::{cell::Cell, collections::HashSet, time::Duration};

use futures_util::future::join_all;

use super::client::*;
use crate::{
    servers::{Direction, Fault},
    support::{Reason, TestEnvironment, assert_error},
};

#[tokio::test]
async fn release_of_any_permit_grants_the_next_waiter() {
    let environment = TestEnvironment::new().await;
    let sidecars = start_sidecars::<3>(configure_long_session(&environment)).await;
    let mut holders = Vec::new();
    for sidecar in &sidecars {
        holders
            .push((sidecar, sidecar.acquire_with(with_zero_wait(build_semaphore("pool", 3))).await.unwrap()));
    }
    assert_error(
        sidecars[0].acquire_with(with_zero_wait(build_semaphore("pool", 3))).await,
        Reason::LockBusy,
    );
    // With a local holder, LOCK_BUSY precedes the delete of the try-once's node, which must not be counted below.
    environment.wait_for_queue_length("pool", 3).await;
    let mut waiters = Vec::new();
    for sidecar in [2, 0, 0, 1, 2].map(|index| &sidecars[index]) {
        waiters.push((sidecar, sidecar.enqueue_waiter(&environment, build_semaphore("pool", 3)).await));
    }
    for holder_index in [1, 2, 0, 2, 1] {
        let (sidecar, lease) = holders.remove(holder_index);
        sidecar.release(&lease).await;
        let (sidecar, waiter) = waiters.remove(0);
        holders.push((sidecar, waiter.wait_for_grant().await.lease));
        if let Some((sidecar, waiter)) = waiters.first() {
            waiter.assert_pending(sidecar).await;
        }
    }
}

#[tokio::test]
async fn semaphore_reaches_but_never_exceeds_permits() {
    let environment = TestEnvironment::new().await;
    let sidecars = start_sidecars::<3>(configure_long_session(&environment)).await;
    let (active, max_active) = (Cell::new(0), Cell::new(0));
    join_all(sidecars.iter().cycle().take(12).map(async |sidecar| {
        let mut grant_count = 0;
        while grant_count < 15 || max_active.get() < 4 {
            let lease = sidecar.acquire_grant(build_semaphore("pool", 4)).await.lease;
            active.set(active.get() + 1);
            max_active.set(max_active.get().max(active.get()));
            tokio::time::sleep(Duration::from_millis(10)).await;
            active.set(active.get() - 1);
            sidecar.release(&lease).await;
            grant_count += 1;
        }
    }))
    .await;
    assert_eq!(max_active.get(), 4);
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn mismatched_permits_are_rejected() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let lease = a.acquire_grant(build_semaphore("pool", 2)).await.lease;
    for sidecar in [&a, &b] {
        let error =
            assert_error(sidecar.acquire_with(build_semaphore("pool", 3)).await, Reason::PermitsMismatch);
        assert_eq!(error.details["permits"], "2");
    }
    a.release(&lease).await;
    b.acquire_grant(build_semaphore("pool", 3)).await;
}

#[tokio::test]
async fn semaphore_holder_excludes_exclusive_and_shared_callers() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let hold = a.start_hold(build_semaphore("pool", 5)).await;
    assert_error(b.acquire_with(with_zero_wait(build_shared("pool"))).await, Reason::LockBusy);
    let writer = b.enqueue_waiter(&environment, build_exclusive("pool")).await;
    assert_error(a.acquire_with(with_zero_wait(build_semaphore("pool", 5))).await, Reason::LockBusy);
    drop(hold);
    writer.wait_for_grant().await;
}

#[tokio::test]
async fn full_semaphore_returns_lock_busy_when_requests_outpace_creates() {
    let environment = TestEnvironment::new().await;
    let (holder, (sidecar, proxy)) = (
        configure_long_session(&environment).start().await,
        start_with_proxy(&environment, configure_long_session(&environment)).await,
    );
    holder.acquire_grant(build_semaphore("pool", 1)).await;
    proxy.inject(Fault::Delay(Direction::Responses, Duration::from_millis(50)));
    // Requests arrive for 4 s, which exceeds the 2 s timeout for a result after `wait` has elapsed.
    join_all((0..1_000).map(async |index| {
        tokio::time::sleep(index * Duration::from_millis(4)).await;
        assert_error(
            sidecar.acquire_with(with_zero_wait(build_semaphore("pool", 1))).await,
            Reason::LockBusy,
        );
    }))
    .await;
}

#[tokio::test]
async fn burst_on_free_permits_is_granted_in_few_writes_with_distinct_tokens() {
    let environment = TestEnvironment::new().await;
    // As short as the default root, so that the nodes fit in the session's path budget.
    let builder = configure_long_session(&environment).flag("--zk-root", "/permits");
    let [sidecar] = start_sidecars(builder).await;
    let caller_count = 5_000;
    let leases =
        join_all((0..caller_count).map(|_| sidecar.acquire_with(build_semaphore("pool", 10_000)))).await;
    let tokens = HashSet::<i64>::from_iter(leases.into_iter().map(|lease| lease.unwrap().fencing_token));
    assert_eq!(tokens.len(), caller_count);
    let write_count = sidecar.get_metric("lockusher_zookeeper_batch_size_count").await;
    assert!(write_count < caller_count as f64 / 10.0, "{write_count} writes");
}
