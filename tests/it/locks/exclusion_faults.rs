//! Mutual exclusion under session expiry, node deletion, pauses and clock steps.

use std::{fs, time::Duration};

use lockusher::proto::AcquireRequest;

use super::client::*;
use crate::{
    servers::{Fault, Sandbox, ZooKeeperOptions},
    support::{
        Reason, TestEnvironment, assert_error, build_program_command, run, seconds, to_duration, wait_until,
    },
};

#[tokio::test]
async fn waiter_with_deleted_znode_is_requeued() {
    let environment = TestEnvironment::new().await;
    let [a, b, c] = start_sidecars(configure_long_session(&environment)).await;
    let first = a.acquire("door").await;
    let deleted = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    let third = c.enqueue_waiter(&environment, build_exclusive("door")).await;
    delete_lock_node(&environment, "door", 1).await;
    a.release(&first).await;

    let third = third.wait_for_grant().await.lease;
    environment.wait_for_queue_length("door", 2).await;
    deleted.assert_pending(&b).await;
    c.release(&third).await;
    assert!(deleted.wait_for_grant().await.lease.fencing_token > third.fencing_token);
}

#[tokio::test]
async fn waiter_with_expired_session_is_requeued() {
    let environment = TestEnvironment::new().await;
    let ([a, c], (b, proxy)) = (
        start_sidecars(configure_long_session(&environment)).await,
        start_with_proxy(&environment, configure_short_session(&environment)).await,
    );
    let first = a.acquire("door").await;
    let expired = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    let third = c.enqueue_waiter(&environment, build_exclusive("door")).await;
    environment.expire_session(&proxy).await;
    a.release(&first).await;

    let third = third.wait_for_grant().await.lease;
    environment.wait_for_queue_length("door", 2).await;
    expired.assert_pending(&b).await;
    c.release(&third).await;
    assert!(expired.wait_for_grant().await.lease.fencing_token > third.fencing_token);
}

#[tokio::test]
async fn session_expiry_revokes_holder_and_grants_waiter_in_next_session() {
    let environment = TestEnvironment::new().await;
    let (sidecar, proxy) = start_with_proxy(&environment, configure_short_session(&environment)).await;
    let mut hold = sidecar.start_hold(build_exclusive("door")).await;
    let waiter = sidecar.enqueue_waiter(&environment, build_exclusive("door")).await;
    environment.expire_session(&proxy).await;
    assert_error(hold.wait_for_error().await, Reason::LeaseLost);
    waiter.wait_for_grant().await.assert_granted_after(&hold.latest);
    assert_error(sidecar.renew_lease(&hold.latest.lease).await, Reason::LeaseLost);
    assert!(sidecar.get_session_count().await > 1.0);
}

#[tokio::test]
async fn renewals_fail_when_zookeeper_traffic_is_dropped() {
    let environment = TestEnvironment::new().await;
    let ((a, proxy), b) = (
        start_with_proxy(&environment, configure_short_session(&environment)).await,
        configure_long_session(&environment).start().await,
    );
    let first = a.acquire_grant(build_exclusive("door")).await;
    let waiter = b.spawn_acquire(build_exclusive("door"));
    proxy.inject(Fault::Blackhole);
    let (last, reasons) = a.renew_until_lost(first).await;
    assert_eq!(reasons[0], Reason::ZookeeperUnavailable);
    waiter.wait_for_grant().await.assert_granted_after(&last);
}

#[tokio::test]
async fn paused_sidecar_rejects_renewal_after_resume() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let first = a.acquire_grant(build_exclusive("door")).await;
    let waiter = a.enqueue_waiter(&environment, build_exclusive("door")).await;
    a.pause();
    let next = b.acquire_grant(build_exclusive("door")).await;
    next.assert_granted_after(&first);
    a.resume();
    assert_error(a.renew_lease(&first.lease).await, Reason::LeaseLost);
    environment.wait_for_queue_length("door", 2).await;
    waiter.assert_pending(&a).await;
}

#[tokio::test]
async fn lost_leases_stay_lost_after_zookeeper_restart_with_or_without_data() {
    let environment = TestEnvironment::with_dedicated_zookeeper(ZooKeeperOptions::for_tests()).await;
    let sidecar = configure_short_session(&environment).start().await;
    let mut hold = sidecar.start_hold(build_exclusive("door")).await;
    let old = environment.list_lock_nodes("door").await;
    environment.zookeeper.kill();
    assert_error(hold.wait_for_error().await, Reason::LeaseLost);
    sidecar.wait_for_log("session ended").await;

    environment.zookeeper.restart().await.unwrap();
    let next = sidecar.acquire_grant(build_exclusive("door")).await;
    next.assert_granted_after(&hold.latest);
    assert!(
        !environment.list_lock_nodes("door").await.contains(&old[0]),
        "an old znode was reused or ignored"
    );
    assert_error(sidecar.renew_lease(&hold.latest.lease).await, Reason::LeaseLost);

    environment.zookeeper.restart_empty().await.unwrap();
    let (last, _) = sidecar.renew_until_lost(next).await;
    assert!(sidecar.acquire_grant(build_exclusive("door")).await.received_at >= last.valid_until);
}

#[tokio::test]
async fn wall_clock_step_does_not_affect_leases() {
    let environment = TestEnvironment::new().await;
    let directory = Sandbox::new("clock").unwrap();
    let offset = directory.write("offset", "+0").unwrap();
    let set_clock_offset = |to: &str| fs::rename(directory.write("next", to).unwrap(), &offset).unwrap();
    let mut faketime = build_program_command("faketime");
    faketime.args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]);
    let sidecar = configure_long_session(&environment)
        .env("LD_PRELOAD", run(faketime).await.expect_success().trim())
        .env("FAKETIME_TIMESTAMP_FILE", offset.display())
        .env("FAKETIME_NO_CACHE", 1)
        .env("FAKETIME_DONT_FAKE_MONOTONIC", 1)
        .start()
        .await;

    let long = sidecar.acquire("long").await;
    set_clock_offset("+1h");
    let get_age = async || to_duration(sidecar.inspect_lock("long").await.holders[0].age);
    wait_until("the sidecar to see the step", async || get_age().await >= Duration::from_secs(3600)).await;
    sidecar.renew_lease(&long).await.unwrap();

    let short = sidecar.acquire_grant(AcquireRequest { ttl: seconds(1), ..build_exclusive("short") }).await;
    set_clock_offset("-1h");
    sidecar.acquire_grant(build_exclusive("short")).await.assert_granted_after(&short);
    assert!(sidecar.release(&long).await);
}

#[tokio::test]
async fn writer_waits_for_remote_reader_after_local_reader_releases() {
    let environment = TestEnvironment::new().await;
    let [one, two] = start_sidecars(configure_long_session(&environment)).await;
    let remote_lease = two.acquire_grant(build_shared("page")).await.lease;
    let local_lease = one.acquire_grant(build_shared("page")).await.lease;
    let writer = one.enqueue_waiter(&environment, build_exclusive("page")).await;
    one.release(&local_lease).await;
    writer.assert_pending(&one).await;
    two.release(&remote_lease).await;
    writer.wait_for_grant().await;
}
