//! `Acquire` with a `request_id`.

use lockusher::proto::{AcquireRequest, LockMode, lock_service_client::LockServiceClient};

use super::client::*;
use crate::{
    servers::Fault,
    support::{Reason, TestEnvironment, assert_error, seconds, wait_until},
};

const REQUEST_ID: &str = "6f1c0a52-request";

fn build_request() -> AcquireRequest {
    AcquireRequest { request_id: REQUEST_ID.into(), ..build_exclusive("door") }
}

#[tokio::test]
async fn resend_after_lost_response_gets_same_lease() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).flag("--log-level", "trace").start().await;
    let (channel, proxy) = sidecar.connect_through_proxy().await;
    proxy.on_request(REQUEST_ID, Fault::DropResponses);
    let first_call = tokio::spawn(async { LockServiceClient::new(channel).acquire(build_request()).await });
    let token = sidecar.wait_for_published_holder("door").await.fencing_token;
    proxy.close_connections();
    first_call.await.unwrap().unwrap_err();

    let lease = sidecar.acquire_with(with_zero_wait(build_request())).await.unwrap();
    assert_eq!(lease.fencing_token, token);
    assert_eq!(sidecar.acquire_with(build_request()).await.unwrap().lease_id, lease.lease_id);
    assert!(sidecar.release(&lease).await);
    environment.wait_for_no_znodes().await;
    assert!(!sidecar.log().contains(REQUEST_ID));
}

#[tokio::test]
async fn resend_keeps_queue_position_whether_or_not_first_call_is_cancelled() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let holder = sidecar.acquire("door").await;
    let first_call = sidecar.enqueue_waiter(&environment, build_request()).await;
    let later_waiter = sidecar.enqueue_waiter(&environment, build_exclusive("door")).await;
    let get_ended_count =
        async || sidecar.get_metric(r#"lockusher_call_duration_seconds_count{method="Acquire"}"#).await;
    drop(first_call);
    wait_until("the cancellation", async || get_ended_count().await == 2.0).await;
    let [second_call, third_call] = [(); 2].map(|()| sidecar.spawn_acquire(build_request()));
    let get_call_count = async || sidecar.get_metric(r#"lockusher_calls_total{method="Acquire"}"#).await;
    wait_until("the resends", async || get_call_count().await == 5.0).await;

    sidecar.release(&holder).await;
    let lease = second_call.wait_for_grant().await.lease;
    assert_eq!(third_call.wait_for_grant().await.lease.lease_id, lease.lease_id);
    later_waiter.assert_pending(&sidecar).await;
    sidecar.release(&lease).await;
    later_waiter.wait_for_grant().await;
}

#[tokio::test]
async fn cancelled_request_without_resend_leaves_queue_and_never_keeps_lock() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let holder = sidecar.acquire("door").await;
    drop(sidecar.enqueue_waiter(&environment, build_request()).await);
    environment.wait_for_queue_length("door", 1).await;

    drop(
        sidecar
            .enqueue_waiter(&environment, AcquireRequest { min_hold: seconds(3600), ..build_request() })
            .await,
    );
    let get_ended_count =
        async || sidecar.get_metric(r#"lockusher_call_duration_seconds_count{method="Acquire"}"#).await;
    wait_until("the cancellation", async || get_ended_count().await == 3.0).await;
    sidecar.release(&holder).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn resend_has_its_own_wait() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let holder = sidecar.acquire("door").await;
    let first_call =
        sidecar.enqueue_waiter(&environment, AcquireRequest { wait: seconds(2), ..build_request() }).await;
    assert_error(sidecar.acquire_with(with_zero_wait(build_request())).await, Reason::LockBusy);
    let longer_call = sidecar.spawn_acquire(build_request());
    assert_error(first_call.wait_for_result().await, Reason::LockBusy);
    sidecar.release(&holder).await;
    longer_call.wait_for_grant().await;
}

#[tokio::test]
async fn request_id_is_rejected_with_other_fields_until_its_lease_ends() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let lease = sidecar.acquire_with(build_request()).await.unwrap();
    let other_lock = AcquireRequest { name: "gate".into(), ..build_request() };
    for request in [
        other_lock.clone(),
        AcquireRequest { mode: LockMode::Shared.into(), ..build_request() },
        AcquireRequest { ttl: seconds(1), ..build_request() },
        AcquireRequest { owner: "other".into(), ..build_request() },
        AcquireRequest { min_hold: seconds(1), ..build_request() },
    ] {
        let error =
            format!("{:?}", assert_error(sidecar.acquire_with(request).await, Reason::RequestIdReused));
        assert!(!error.contains(&lease.lease_id) && !error.contains("door"), "{error}");
    }
    sidecar.release(&lease).await;
    assert_ne!(sidecar.acquire_with(other_lock).await.unwrap().lease_id, lease.lease_id);
}

#[tokio::test]
async fn resend_with_longer_wait_outlasts_first_call_during_zookeeper_outage() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_with_proxy(&environment, configure_long_session(&environment)).await;
    proxy.reject_connections();
    sidecar.wait_until_not_ready().await;
    let first_call = sidecar.spawn_acquire(AcquireRequest { wait: seconds(2), ..build_request() });
    sidecar.wait_for_gauge("waiters", 1).await;
    let longer_call = sidecar.spawn_acquire(build_request());
    assert_error(first_call.wait_for_result().await, Reason::ZookeeperUnavailable);
    proxy.heal();
    longer_call.wait_for_grant().await;
}

#[tokio::test]
async fn first_call_keeps_grace_period_after_resend_times_out() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let holder = sidecar.acquire("door").await;
    let first_call = sidecar.enqueue_waiter(&environment, build_request()).await;
    let later_waiter = sidecar.enqueue_waiter(&environment, build_exclusive("door")).await;
    assert_error(sidecar.acquire_with(with_zero_wait(build_request())).await, Reason::LockBusy);
    drop(first_call);
    let get_ended_count =
        async || sidecar.get_metric(r#"lockusher_call_duration_seconds_count{method="Acquire"}"#).await;
    wait_until("the cancellation", async || get_ended_count().await == 3.0).await;
    let resend = sidecar.spawn_acquire(build_request());
    let get_call_count = async || sidecar.get_metric(r#"lockusher_calls_total{method="Acquire"}"#).await;
    wait_until("the resend", async || get_call_count().await == 5.0).await;

    sidecar.release(&holder).await;
    resend.wait_for_grant().await;
    later_waiter.assert_pending(&sidecar).await;
}
