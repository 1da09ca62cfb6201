use std::time::Instant;

use lockusher::proto::{
    AcquireRequest, ReleaseRequest, WatchLockRequest, lock_service_client::LockServiceClient,
};
use nix::sys::signal::Signal;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{read_to_end, start_hold};
use crate::support::*;

#[tokio::test]
async fn drain_rejects_new_calls_and_allows_release() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "20m").start().await;
    let lease = sidecar.acquire("door").await;
    let waiter = start_hold(sidecar.channel.clone(), "door").await;
    let watch = sidecar.locks().watch_lock(WatchLockRequest { name: "door".into() }).await.unwrap();
    let health =
        HealthClient::new(sidecar.channel.clone()).watch(HealthCheckRequest::default()).await.unwrap();

    sidecar.terminate();
    assert_error(read_to_end(waiter).await, Reason::ShuttingDown);
    assert_error(read_to_end(watch.into_inner()).await, Reason::ShuttingDown);
    assert_error(read_to_end(health.into_inner()).await, Reason::ShuttingDown);
    assert_error(sidecar.try_acquire("gate").await, Reason::ShuttingDown);
    assert_eq!(
        (sidecar.get_admin_page("/healthz").await.0, sidecar.get_admin_page("/readyz").await.0),
        (200, 503)
    );

    let mut new_client = LockServiceClient::new(sidecar.connect().await);
    let released = new_client.release(ReleaseRequest { lease_id: lease.lease_id }).await.unwrap();
    assert!(released.into_inner().released());
    assert!(sidecar.wait_for_exit().await.success());
    assert_eq!(environment.list_lock_nodes("door").await, [""; 0]);
}

#[tokio::test]
async fn drain_completes_without_releasing_a_lease_early() {
    let environment = TestEnvironment::new().await;
    let (draining, other) = (
        environment.sidecar_builder().flag("--session-timeout", "6s").start().await,
        environment.start_sidecar().await,
    );
    let mut held = start_hold(draining.channel.clone(), "gate").await;
    held.message().await.unwrap();
    let sent = Instant::now();
    let lease = draining.acquire("door").await;

    draining.signal(Signal::SIGINT);
    other.acquire("door").await;
    assert!(sent.elapsed() >= to_duration(lease.elapsed) + to_duration(lease.ttl));
    assert!(
        get_reason(&read_to_end(held).await.unwrap_err()).is_some(),
        "the holder receives an error reason"
    );
    assert!(draining.wait_for_exit().await.success());
}

#[tokio::test]
async fn second_sigint_aborts_drain_and_leaves_lock_held() {
    let environment = TestEnvironment::new().await;
    let (draining, other) = (
        environment.sidecar_builder().flag("--session-timeout", "20m").start().await,
        environment.start_sidecar().await,
    );
    draining.acquire_with(AcquireRequest { name: "door".into(), ..Default::default() }).await.unwrap();
    draining.signal(Signal::SIGINT);
    draining.wait_until_not_ready().await;
    draining.signal(Signal::SIGINT);
    assert!(!draining.wait_for_exit().await.success());
    assert_error(other.try_acquire("door").await, Reason::LockBusy);
}
