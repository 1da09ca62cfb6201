//! Requests over a limit are rejected promptly, and those within it succeed.

use futures_util::{StreamExt, future::join_all, stream};
use lockusher::{
    model::limits,
    proto::{AcquireRequest, WatchLockRequest},
};
use tokio::task::JoinSet;
use tonic::Code;

use super::client::*;
use crate::{
    admission::start_with_data_limit,
    servers::Direction,
    support::{
        Reason, Sidecar, SidecarBuilder, TEST_TIMEOUT, TestEnvironment, assert_error, get_reason, seconds,
        wait_until,
    },
};

const MEMORY_LIMIT_KIB: usize = 384 << 10;

/// Starts a sidecar that aborts if its data segment exceeds `MEMORY_LIMIT_KIB`.
async fn start_with_default_memory_limit(builder: SidecarBuilder) -> Sidecar {
    start_with_data_limit(builder, MEMORY_LIMIT_KIB).await
}

/// Returns lock names whose paths together exceed `MAX_SESSION_PATH_BYTES`.
fn build_names_over_path_limit() -> Vec<String> {
    let count = limits::MAX_SESSION_PATH_BYTES / limits::MAX_LOCK_NAME_BYTES;
    (0..count).map(|index| format!("{index:0>width$}", width = limits::MAX_LOCK_NAME_BYTES)).collect()
}

#[tokio::test]
async fn session_path_limit_rejects_new_callers_but_not_holders() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_with_default_memory_limit(configure_long_session(&environment)).await;
    let names = build_names_over_path_limit();
    let outcomes = join_all(names.iter().map(|name| sidecar.acquire_with(build_exclusive(name)))).await;
    let (leases, errors): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert!(leases.len() > 700 && !errors.is_empty(), "{} were granted", leases.len());
    for error in errors {
        assert_eq!(
            assert_error(error, Reason::LimitReached).assert_mentions("paths").code,
            Code::ResourceExhausted
        );
    }
    let path_bytes: usize =
        environment.list_znodes().await.iter().filter(|path| path.contains("-lock-")).map(String::len).sum();
    assert!(path_bytes <= limits::MAX_SESSION_PATH_BYTES);

    join_all(leases.into_iter().flatten().map(async |lease| {
        sidecar.renew_lease(&lease).await.unwrap();
        assert!(sidecar.release(&lease).await);
    }))
    .await;
    sidecar.release(&sidecar.acquire(&names[0]).await).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn reconnect_at_session_path_limit_loses_no_watch() {
    let environment = TestEnvironment::new().await;
    let (a, (b, proxy)) = (
        configure_long_session(&environment).start().await,
        start_with_proxy(&environment, configure_long_session(&environment)).await,
    );
    let names = build_names_over_path_limit();
    let leases = join_all(names.iter().map(|name| a.acquire_with(build_exclusive(name)))).await;
    let leases: Vec<_> = leases.into_iter().flatten().collect();
    assert!(leases.len() * limits::MAX_LOCK_NAME_BYTES > 2 * lockusher::zookeeper::MAX_WATCHED_PATH_BYTES);
    let waiters: Vec<_> = leases.iter().map(|lease| b.spawn_acquire(build_exclusive(&lease.name))).collect();
    b.wait_for_gauge("waiters", leases.len()).await;
    wait_for_watches(&environment, &leases[0].name, 0..1, 1).await;
    environment.wait_for_queue_length(&leases.last().unwrap().name, 2).await;

    // Half are released while the waiters' sidecar is disconnected, and half after it restores its watches.
    let release = async |parity| {
        join_all(leases.iter().skip(parity).step_by(2).map(|lease| a.release(lease))).await;
    };
    proxy.reject_connections();
    b.wait_until_not_ready().await;
    release(0).await;
    proxy.heal();
    b.wait_for_gauge("waiters", leases.len() / 2).await;
    release(1).await;
    join_all(waiters.into_iter().map(Waiter::wait_for_grant)).await;
    assert_eq!(b.get_session_count().await, 1.0);
}

