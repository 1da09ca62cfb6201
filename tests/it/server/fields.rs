use futures_util::future::join_all;
use lockusher::proto::{AcquireRequest, LockMode, ReleaseRequest, RenewRequest};
use tonic::Request;

use crate::support::*;

fn build_request() -> AcquireRequest {
    AcquireRequest { name: "door".into(), ..Default::default() }
}

#[tokio::test]
async fn invalid_field_is_rejected_by_name_and_creates_no_znode() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    for (field, request) in [
        ("name", AcquireRequest::default()),
        ("name", AcquireRequest { name: "x".repeat(513), ..build_request() }),
        ("name", AcquireRequest { name: "x".repeat(8 << 20), ..build_request() }),
        ("names", AcquireRequest { names: vec!["gate".into()], ..build_request() }),
        ("names", AcquireRequest { names: vec!["gate".into(), String::new()], ..Default::default() }),
        ("request", AcquireRequest { names: vec!["a".into(); 50_000], ..Default::default() }),
        ("owner", AcquireRequest { owner: "x".repeat(3 << 20), ..build_request() }),
        ("mode", AcquireRequest { mode: 7, ..build_request() }),
        ("permits", AcquireRequest { permits: Some(0), ..build_request() }),
        ("permits", AcquireRequest { permits: Some(-2), ..build_request() }),
        ("permits", AcquireRequest { permits: Some(2), mode: LockMode::Shared.into(), ..build_request() }),
        ("wait", AcquireRequest { wait: negative, ..build_request() }),
        ("wait", AcquireRequest { wait: seconds(100_000), ..build_request() }),
        ("ttl", AcquireRequest { ttl: negative, ..build_request() }),
        (
            "ttl",
            AcquireRequest {
                ttl: Some(prost_types::Duration { seconds: i64::MAX, nanos: 0 }),
                ..build_request()
            },
        ),
    ] {
        let error =
            assert_error(sidecar.acquire_with(request).await, Reason::InvalidArgument).assert_mentions(field);
        assert_eq!(error.details["field"], field);
    }
    assert_eq!(environment.list_znodes().await, [""; 0]);
    sidecar.acquire("door").await;
}

#[tokio::test]
async fn malformed_lease_id_is_treated_as_unknown_lease() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let renew = async |id: &str| sidecar.locks().renew(RenewRequest { lease_id: id.into(), ttl: None }).await;
    let release = async |id: &str| sidecar.locks().release(ReleaseRequest { lease_id: id.into() }).await;
    assert_error(renew("malformed").await, Reason::LeaseLost);
    assert_eq!(release("malformed").await.unwrap().into_inner().released, Some(false));
    let child = AcquireRequest { parent_lease_id: "malformed".into(), ..build_request() };
    assert_error(sidecar.acquire_with(child).await, Reason::LeaseLost).assert_mentions("parent_lease_id");
    assert_error(renew("").await, Reason::InvalidArgument).assert_mentions("lease_id");
    assert_error(release("").await, Reason::InvalidArgument).assert_mentions("lease_id");
}

#[tokio::test]
async fn wait_ends_with_lock_busy_before_grpc_deadline() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--owner", "pod-1").start().await;
    sidecar.acquire("door").await;
    // The client's own timer is omitted, because on a busy machine it could fire first.
    let connector = lockusher::client::Connector::new(sidecar.address.parse().unwrap());
    let socket = hyper_util::rt::TokioIo::new(connector.open("h2").await.unwrap());
    let executor = hyper_util::rt::TokioExecutor::new();
    let (sender, connection) = hyper::client::conn::http2::handshake(executor, socket).await.unwrap();
    tokio::spawn(connection);
    let transport = tower::service_fn(|request| sender.clone().send_request(request));
    let origin = "http://localhost".parse().unwrap();
    let mut locks = lockusher::proto::lock_service_client::LockServiceClient::with_origin(transport, origin);

    let mut request = Request::new(AcquireRequest { wait: seconds(3600), ..build_request() });
    request.set_timeout(std::time::Duration::from_millis(500));
    assert_error(with_timeout("the response", locks.acquire(request)).await, Reason::LockBusy)
        .assert_mentions("pod-1");
}

#[tokio::test]
async fn concurrent_oversized_requests_are_rejected_in_bounded_memory() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let lease = sidecar.acquire("door").await;
    let before = sidecar.resident_bytes().unwrap();
    let send_oversized =
        || sidecar.acquire_with(AcquireRequest { name: "x".repeat(3 << 20), ..Default::default() });
    for result in join_all((0..50).map(|_| send_oversized())).await {
        assert_error(result, Reason::InvalidArgument);
    }
    assert!(sidecar.resident_bytes().unwrap() < before + (30 << 20), "150 MB were sent");
    assert!(sidecar.release(&lease).await);
}
