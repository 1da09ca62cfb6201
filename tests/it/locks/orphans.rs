//! No lock node is orphaned after a cancellation, a timeout, a disconnect or a crash.

use std::time::Duration;

use futures_util::future::join_all;
use lockusher::proto::{AcquireRequest, lock_service_client::LockServiceClient};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::timeout;

use super::client::*;
use crate::{
    servers::{Direction, Fault},
    support::{Reason, TestEnvironment, assert_error, get_reason, millis, wait_until},
};

/// Matches create requests: every lock node's name contains it.
const CREATE_PATTERN: &str = "-lock-";

#[tokio::test]
async fn create_with_lost_response_leaves_exactly_one_node() {
    let environment = TestEnvironment::new().await;
    let ((a, proxy), b) = (
        start_with_proxy(&environment, configure_long_session(&environment)).await,
        configure_long_session(&environment).start().await,
    );
    for request in [build_exclusive("door"), build_multi_lock(&["door", "gate"])] {
        proxy.on_request(CREATE_PATTERN, Fault::DropResponses);
        let first = a.enqueue_waiter(&environment, request).await;
        let second = b.enqueue_waiter(&environment, build_exclusive("door")).await;
        let queue = environment.list_lock_nodes("door").await;
        proxy.heal();

        let first = first.wait_for_grant().await.lease;
        assert_eq!(environment.list_lock_nodes("door").await, queue);
        a.release(&first).await;
        let second = second.wait_for_grant().await.lease;
        assert!(second.fencing_token > first.fencing_token);
        b.release(&second).await;
        environment.wait_for_no_znodes().await;
    }
}

#[tokio::test]
async fn undelivered_create_is_retried() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_with_proxy(&environment, configure_long_session(&environment)).await;
    let creates = proxy.on_request(CREATE_PATTERN, Fault::Cut);
    sidecar.acquire("door").await;
    assert!(creates.count() > 1);
    assert_eq!(environment.list_lock_nodes("door").await.len(), 1);
}

#[tokio::test]
async fn cancel_before_create_response_leaves_no_znode() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_with_proxy(&environment, configure_long_session(&environment)).await;
    for fault in [Fault::Hold(Direction::Responses), Fault::DropResponses] {
        proxy.on_request(CREATE_PATTERN, fault);
        drop(sidecar.enqueue_waiter(&environment, build_exclusive("door")).await);
        sidecar.wait_for_gauge("waiters", 0).await;
        proxy.heal();
        environment.wait_for_no_znodes().await;
    }
}

#[tokio::test]
async fn cancelled_timed_out_or_disconnected_waiter_leaves_no_znode() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let lease = a.acquire("door").await;

    drop(b.enqueue_waiter(&environment, build_exclusive("door")).await);
    environment.wait_for_queue_length("door", 1).await;

    assert_error(
        b.acquire_with(AcquireRequest { wait: millis(100), ..build_exclusive("door") }).await,
        Reason::LockBusy,
    );
    environment.wait_for_queue_length("door", 1).await;

    let (channel, proxy) = b.connect_through_proxy().await;
    let mut locks = LockServiceClient::new(channel);
    let (call, ()) = tokio::join!(locks.acquire(build_exclusive("door")), async {
        environment.wait_for_queue_length("door", 2).await;
        proxy.close_connections();
    });
    call.unwrap_err();
    environment.wait_for_queue_length("door", 1).await;

    a.release(&lease).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn undelivered_grant_expires_after_its_ttl() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let lease = sidecar.acquire("door").await;
    let (channel, proxy) = sidecar.connect_through_proxy().await;
    let mut locks = LockServiceClient::new(channel);
    let request = AcquireRequest { ttl: millis(500), ..build_exclusive("door") };
    let (call, ()) = tokio::join!(locks.acquire(request), async {
        sidecar.wait_for_gauge("waiters", 1).await;
        proxy.inject(Fault::DropResponses);
        let grant = proxy.count_matches(Direction::Responses, "door");
        sidecar.release(&lease).await;
        grant.wait_for_match().await.unwrap();
        proxy.close_connections();
    });
    call.unwrap_err();
    environment.wait_for_no_znodes().await;
    assert_eq!(sidecar.get_metric("lockusher_leases_lost_total").await, 1.0);
}

#[tokio::test]
async fn release_while_disconnected_completes_after_reconnect() {
    let environment = TestEnvironment::new().await;
    let ((a, proxy), b) = (
        start_with_proxy(&environment, configure_long_session(&environment)).await,
        configure_long_session(&environment).start().await,
    );
    for fault in [Fault::Cut, Fault::Blackhole] {
        let lease = a.acquire("door").await;
        let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
        proxy.inject(fault);
        assert!(a.release(&lease).await);
        waiter.assert_pending(&b).await;
        proxy.close_connections();
        proxy.heal();
        b.release(&waiter.wait_for_grant().await.lease).await;
    }
    assert_eq!(a.get_session_count().await, 1.0);
}

#[tokio::test]
async fn waiter_is_granted_after_reconnect_if_predecessor_was_deleted() {
    let environment = TestEnvironment::new().await;
    let (a, (b, proxy)) = (
        configure_long_session(&environment).start().await,
        start_with_proxy(&environment, configure_long_session(&environment)).await,
    );
    let lease = a.acquire("door").await;
    a.wait_for_published_holder("door").await;
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    wait_for_watches(&environment, "door", 0..1, 2).await;
    proxy.reject_connections();
    b.wait_until_not_ready().await;
    a.release(&lease).await;
    proxy.heal();
    waiter.wait_for_grant().await;
    assert_eq!(b.get_session_count().await, 1.0);
}

#[tokio::test]
async fn concurrent_acquire_cancel_renew_and_release_leak_nothing() {
    let environment = TestEnvironment::new().await;
    let sidecars = start_sidecars::<2>(configure_long_session(&environment)).await;
    join_all(sidecars.iter().cycle().zip(0..20).map(async |(sidecar, seed)| {
        let mut random = StdRng::seed_from_u64(seed);
        for _ in 0..50 {
            let name = format!("lock-{}", random.random_range(0..8));
            let request = if random.random() { build_exclusive(&name) } else { build_shared(&name) };
            let call_timeout = Duration::from_millis(1 << random.random_range(0..7));
            let call = sidecar.acquire_with(AcquireRequest { ttl: millis(50), ..request });
            let Ok(lease) = timeout(call_timeout, call).await else { continue };
            let lease = lease.unwrap();
            let (renewal, first, second) =
                tokio::join!(sidecar.renew_lease(&lease), sidecar.release(&lease), sidecar.release(&lease));
            assert!(!(first && second), "one lease was released twice");
            assert!(renewal.err().is_none_or(|status| get_reason(&status) == Some(Reason::LeaseLost)));
        }
    }))
    .await;
    environment.wait_for_no_znodes().await;
    for sidecar in &sidecars {
        assert!(sidecar.get_metric("lockusher_lock_wait_seconds_count").await > 0.0);
        for gauge in ["waiters", "leases", "places"] {
            sidecar.wait_for_gauge(gauge, 0).await;
        }
    }
}

#[tokio::test]
async fn locks_of_killed_sidecar_are_released_only_after_ttl() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let mut hold = a.start_hold(build_exclusive("door")).await;
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    hold.receive_update().await.unwrap();
    a.kill();
    hold.wait_for_error().await.unwrap_err();
    let next = waiter.wait_for_grant().await;
    next.assert_granted_after(&hold.latest);
    b.release(&next.lease).await;
    wait_until("the queue to empty", async || environment.list_lock_nodes("door").await.is_empty()).await;
}
