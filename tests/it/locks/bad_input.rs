//! Invalid input gets an error that names the field, and changes nothing.

use lockusher::proto::{
    AcquireRequest, ForceReleaseRequest, InspectLockRequest, Lease, ListLocksRequest, ReleaseRequest,
    WatchLockRequest,
};
use tonic::Code;

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, millis, seconds};

#[tokio::test]
async fn invalid_lock_request_is_rejected_with_field_name() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    let build_valid_request = || build_exclusive("door");
    let cases = [
        (build_exclusive(""), "name", "empty"),
        (build_exclusive(&"x".repeat(513)), "name", "512"),
        (build_with_owner("door", &"x".repeat(257)), "owner", "256"),
        (AcquireRequest { mode: 9, ..build_valid_request() }, "mode", "LOCK_MODE_SHARED"),
        (AcquireRequest { wait: negative, ..build_valid_request() }, "wait", "negative"),
        (AcquireRequest { wait: seconds(86_401), ..build_valid_request() }, "wait", "limit"),
        (AcquireRequest { ttl: negative, ..build_valid_request() }, "ttl", "negative"),
        (AcquireRequest { ttl: millis(0), ..build_valid_request() }, "ttl", "zero"),
        (AcquireRequest { ttl: seconds(16), ..build_valid_request() }, "ttl", "Renew, or use Hold"),
        (
            AcquireRequest {
                ttl: Some(prost_types::Duration { seconds: i64::MAX, nanos: 0 }),
                ..build_valid_request()
            },
            "ttl",
            "15s",
        ),
        (build_semaphore("door", 0), "permits", "1 to 10000"),
        (build_semaphore("door", -1), "permits", "1 to 10000"),
        (build_semaphore("door", 10_001), "permits", "10000"),
        (AcquireRequest { permits: Some(2), ..build_shared("door") }, "permits", "shared"),
        (AcquireRequest { permits: Some(2), ..build_multi_lock(&["a", "b"]) }, "permits", "one lock"),
        (build_multi_lock(&["a", "b", "a"]), "names", "twice"),
        (build_multi_lock(&["a", ""]), "names", "empty"),
        (
            AcquireRequest { name: "door".into(), ..build_multi_lock(&["a", "b"]) },
            "names",
            "one or the other",
        ),
        (
            AcquireRequest { names: (0..101).map(|n| n.to_string()).collect(), ..build_exclusive("") },
            "names",
            "100",
        ),
    ];
    for (request, field, cause) in cases {
        let error = assert_error(sidecar.acquire_with(request.clone()).await, Reason::InvalidArgument);
        let error = error.assert_mentions(cause);
        assert_eq!((error.code, &*error.details["field"]), (Code::InvalidArgument, field));
        if field != "ttl" {
            let hold = HoldStream::start(sidecar.channel.clone(), request).await;
            assert_error(hold.map(drop), Reason::InvalidArgument).assert_mentions(cause);
        }
    }
    assert_eq!(
        environment
            .get_zookeeper_client()
            .await
            .check_stat(&environment.root)
            .await
            .unwrap()
            .unwrap()
            .cversion,
        0
    );
}

#[tokio::test]
async fn invalid_renewal_leaves_the_lease_unchanged() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let lease = sidecar.acquire("door").await;
    assert_error(sidecar.renew_with_ttl(&lease, seconds(601)).await, Reason::InvalidArgument)
        .assert_mentions("10m");
    assert_error(sidecar.renew_with_ttl(&lease, millis(0)).await, Reason::InvalidArgument)
        .assert_mentions("ttl");
    for lease_id in ["nonsense".into(), "0".repeat(32)] {
        let unknown = Lease { lease_id, ..Default::default() };
        assert_error(sidecar.renew_lease(&unknown).await, Reason::LeaseLost);
        assert!(!sidecar.release(&unknown).await);
    }
    assert_error(sidecar.locks().release(ReleaseRequest::default()).await, Reason::InvalidArgument)
        .assert_mentions("lease_id");
    assert!(sidecar.release(&lease).await);
}

#[tokio::test]
async fn invalid_inspection_is_rejected_with_field_name() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut locks = sidecar.locks();
    assert_error(locks.inspect_lock(InspectLockRequest::default()).await, Reason::InvalidArgument)
        .assert_mentions("name");
    assert_error(locks.watch_lock(WatchLockRequest::default()).await, Reason::InvalidArgument)
        .assert_mentions("name");
    for fencing_token in [-1, i64::MIN] {
        let request = ForceReleaseRequest { name: "door".into(), fencing_token, ..Default::default() };
        assert_error(locks.force_release(request).await, Reason::InvalidArgument)
            .assert_mentions("fencing_token");
    }
    let build_long_text = || "x".repeat(513);
    for (request, field) in [
        (ListLocksRequest { page_size: -1, ..Default::default() }, "page_size"),
        (ListLocksRequest { page_size: 1001, ..Default::default() }, "page_size"),
        (ListLocksRequest { prefix: build_long_text(), ..Default::default() }, "prefix"),
    ] {
        assert_error(locks.list_locks(request).await, Reason::InvalidArgument).assert_mentions(field);
    }
}

#[tokio::test]
async fn invalid_lock_path_fails_startup() {
    let environment = TestEnvironment::new().await;
    for (rule, cause) in [
        ("door", "NAME=PATH"),
        ("door=relative", "start with /"),
        ("door=/a/../b", ".."),
        ("product_{id}=/product", "both sides"),
        ("{id}-{id}=/{id}", "more than once"),
        ("=/door", "empty"),
    ] {
        let message = environment.sidecar_builder().flag("--lock-path", rule).run_until_failure().await;
        assert!(message.contains("--lock-path") && message.contains(cause), "{rule}: {message}");
    }
}

#[tokio::test]
async fn path_collision_between_two_names_is_rejected() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment
        .sidecar_builder()
        .flag("--lock-path", format!("gate={}", environment.path("door")))
        .start()
        .await;
    sidecar.acquire("gate").await;
    assert_error(sidecar.try_acquire("door").await, Reason::InvalidArgument).assert_mentions("gate");
}
