//! Errors that a ZooKeeper server returns: request limits, old versions, and settings that prevent locking.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::join_all, stream};
use lockusher::proto::{AcquireRequest, ForceReleaseRequest, Lease, ListLocksRequest};

use super::{
    client::*,
    error_proxy::{ErrorProxy, error_code, opcode},
};
use crate::{
    servers::{ZooKeeperEnsemble, ZooKeeperOptions},
    support::{Reason, Sidecar, SidecarBuilder, TestEnvironment, assert_error, millis, wait_until},
};

/// The default of `zookeeper.multiRead.maxOps`.
const DEFAULT_MAX_OPS: usize = 1_000;
const FAILURE_LOG_LINE: &str = "a ZooKeeper request failed";

async fn start_behind_proxy(environment: &TestEnvironment, builder: SidecarBuilder) -> (Sidecar, ErrorProxy) {
    let proxy = ErrorProxy::start(environment.zookeeper.address()).await;
    (builder.flag("--zk", proxy.address).start().await, proxy)
}

fn limit_multi_reads(proxy: &ErrorProxy, max_ops: usize) {
    proxy.set_rule(move |request| (request.count_read_ops() > max_ops).then_some(error_code::BAD_ARGUMENTS));
}

async fn acquire_locks(sidecar: &Sidecar, lock_count: usize) -> Vec<Lease> {
    let leases = stream::iter(0..lock_count).map(async |index| sidecar.acquire(&index.to_string()).await);
    leases.buffered(100).collect().await
}

async fn assert_force_release_ends_lease(sidecar: &Sidecar, name: &str, lease: &Lease) {
    let request =
        ForceReleaseRequest { name: name.into(), fencing_token: lease.fencing_token, ..Default::default() };
    sidecar.wait_for_published_holder(name).await;
    sidecar.locks().force_release(request).await.unwrap();
    wait_until("a renewal to fail", async || sidecar.renew_lease(lease).await.is_err()).await;
    assert_error(sidecar.renew_lease(lease).await, Reason::LeaseLost);
}

/// Waits for `attempt_count` further rejections, and returns how long they took.
async fn measure_rejections(proxy: &ErrorProxy, attempt_count: usize) -> Duration {
    let (started_at, expected_count) = (Instant::now(), proxy.get_rejected_count() + attempt_count);
    wait_until("further rejections", async || proxy.get_rejected_count() >= expected_count).await;
    started_at.elapsed()
}

#[tokio::test]
async fn force_release_works_among_1700_locks_within_the_default_multi_read_limit() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
    limit_multi_reads(&proxy, DEFAULT_MAX_OPS);
    let leases = acquire_locks(&sidecar, 1_700).await;
    assert_force_release_ends_lease(&sidecar, "1699", &leases[1_699]).await;
    assert_eq!(proxy.get_rejected_count(), 0);
}

#[tokio::test]
async fn waiters_on_2000_locks_are_granted_when_the_holding_sidecar_is_killed() {
    let environment = TestEnvironment::new().await;
    let holder = environment.sidecar_builder().flag("--session-timeout", "10s").start().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
    limit_multi_reads(&proxy, DEFAULT_MAX_OPS);
    let names = Vec::from_iter((0..2_000).map(|index| index.to_string()));
    let chunks =
        names.chunks(100).map(|chunk| build_multi_lock(&Vec::from_iter(chunk.iter().map(String::as_str))));
    let _holds = join_all(chunks.map(|request| holder.start_hold(request))).await;
    let waiters = Vec::from_iter(names.iter().map(|name| sidecar.spawn_acquire(build_exclusive(name))));
    sidecar.wait_for_gauge("waiters", names.len()).await;
    waiters[0].assert_pending(&sidecar).await;

    holder.kill();
    join_all(waiters.into_iter().map(Waiter::wait_for_grant)).await;
    assert_eq!(proxy.get_rejected_count(), 0);
}

#[tokio::test]
async fn lowered_multi_read_limit_is_learned_by_both_sessions() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
    limit_multi_reads(&proxy, 7);
    let leases = acquire_locks(&sidecar, 600).await;
    assert_force_release_ends_lease(&sidecar, "599", &leases[599]).await;
    let list_locks = async || {
        let request = ListLocksRequest { page_size: 1_000, ..Default::default() };
        sidecar.locks().list_locks(request).await.unwrap().into_inner().locks
    };
    assert_eq!(list_locks().await.len(), 600);

    let rejected_count = proxy.get_rejected_count();
    assert!(rejected_count > 0);
    assert_eq!(list_locks().await.len(), 600);
    assert_eq!(proxy.get_rejected_count(), rejected_count);
}

#[tokio::test]
async fn result_over_the_multi_read_response_limit_is_read_with_a_plain_request() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
    proxy.set_rule(|request| {
        (request.opcode == opcode::MULTI_READ && request.contains_text("/door"))
            .then_some(error_code::BAD_ARGUMENTS)
    });
    let lease = sidecar.acquire("door").await;
    let waiter = sidecar.enqueue_waiter(&environment, build_exclusive("door")).await;
    assert_eq!(sidecar.wait_for_published_holder("door").await.fencing_token, lease.fencing_token);
    sidecar.release(&lease).await;
    waiter.wait_for_grant().await;
}

