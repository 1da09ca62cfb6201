//! `Hold`: renewal, cancellation, and callers that crash or become unresponsive.

use std::time::Instant;

use super::client::*;
use crate::{
    servers::{Direction, Fault, Process, Sandbox},
    support::{
        Reason, Sidecar, TestEnvironment, assert_error, build_program_command, to_duration, wait_until,
    },
};

/// Spawns a grpcurl process, and waits until it holds the lock "door".
async fn spawn_holder_process(sidecar: &Sidecar) -> Process {
    let mut grpcurl = build_program_command("grpcurl");
    grpcurl.args([
        "-plaintext",
        "-d",
        r#"{"name":"door"}"#,
        &sidecar.address,
        "lockusher.v1.LockService/Hold",
    ]);
    let caller = Process::spawn(Sandbox::new("caller").unwrap(), grpcurl, "Run scripts/test").unwrap();
    wait_until("the caller's grant", async || caller.stdout().contains("ttl")).await;
    caller
}

#[tokio::test]
async fn a_hold_is_renewed_past_its_ttl_and_its_session_timeout() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let mut hold = a.start_hold(build_exclusive("door")).await;
    let first = hold.latest.clone();
    hold.wait_until_valid_past(first.valid_until + 2 * to_duration(first.lease.ttl)).await;
    assert_eq!(hold.latest.lease.fencing_token, first.lease.fencing_token);
    assert_error(b.try_acquire("door").await, Reason::LockBusy);
    assert_error(
        HoldStream::start(b.channel.clone(), with_zero_wait(build_exclusive("door"))).await.map(drop),
        Reason::LockBusy,
    );
}

#[tokio::test]
async fn cancelled_hold_releases_the_lock_immediately() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let hold = a.start_hold(build_exclusive("door")).await;
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    drop(hold);
    b.release(&waiter.wait_for_grant().await.lease).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn killed_caller_releases_the_lock_immediately() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let caller = spawn_holder_process(&sidecar).await;
    assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
    caller.kill();
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn paused_caller_loses_the_lock_after_its_ttl() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let caller = spawn_holder_process(&a).await;
    let paused_at = Instant::now();
    caller.pause();
    let next = b.acquire_grant(build_exclusive("door")).await;
    assert!((next.received_at - paused_at).as_secs() >= 2, "the paused caller had a ttl of 2 s");
    caller.resume();
    wait_until("the caller to exit", async || !caller.is_running()).await;
    assert!(!caller.exit_status().unwrap().success());
}

#[tokio::test]
async fn unresponsive_caller_keeps_the_lock_until_its_last_ttl_expires() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let (channel, proxy) = a.connect_through_proxy().await;
    let mut hold = HoldStream::start(channel, build_exclusive("door")).await.unwrap();
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    proxy.inject(Fault::Hold(Direction::Requests));
    hold.wait_for_error().await.unwrap_err();
    waiter.wait_for_grant().await.assert_granted_after(&hold.latest);
}

#[tokio::test]
async fn hold_reports_at_risk_then_lease_lost_before_next_grant() {
    let environment = TestEnvironment::new().await;
    let ((a, proxy), b) = (
        start_with_proxy(&environment, configure_short_session(&environment)).await,
        configure_long_session(&environment).start().await,
    );
    let mut hold = a.start_hold(build_exclusive("door")).await;
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    proxy.inject(Fault::Blackhole);
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("ZooKeeper");
    let lost_at = Instant::now();
    assert!(hold.was_at_risk);
    let next = waiter.wait_for_grant().await;
    next.assert_granted_after(&hold.latest);
    assert!(lost_at < next.received_at);
}

#[tokio::test]
async fn hold_reports_lease_lost_when_its_znode_is_deleted() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let mut hold = a.start_hold(build_exclusive("door")).await;
    delete_lock_node(&environment, "door", 0).await;
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("deleted");
    assert!(b.acquire("door").await.fencing_token > hold.latest.lease.fencing_token);
}
