//! `min_hold` and `max_hold`.

use std::time::{Duration, Instant};

use lockusher::proto::{AcquireRequest, ForceReleaseRequest, HoldRequest};

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, millis, seconds, to_duration, wait_until};

fn build_hold(name: &str) -> HoldRequest {
    HoldRequest { name: name.into(), ..Default::default() }
}

#[tokio::test]
async fn min_hold_outlasts_release_cancel_disconnect_and_maximum_ttl() {
    let environment = TestEnvironment::new().await;
    let a = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    let (b, min_hold) = (configure_long_session(&environment).start().await, Duration::from_secs(7));
    let scenarios = ["release", "cancel", "disconnect"].map(async |name| {
        let ((channel, proxy), sent_at) = (a.connect_through_proxy().await, Instant::now());
        let request = HoldRequest { min_hold: seconds(min_hold.as_secs()), ..build_hold(name) };
        let hold = HoldStream::start_with(channel, request).await.unwrap();
        assert!(to_duration(hold.latest.lease.ttl) < min_hold / 2);
        match name {
            "release" => assert!(a.release(&hold.latest.lease).await),
            "cancel" => drop(hold),
            _ => proxy.close_connections(),
        }
        assert!(sent_at.elapsed() < min_hold, "{name} waited for min_hold");
        assert_error(a.try_acquire(name).await, Reason::LockBusy);
        let next = b.acquire_grant(build_exclusive(name)).await;
        assert!(next.received_at >= sent_at + min_hold, "{name} ended min_hold");
        b.release(&next.lease).await;
    });
    futures_util::future::join_all(scenarios).await;
    environment.wait_for_no_znodes().await;
    assert_eq!(a.get_metric("lockusher_leases_lost_total").await, 0.0);
}

#[tokio::test]
async fn min_hold_reserves_memory_from_arrival_until_its_timer_ends() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let get_reserved_bytes =
        async || a.get_metric(r#"lockusher_memory_reserved_bytes{class="interactive"}"#).await;
    for request_id in ["", "6f1c0a52-request"] {
        let holder = b.acquire("door").await;
        let mut reserved_bytes = Vec::new();
        for min_hold in [None, seconds(2)] {
            let request =
                AcquireRequest { min_hold, request_id: request_id.into(), ..build_exclusive("door") };
            let waiter = a.enqueue_waiter(&environment, request).await;
            reserved_bytes.push(get_reserved_bytes().await);
            if min_hold.is_some() {
                b.release(&holder).await;
                a.release(&waiter.wait_for_grant().await.lease).await;
            } else {
                drop(waiter);
            }
            environment.wait_for_queue_length("door", usize::from(min_hold.is_none())).await;
            wait_until("all memory to be returned", async || get_reserved_bytes().await == 0.0).await;
        }
        // The reentrant lease costs more than 1 KiB.
        assert!(reserved_bytes[1] > reserved_bytes[0] + 1024.0, "{reserved_bytes:?}");
    }
}

#[tokio::test]
async fn force_release_ends_min_hold_of_released_lease() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let lease =
        a.acquire_grant(AcquireRequest { min_hold: seconds(3600), ..build_exclusive("door") }).await.lease;
    a.release(&lease).await;
    assert_eq!(b.wait_for_published_holder("door").await.fencing_token, lease.fencing_token);
    let request =
        ForceReleaseRequest { name: "door".into(), fencing_token: lease.fencing_token, ..Default::default() };
    b.locks().force_release(request).await.unwrap();
    b.acquire("door").await;
}

#[tokio::test]
async fn drain_ends_min_hold_within_one_ttl() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_short_session(&environment)).await;
    let grant = a.acquire_grant(AcquireRequest { min_hold: seconds(3600), ..build_exclusive("door") }).await;
    a.release(&grant.lease).await;
    a.terminate();
    assert!(a.wait_for_exit().await.success());
    b.acquire("door").await;
}

#[tokio::test]
async fn max_hold_revokes_hung_holder_and_grants_next_after_last_ttl() {
    let environment = TestEnvironment::new().await;
    let a = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    let (b, sent_at) = (configure_long_session(&environment).start().await, Instant::now());
    let request = HoldRequest { max_hold: millis(1500), ..build_hold("door") };
    let mut hold = HoldStream::start_with(a.channel.clone(), request).await.unwrap();
    let waiter = b.spawn_acquire(build_exclusive("door"));
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("max_hold");
    assert!(sent_at.elapsed() >= Duration::from_millis(1500));
    assert_error(a.renew_lease(&hold.latest.lease).await, Reason::LeaseLost);
    waiter.wait_for_grant().await.assert_granted_after(&hold.latest);
}

#[tokio::test]
async fn invalid_hold_limits_are_rejected() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let too_long = seconds(32 * 86_400);
    for (min_hold, max_hold, field) in [
        (None, millis(0), "max_hold"),
        (None, too_long, "max_hold"),
        (too_long, None, "min_hold"),
        (seconds(2), seconds(1), "min_hold"),
    ] {
        let result = sidecar.locks().hold(HoldRequest { min_hold, max_hold, ..build_hold("door") }).await;
        assert_eq!(assert_error(result, Reason::InvalidArgument).details["field"], field);
    }
}

#[tokio::test]
async fn try_once_hold_is_never_busy_after_release_of_previous_hold() {
    let environment = TestEnvironment::new().await;
    let sidecars: [_; 2] = start_sidecars(configure_long_session(&environment)).await;
    for index in 0..200 {
        let sidecar = &sidecars[index / 2 % 2];
        let hold = sidecar.start_hold(with_zero_wait(build_exclusive("door"))).await;
        assert!(sidecar.release(&hold.latest.lease).await);
    }
}