#[tokio::test]
async fn failed_write_is_retried_with_backoff_and_reported() {
    for (code, cause) in [(error_code::THROTTLED, "throttled"), (error_code::MARSHALLING_ERROR, "marshal")] {
        let environment = TestEnvironment::new().await;
        let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
        let lease = sidecar.acquire("gate").await;
        proxy.set_rule(move |request| {
            ([opcode::MULTI, opcode::CREATE2].contains(&request.opcode) && request.contains_text("/door"))
                .then_some(code)
        });
        let started_at = Instant::now();
        let waiter = sidecar.spawn_acquire(build_exclusive("door"));
        assert!(measure_rejections(&proxy, 6).await > Duration::from_millis(700));
        let result =
            sidecar.acquire_with(AcquireRequest { wait: millis(0), ..build_exclusive("window") }).await;
        assert!(result.is_ok() || result.is_err_and(|status| status.message().contains(cause)));
        assert!(!sidecar.is_ready().await);
        sidecar.renew_lease(&lease).await.unwrap();
        let log = sidecar.log();
        let max_line_count = 1 + started_at.elapsed().as_secs() as usize / 10;
        assert!(log.contains(cause) && log.matches(FAILURE_LOG_LINE).count() <= max_line_count, "{log}");

        proxy.set_rule(|_| None);
        waiter.wait_for_grant().await;
        sidecar.wait_until_ready().await;
        assert_eq!(environment.list_lock_nodes("door").await.len(), 1);
    }
}

#[tokio::test]
async fn failed_read_is_reported_to_acquire_and_to_list_locks() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
    // The parent exists, so a grant needs a read.
    let znode = create_foreign_node(
        &environment,
        "door",
        "x-lock-",
        zookeeper_client::CreateMode::EphemeralSequential,
    )
    .await;
    environment.get_zookeeper_client().await.delete(&znode, None).await.unwrap();
    proxy.set_rule(|request| (request.opcode == opcode::MULTI_READ).then_some(error_code::THROTTLED));

    let started_at = Instant::now();
    assert_error(sidecar.try_acquire("door").await, Reason::ZookeeperUnavailable)
        .assert_mentions("throttled");
    assert!(proxy.get_rejected_count() as u64 <= 8 + started_at.elapsed().as_secs());
    let result = sidecar.locks().list_locks(ListLocksRequest::default()).await;
    assert_error(result, Reason::ZookeeperUnavailable).assert_mentions("throttled");
}

#[tokio::test]
async fn failed_watch_is_retried_with_backoff() {
    let environment = TestEnvironment::new().await;
    let holder = configure_long_session(&environment).start().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_long_session(&environment)).await;
    let lease = holder.acquire("door").await;
    proxy.set_rule(|request| (request.opcode == opcode::GET_DATA).then_some(error_code::THROTTLED));
    let waiter = sidecar.spawn_acquire(build_exclusive("door"));
    assert!(measure_rejections(&proxy, 6).await > Duration::from_millis(700));
    sidecar.wait_for_log(FAILURE_LOG_LINE).await;
    holder.release(&lease).await;
    waiter.wait_for_grant().await;
}

#[tokio::test]
async fn failed_heartbeat_is_retried_with_backoff_and_ends_a_hold_with_its_cause() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_behind_proxy(&environment, configure_short_session(&environment)).await;
    let mut hold = sidecar.start_hold(build_exclusive("door")).await;
    sidecar.wait_for_published_holder("door").await;
    let started_at = Instant::now();
    proxy.set_rule(|request| (request.opcode == opcode::MULTI).then_some(error_code::THROTTLED));
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("throttled");
    // The maximum delay is a tenth of the session timeout, and a retry has at most two writes.
    assert!(proxy.get_rejected_count() as u128 <= 2 * (6 + started_at.elapsed().as_millis() / 400));
}

#[tokio::test]
async fn zookeeper_3_4_is_reported_as_too_old_without_a_session_storm() {
    let environment = TestEnvironment::new().await;
    let proxy = ErrorProxy::start(environment.zookeeper.address()).await;
    // 3.4 has no opcode from `create2` to `getEphemerals`, except `auth` (100) to `sasl` (102).
    proxy.set_rule(|request| matches!(request.opcode, 15..100 | 103..).then_some(error_code::UNIMPLEMENTED));
    let started_at = Instant::now();
    let sidecar = configure_long_session(&environment).flag("--zk", proxy.address).spawn().await;
    let cause = "needs ZooKeeper 3.6 or later";
    sidecar.wait_for_log(cause).await;
    for _ in 0..20 {
        assert_error(sidecar.try_acquire("door").await, Reason::ZookeeperUnavailable).assert_mentions(cause);
        let result = sidecar.locks().list_locks(ListLocksRequest::default()).await;
        assert_error(result, Reason::ZookeeperUnavailable).assert_mentions(cause);
    }
    wait_until("a third session", async || proxy.get_session_count() >= 3).await;
    // The lock session and the observer each wait at least a second between attempts.
    assert!(proxy.get_session_count() as u64 <= 2 * (1 + started_at.elapsed().as_secs()));
}

#[tokio::test]
async fn local_sessions_without_upgrading_are_reported_by_leader_and_follower() {
    let options = ZooKeeperOptions::for_tests().setting("localSessionsEnabled", true);
    let ensemble = ZooKeeperEnsemble::start(options).await.unwrap();
    for index in [ensemble.wait_for_leader().await.unwrap(), ensemble.wait_for_follower().await.unwrap()] {
        let sidecar = SidecarBuilder::new().flag("--zk", ensemble.servers[index].address()).spawn().await;
        let cause = "localSessionsUpgradingEnabled";
        sidecar.wait_for_log(cause).await;
        assert_error(sidecar.try_acquire("door").await, Reason::ZookeeperUnavailable).assert_mentions(cause);
        assert!(!sidecar.is_ready().await);
    }
}
