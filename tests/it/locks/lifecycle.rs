//! Sidecar startup and drain.

use lockusher::proto::{AcquireRequest, WatchLockRequest};
use tonic::Code;

use super::client::*;
use crate::{
    servers::Fault,
    support::{Reason, TestEnvironment, assert_error, millis},
};

#[tokio::test]
async fn a_sidecar_that_starts_before_zookeeper_is_not_ready_and_then_serves() {
    let environment = TestEnvironment::new().await;
    let proxy = environment.zookeeper_proxy().await;
    proxy.reject_connections();
    let sidecar = configure_long_session(&environment).flag("--zk", proxy.address()).spawn().await;
    let waiter = sidecar.spawn_acquire(build_exclusive("door"));
    let short_wait_result =
        sidecar.acquire_with(AcquireRequest { wait: millis(200), ..build_exclusive("door") }).await;
    assert_eq!(assert_error(short_wait_result, Reason::ZookeeperUnavailable).code, Code::Unavailable);
    assert!(!sidecar.is_ready().await);
    assert_eq!(sidecar.get_admin_page("/healthz").await.0, 200);
    sidecar.wait_for_log("can't open a ZooKeeper session").await;

    proxy.heal();
    waiter.wait_for_grant().await;
    sidecar.wait_until_ready().await;
}

#[tokio::test]
async fn drain_rejects_waiters_and_completes_when_holders_release() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let lease = a.acquire("door").await;
    let rejected = a.enqueue_waiter(&environment, build_exclusive("door")).await;
    let next = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    let mut watch =
        a.locks().watch_lock(WatchLockRequest { name: "idle".into() }).await.unwrap().into_inner();
    watch.message().await.unwrap();

    a.terminate();
    assert_error(rejected.wait_for_result().await, Reason::ShuttingDown);
    assert_error(watch.message().await, Reason::ShuttingDown);
    assert_error(a.try_acquire("other").await, Reason::ShuttingDown);
    assert_error(a.renew_lease(&lease).await, Reason::ShuttingDown);
    a.wait_until_not_ready().await;
    next.assert_pending(&b).await;

    assert!(a.release(&lease).await);
    assert!(a.wait_for_exit().await.success());
    b.release(&next.wait_for_grant().await.lease).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn drain_keeps_locks_until_their_ttl_expires() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let mut hold = a.start_hold(build_exclusive("held")).await;
    let leased = a.acquire_grant(build_exclusive("leased")).await;
    let waiters = [b.spawn_acquire(build_exclusive("held")), b.spawn_acquire(build_exclusive("leased"))];

    a.terminate();
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("shutting down");
    assert!(hold.was_at_risk);
    for (waiter, earlier) in waiters.into_iter().zip([&hold.latest, &leased]) {
        waiter.wait_for_grant().await.assert_granted_after(earlier);
    }
    assert!(a.wait_for_exit().await.success());
}

#[tokio::test]
async fn drain_completes_while_zookeeper_is_unresponsive() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_with_proxy(&environment, configure_long_session(&environment)).await;
    sidecar.acquire_grant(AcquireRequest { ttl: millis(300), ..build_exclusive("door") }).await;
    proxy.inject(Fault::Blackhole);
    sidecar.terminate();
    assert!(sidecar.wait_for_exit().await.success());
}
