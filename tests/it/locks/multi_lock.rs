//! Multi-locks: several locks under one lease.

use futures_util::future::join_all;
use lockusher::{model::limits, proto::AcquireRequest};

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, wait_until};

#[tokio::test]
async fn multi_lock_is_atomic_with_a_token_per_lock() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let single = a.acquire("savings").await;
    let both = build_multi_lock(&["checking", "savings"]);
    let busy = assert_error(b.acquire_with(with_zero_wait(both.clone())).await, Reason::LockBusy);
    assert_eq!(busy.details["name"], "savings");
    environment.wait_for_queue_length("checking", 0).await;

    let waiter = b.enqueue_waiter(&environment, both).await;
    waiter.assert_pending(&b).await;
    a.release(&single).await;
    let lease = waiter.wait_for_grant().await.lease;
    for name in ["checking", "savings"] {
        assert!(lease.fencing_tokens[name] > single.fencing_token);
        assert_error(a.try_acquire(name).await, Reason::LockBusy);
    }
    b.release(&lease).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn multi_locks_in_opposite_orders_do_not_deadlock() {
    let environment = TestEnvironment::new().await;
    let sidecars = start_sidecars::<3>(configure_long_session(&environment)).await;
    // Any two of these have a lock in common.
    let orders = [["a", "b"], ["b", "a"], ["b", "c"], ["c", "b"], ["c", "a"], ["a", "c"]];
    let guarded_counter = GuardedCounter::default();
    join_all(sidecars.iter().cycle().zip(orders.iter().chain(&orders[1..])).map(async |(sidecar, names)| {
        for _ in 0..15 {
            let lease = sidecar.acquire_with(build_multi_lock(names)).await.unwrap();
            guarded_counter.increment().await;
            sidecar.release(&lease).await;
        }
    }))
    .await;
    assert_eq!(guarded_counter.get_count(), 11 * 15);
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn loss_of_one_lock_revokes_the_whole_lease() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let mut hold = sidecar.start_hold(build_multi_lock(&["a", "b"])).await;
    delete_lock_node(&environment, "b", 0).await;
    assert_error(hold.wait_for_error().await, Reason::LeaseLost);
}

#[tokio::test]
async fn shared_multi_locks_of_max_size_do_not_block_other_locks() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).flag("--fairness-window", "1s").start().await;
    let request = AcquireRequest {
        names: Vec::from_iter((0..limits::MAX_LOCKS_PER_LEASE).map(|index| index.to_string())),
        owner: "x".repeat(limits::MAX_OWNER_BYTES),
        ..build_shared("")
    };
    join_all((0..50).map(|_| sidecar.acquire_grant(request.clone()))).await;
    wait_until("all holders to be published", async || {
        let holders = sidecar.inspect_lock("0").await.holders;
        holders.iter().filter(|holder| holder.fencing_token > 0).count() == 50
    })
    .await;
    sidecar.release(&sidecar.acquire("door").await).await;
    environment.wait_for_queue_length("door", 0).await;
}