#[tokio::test]
async fn ten_thousand_waiters_are_granted_in_bounded_memory() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_with_default_memory_limit(configure_long_session(&environment)).await;
    let first = sidecar.acquire("door").await;
    let long_wait_request =
        AcquireRequest { wait: seconds(5 * TEST_TIMEOUT.as_secs()), ..build_exclusive("door") };
    let holder_token = std::cell::Cell::new(Some(first.fencing_token));
    let callers = stream::iter(0..10_000).for_each_concurrent(None, async |_| {
        let lease = sidecar.acquire_with(long_wait_request.clone()).await.unwrap();
        assert_eq!(holder_token.replace(Some(lease.fencing_token)), None, "two holders");
        tokio::task::yield_now().await;
        holder_token.set(None);
        assert!(sidecar.release(&lease).await);
    });
    tokio::join!(callers, async {
        sidecar.wait_for_gauge("waiters", 10_000).await;
        holder_token.set(None);
        sidecar.release(&first).await;
    });
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn excess_waiters_and_oversized_fields_are_rejected_in_bounded_memory() {
    let environment = TestEnvironment::new().await;
    let sidecar =
        start_with_default_memory_limit(configure_long_session(&environment).flag("--fairness-window", "0s"))
            .await;
    let name = &build_names_over_path_limit()[0];
    let lease = sidecar.acquire(name).await;

    let mut requests =
        stream::iter(0..5_000).map(|_| sidecar.acquire_with(build_exclusive(name))).buffer_unordered(5_000);
    for _ in 0..4_000 {
        assert_error(requests.next().await.unwrap(), Reason::LimitReached);
    }
    stream::iter([100 << 10, 1 << 20].repeat(20))
        .for_each_concurrent(None, async |bytes| {
            let status =
                sidecar.acquire_with(build_with_owner("door", &"x".repeat(bytes))).await.unwrap_err();
            assert!(
                matches!(get_reason(&status), Some(Reason::InvalidArgument | Reason::LimitReached)),
                "{status}"
            );
        })
        .await;
    sidecar.renew_lease(&lease).await.unwrap();
    drop(requests);
    sidecar.wait_for_gauge("waiters", 0).await;
    assert!(sidecar.release(&lease).await);
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn max_watchers_need_no_polling_and_excess_watcher_is_rejected() {
    let environment = TestEnvironment::new().await;
    let proxy = environment.zookeeper_proxy().await;
    let sidecar =
        start_with_default_memory_limit(configure_long_session(&environment).flag("--zk", proxy.address()))
            .await;
    let watch = async |_| sidecar.locks().watch_lock(WatchLockRequest { name: "door".into() }).await;
    let watchers = stream::iter(0..limits::MAX_INSPECTIONS).map(async |index| {
        let mut changes = watch(index).await.unwrap().into_inner();
        changes.message().await.unwrap().unwrap();
        changes
    });
    let watchers: Vec<_> = watchers.buffer_unordered(100).collect().await;
    let reads = proxy.count_matches(Direction::Requests, "/door");
    tokio::time::sleep(2 * lockusher::zookeeper::POLL_INTERVAL).await;
    assert_eq!(reads.count(), 0);

    assert_error(watch(0).await, Reason::LimitReached).assert_mentions("4096");
    sidecar.release(&sidecar.acquire("gate").await).await;
    drop(watchers);
    wait_until("capacity for a watcher", async || watch(0).await.is_ok()).await;
}

#[tokio::test]
async fn caller_limit_rejects_acquire_but_allows_renew_and_release() {
    let environment = TestEnvironment::new().await;
    // 5 KB for each waiter, and 128 MiB for the rest of the process.
    let limit_kib = limits::MAX_LOCK_CALLERS * 5000 / 1024 + (128 << 10);
    let sidecar = start_with_data_limit(
        configure_long_session(&environment).flag("--fairness-window", "1s"),
        limit_kib,
    )
    .await;
    let lease = sidecar.acquire("door").await;
    let long_wait_request =
        AcquireRequest { wait: seconds(5 * TEST_TIMEOUT.as_secs()), ..build_exclusive("door") };
    let mut waiters = JoinSet::new();
    for count in (0..limits::MAX_LOCK_CALLERS).step_by(10_000).skip(1).chain([limits::MAX_LOCK_CALLERS - 1]) {
        while waiters.len() < count {
            let (mut locks, request) = (sidecar.locks(), long_wait_request.clone());
            waiters.spawn(async move { locks.acquire(request).await });
        }
        tokio::select! {
            () = sidecar.wait_for_gauge("waiters", count) => {}
            result = waiters.join_next() => panic!("one of {count} did not wait: {result:?}"),
        }
    }
    assert_error(sidecar.try_acquire("gate").await, Reason::LimitReached).assert_mentions("100000");
    sidecar.renew_lease(&lease).await.unwrap();
    assert!(sidecar.release(&lease).await);
}
