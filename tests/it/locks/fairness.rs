//! FIFO order, starvation, and the herd effect.

use std::cell::Cell;

use futures_util::future::join_all;
use lockusher::proto::AcquireRequest;

use super::client::*;
use crate::support::{Sidecar, TestEnvironment, wait_until};

#[tokio::test]
async fn waiters_on_three_sidecars_are_granted_in_fifo_order() {
    let environment = TestEnvironment::new().await;
    let sidecars = start_sidecars::<3>(configure_long_session(&environment)).await;
    let mut holder = (&sidecars[0], sidecars[0].acquire("door").await);
    let mut waiters = Vec::new();
    for sidecar in [1, 2, 0, 0, 2, 1, 1, 0, 2].map(|index| &sidecars[index]) {
        waiters.push((sidecar, sidecar.enqueue_waiter(&environment, build_exclusive("door")).await));
    }
    // A waiter granted out of order would never release, so the expected waiter would time out.
    for (sidecar, waiter) in waiters {
        holder.0.release(&holder.1).await;
        let lease = waiter.wait_for_grant().await.lease;
        assert!(lease.fencing_token > holder.1.fencing_token);
        holder = (sidecar, lease);
    }
}

#[tokio::test]
async fn callers_in_one_queue_entry_are_granted_in_fifo_order() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).flag("--fairness-window", "1m").start().await;
    let mut lease = sidecar.acquire("door").await;
    let mut waiters = Vec::new();
    for count in 1..=5 {
        waiters.push(sidecar.spawn_acquire(build_exclusive("door")));
        sidecar.wait_for_gauge("waiters", count).await;
    }
    assert_eq!(environment.list_lock_nodes("door").await.len(), 1);
    for waiter in waiters {
        sidecar.release(&lease).await;
        let token = lease.fencing_token;
        lease = waiter.wait_for_grant().await.lease;
        assert_eq!(lease.fencing_token, token + 1);
    }
}

#[tokio::test]
async fn release_notifies_only_the_next_sidecar() {
    let environment = TestEnvironment::new().await;
    let [holder, next, third, fourth] = start_sidecars(configure_long_session(&environment)).await;
    let lease = holder.acquire("door").await;
    holder.wait_for_published_holder("door").await;
    let mut waiters = Vec::new();
    for sidecar in [&next, &third, &fourth] {
        waiters.push(sidecar.enqueue_waiter(&environment, build_exclusive("door")).await);
    }
    wait_for_watches(&environment, "door", 0..3, 1).await;
    let get_watch_event_count =
        async |sidecar: &Sidecar| sidecar.get_metric("lockusher_zookeeper_watch_events_total").await;
    let before = get_watch_event_count(&next).await;

    holder.release(&lease).await;
    waiters.remove(0).wait_for_grant().await;
    assert!(get_watch_event_count(&next).await > before);
    // The new holder is published after 100 ms, which triggers its successor's watch once.
    next.wait_for_published_holder("door").await;
    waiters[0].assert_pending(&third).await;
    waiters[1].assert_pending(&fourth).await;
    assert!(get_watch_event_count(&third).await <= 1.0);
    assert_eq!(get_watch_event_count(&fourth).await, 0.0);
}

/// Asserts that another sidecar acquires the lock ten times while 20 callers repeat `request`.
async fn assert_not_starved_by(request: AcquireRequest) {
    let environment = TestEnvironment::new().await;
    let [busy, quiet] = start_sidecars(configure_long_session(&environment)).await;
    let (done, grant_count) = (Cell::new(false), Cell::new(0));
    let stream = join_all((0..20).map(async |_| {
        while !done.get() {
            let lease = busy.acquire_with(request.clone()).await.unwrap();
            grant_count.set(grant_count.get() + 1);
            busy.release(&lease).await;
        }
    }));
    let other_caller = async {
        for _ in 0..10 {
            let before = grant_count.get();
            wait_until("20 more grants on the busy sidecar", async || grant_count.get() > before + 20).await;
            quiet.release(&quiet.acquire("door").await).await;
        }
        done.set(true);
    };
    tokio::join!(stream, other_caller);
}

#[tokio::test]
async fn continuous_shared_callers_do_not_starve_an_exclusive_caller() {
    assert_not_starved_by(build_shared("door")).await;
}

#[tokio::test]
async fn busy_sidecar_does_not_starve_another_sidecar() {
    assert_not_starved_by(build_exclusive("door")).await;
}
