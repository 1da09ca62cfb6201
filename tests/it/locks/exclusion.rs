//! Mutual exclusion between lock modes, callers and names.

use futures_util::future::join_all;

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error};

#[tokio::test]
async fn guarded_counter_loses_no_update_and_tokens_increase() {
    for window in ["10ms", "0s"] {
        let environment = TestEnvironment::new().await;
        let sidecars =
            start_sidecars::<3>(configure_long_session(&environment).flag("--fairness-window", window)).await;
        let guarded_counter = GuardedCounter::default();
        join_all(sidecars.iter().cycle().take(15).map(async |sidecar| {
            for _ in 0..20 {
                guarded_counter.increment_under_lock(sidecar, build_exclusive("counter")).await;
            }
        }))
        .await;
        assert_eq!(guarded_counter.get_count(), 300);
        environment.wait_for_no_znodes().await;
    }
}

#[tokio::test]
async fn callers_of_one_sidecar_exclude_each_other_even_with_one_owner() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let first = sidecar.acquire_grant(build_with_owner("door", "worker")).await;
    assert_error(
        sidecar.acquire_with(with_zero_wait(build_with_owner("door", "worker"))).await,
        Reason::LockBusy,
    );
    assert!(sidecar.release(&first.lease).await);
    assert!(sidecar.try_acquire("door").await.unwrap().fencing_token > first.lease.fencing_token);
}

#[tokio::test]
async fn shared_holders_admit_each_other_and_exclude_a_writer() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let first = a.acquire_with(with_zero_wait(build_shared("page"))).await.unwrap();
    let second = b.acquire_with(with_zero_wait(build_shared("page"))).await.unwrap();
    let writer = b.enqueue_waiter(&environment, build_exclusive("page")).await;
    assert_error(a.acquire_with(with_zero_wait(build_shared("page"))).await, Reason::LockBusy);

    b.release(&second).await;
    writer.assert_pending(&b).await;
    a.release(&first).await;
    let writer = writer.wait_for_grant().await;
    assert!(writer.lease.fencing_token > first.fencing_token.max(second.fencing_token));
    assert_error(a.acquire_with(with_zero_wait(build_shared("page"))).await, Reason::LockBusy);
}

#[tokio::test]
async fn any_two_names_are_independent_locks() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let longest = "\u{1f512}".repeat(128);
    let names = [
        "a",
        "A",
        " a",
        "a/b",
        "a%2Fb",
        "/",
        "/a",
        ".",
        "..",
        "%2E",
        "a\0",
        "line\n",
        "库存:7",
        "قفل",
        "🔒",
        "é",
        "e\u{301}",
        "\u{fffd}",
        "\u{e000}",
        "zookeeper",
        &longest,
    ];
    let mut leases = Vec::new();
    for name in names {
        leases.push(a.try_acquire(name).await.unwrap());
    }
    for (name, lease) in names.into_iter().zip(leases) {
        assert_eq!(lease.name, name);
        assert_eq!(assert_error(b.try_acquire(name).await, Reason::LockBusy).details["name"], name);
        assert!(a.release(&lease).await);
    }
    environment.wait_for_no_znodes().await;
}
