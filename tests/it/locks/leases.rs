//! `Acquire`, `Renew` and `Release` without faults.

use std::time::{Duration, Instant};

use lockusher::proto::{AcquireRequest, Lease};
use tonic::{Code, Request};

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, millis, seconds, to_duration};

fn with_parent(parent: &Lease, request: AcquireRequest) -> AcquireRequest {
    AcquireRequest { parent_lease_id: parent.lease_id.clone(), ..with_zero_wait(request) }
}

#[tokio::test]
async fn the_default_ttl_is_half_the_session_timeout() {
    let environment = TestEnvironment::new().await;
    assert_eq!(
        to_duration(environment.start_sidecar().await.acquire("door").await.ttl),
        Duration::from_secs(15)
    );
}

#[tokio::test]
async fn unrenewed_lease_expires_after_its_ttl() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let first = a.acquire_grant(AcquireRequest { ttl: millis(500), ..build_exclusive("door") }).await;
    b.acquire_grant(build_exclusive("door")).await.assert_granted_after(&first);
    assert_eq!(assert_error(a.renew_lease(&first.lease).await, Reason::LeaseLost).code, Code::Aborted);
    assert!(!a.release(&first.lease).await);
    assert_error(a.try_acquire("door").await, Reason::LockBusy);
}

#[tokio::test]
async fn renew_extends_a_lease_and_never_shortens_it() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let first = a.acquire_grant(AcquireRequest { ttl: seconds(2), ..build_exclusive("door") }).await;
    let same = a.renew_lease(&first.lease).await.unwrap();
    assert_eq!(to_duration(same.lease.ttl), Duration::from_secs(2));
    let longer = a.renew_with_ttl(&first.lease, seconds(3)).await.unwrap();
    assert_eq!(longer.lease.fencing_token, first.lease.fencing_token);
    let shorter = a.renew_with_ttl(&first.lease, millis(1)).await.unwrap();
    assert!(to_duration(shorter.lease.ttl) > Duration::from_millis(1));
    b.acquire_grant(build_exclusive("door")).await.assert_granted_after(&longer);
}

#[tokio::test]
async fn lease_is_valid_only_at_the_granting_sidecar() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let lease = a.acquire("door").await;
    assert_error(b.renew_lease(&lease).await, Reason::LeaseLost);
    assert_error(b.acquire_with(with_parent(&lease, build_exclusive("door"))).await, Reason::LeaseLost);
    assert!(!b.release(&lease).await);
    assert!(a.release(&lease).await);
}

#[tokio::test]
async fn reentrant_lease_keeps_token_and_lock_until_all_leases_end() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let outer = a.acquire("door").await;
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    let inner = a.acquire_with(with_parent(&outer, build_exclusive("door"))).await.unwrap();
    assert_eq!(inner.fencing_token, outer.fencing_token);
    assert_ne!(inner.lease_id, outer.lease_id);

    assert!(a.release(&outer).await);
    assert!(!a.release(&outer).await);
    waiter.assert_pending(&b).await;
    assert_error(a.acquire_with(with_parent(&outer, build_exclusive("door"))).await, Reason::LeaseLost);
    assert!(a.release(&inner).await);
    waiter.wait_for_grant().await;
}

#[tokio::test]
async fn reentrant_acquire_rejects_upgrade_and_different_lock() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let reader = sidecar.acquire_grant(build_shared("page")).await.lease;
    sidecar.acquire_with(with_parent(&reader, build_shared("page"))).await.unwrap();
    assert_error(
        sidecar.acquire_with(with_parent(&reader, build_exclusive("page"))).await,
        Reason::InvalidArgument,
    )
    .assert_mentions("upgrade");
    assert_error(
        sidecar.acquire_with(with_parent(&reader, build_shared("other"))).await,
        Reason::InvalidArgument,
    )
    .assert_mentions("other");
}

#[tokio::test]
async fn try_acquire_succeeds_immediately_after_release_on_another_sidecar() {
    let environment = TestEnvironment::new().await;
    let sidecars = start_sidecars::<2>(configure_long_session(&environment)).await;
    for iteration in 0..100 {
        let (holder, other) = (&sidecars[iteration % 2], &sidecars[1 - iteration % 2]);
        let lease = holder.try_acquire("door").await.unwrap();
        if iteration % 3 == 0 {
            assert_error(other.try_acquire("door").await, Reason::LockBusy);
        }
        assert!(holder.release(&lease).await);
    }
}

#[tokio::test]
async fn lock_busy_error_names_the_holder() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    a.acquire_grant(build_with_owner("door", "night shift")).await;
    for sidecar in [&a, &b] {
        let sent_at = Instant::now();
        let request = AcquireRequest { wait: millis(300), ..build_exclusive("door") };
        let busy = assert_error(sidecar.acquire_with(request).await, Reason::LockBusy)
            .assert_mentions("night shift");
        assert!(sent_at.elapsed() >= Duration::from_millis(300));
        assert_eq!((busy.code, &*busy.details["holder"]), (Code::Aborted, "night shift"));
    }
}

#[tokio::test]
async fn wait_returns_lock_busy_before_the_grpc_deadline() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    a.acquire("door").await;
    let mut request = Request::new(build_exclusive("door"));
    request.set_timeout(Duration::from_secs(2));
    assert_error(b.locks().acquire(request).await, Reason::LockBusy);
}
