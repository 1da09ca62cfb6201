//! Sales under a catalog lease, and the intents that exclude items from it.

use std::time::{Duration, Instant};

use lockusher::proto::*;
use nix::sys::signal::Signal;

use super::client::*;
use crate::{
    servers::{Direction, Fault},
    support::{Reason, Sidecar, TestEnvironment, assert_error, millis, wait_for_value, wait_until},
};

const LOCK: &str = "stock:hat";
const STOCK: &[(&str, i64)] = &[("hat", 1_000_000), ("cap", 1_000_000)];
const FLAGS: &[&str] = &["--lock-caching", "on", "--session-timeout", "20m"];

/// A sidecar without `--redis` or lock caching.
async fn start_lock_sidecar(environment: &TestEnvironment) -> Sidecar {
    let builder = environment.sidecar_builder().without("--redis").flag("--session-timeout", "20m");
    builder.flag("--lock-caching", "off").start().await
}

async fn sell_without_wait(
    client: &StockClient,
    items: &[(&str, i64)],
) -> Result<DecrStockResponse, tonic::Status> {
    client.decr(DecrStockRequest { wait: millis(0), ..build_cart(items, "") }).await
}

async fn count_writes(sidecar: &Sidecar) -> f64 {
    sidecar.get_metric("lockusher_zookeeper_batch_size_count").await
}

#[tokio::test]
async fn covered_sales_send_no_write_and_drain_removes_seller_node() {
    let (environment, sidecar, client) = start_with_flags(FLAGS, STOCK).await;
    let write_count = count_writes(&sidecar).await;
    for index in 0..100 {
        let item = format!("item-{index}");
        client.set(build_set(&item, 1)).await.unwrap();
        client.decr(build_cart(&[(&item, 1), ("hat", 1)], "")).await.unwrap();
    }
    assert_eq!(count_writes(&sidecar).await, write_count);
    assert_eq!(environment.list_znodes().await.len(), 2, "the directory and one seller node");
    let locks = sidecar.locks().list_locks(ListLocksRequest::default()).await.unwrap();
    assert_eq!(locks.into_inner().locks, []);
    sidecar.terminate();
    assert!(sidecar.wait_for_exit().await.success());
    assert_eq!(environment.list_znodes().await, [""; 0]);
}

#[tokio::test]
async fn no_sale_applies_under_exclusive_or_semaphore_lease_from_any_sidecar() {
    let (environment, seller, client) = start_with_flags(FLAGS, STOCK).await;
    let other = start_lock_sidecar(&environment).await;
    let sales = async {
        loop {
            client.sell("hat", 1, "").await.unwrap();
        }
    };
    let holds = async {
        for index in 0..12 {
            let (sidecar, permits) = ([&other, &seller][index % 2], [None, None, Some(2)][index % 3]);
            let request =
                AcquireRequest { name: LOCK.into(), permits, wait: get_long_wait(), ..Default::default() };
            let lease = sidecar.acquire_with(request).await.unwrap();
            let observed = get_counter(environment.redis(), "hat").await;
            environment.wait_for_queue_length(LOCK, 2).await;
            sell_without_wait(&client, &[("cap", 1)]).await.unwrap();
            assert_eq!(get_counter(environment.redis(), "hat").await, observed);
            sidecar.release(&lease).await;
        }
    };
    tokio::select! { () = sales => {}, () = holds => {} }
}

#[tokio::test]
async fn try_once_just_after_sale_is_granted_and_sale_just_after_release_applies() {
    let (environment, seller, client) = start_with_flags(FLAGS, STOCK).await;
    let other = start_lock_sidecar(&environment).await;
    for index in 0..20 {
        let sidecar = [&other, &seller][index % 2];
        sell_without_wait(&client, &[("hat", 1), ("cap", 1)][..=index / 10]).await.unwrap();
        let lease = sidecar.try_acquire(LOCK).await.unwrap();
        assert_error(sell_without_wait(&client, &[("cap", 1), ("hat", 1)]).await, Reason::LockBusy);
        sidecar.release(&lease).await;
    }
}

#[tokio::test]
async fn seller_that_starts_later_excludes_item_until_its_intent_is_deleted() {
    let environment = TestEnvironment::with_redis().await;
    let (item, other) = ("a/b%-1 🔒", start_lock_sidecar(&environment).await);
    set_counter(environment.redis(), item, "1000000").await;
    let lease = other.acquire(&format!("stock:{item}")).await;
    let seller = environment.sidecar_builder().args(FLAGS).start().await;
    let client = StockClient::at(&seller);
    assert_error(sell_without_wait(&client, &[(item, 1)]).await, Reason::LockBusy);

    other.release(&lease).await;
    wait_until("sales to leave only the seller node", async || {
        client.sell(item, 1, "").await.unwrap();
        environment.list_znodes().await.len() == 2
    })
    .await;
    // `%intents` is gone, and the seller must still notice the next intent.
    other.try_acquire(&format!("stock:{item}")).await.unwrap();
}

#[tokio::test]
async fn other_items_sell_while_replacement_lease_is_pending() {
    let environment = TestEnvironment::with_redis().await;
    let (proxy, other) = (environment.zookeeper_proxy().await, start_lock_sidecar(&environment).await);
    let seller = environment.sidecar_builder().args(FLAGS).flag("--zk", proxy.address()).start().await;
    let client = StockClient::at(&seller);
    client.set(build_set("cap", 1_000_000)).await.unwrap();

    // Each step of the handover takes half a second. A sale that waited for one would be that slow.
    let delay = Duration::from_millis(500);
    proxy.inject(Fault::Delay(Direction::Requests, delay));
    let mut max_latency = Duration::ZERO;
    let sales = async {
        loop {
            let started_at = Instant::now();
            client.sell("cap", 1, "").await.unwrap();
            max_latency = max_latency.max(started_at.elapsed());
        }
    };
    tokio::select! { () = sales => {}, _ = other.acquire(LOCK) => {} }
    assert!((Duration::from_nanos(1)..delay).contains(&max_latency), "{max_latency:?}");
}

#[tokio::test]
async fn holder_recounts_with_lease_id_and_is_inspected_and_force_released() {
    let (_environment, sidecar, client) = start_with_flags(FLAGS, STOCK).await;
    let lease = sidecar.acquire(LOCK).await;
    let recount =
        SetStockRequest { lease_id: lease.lease_id.clone(), overwrite: true, ..build_set("hat", 20) };
    client.set(recount).await.unwrap();
    let locks = sidecar.locks().list_locks(ListLocksRequest::default()).await.unwrap().into_inner().locks;
    assert_eq!(Vec::from_iter(locks.iter().map(|lock| &lock.name)), [LOCK]);
    let request =
        ForceReleaseRequest { name: LOCK.into(), fencing_token: lease.fencing_token, ..Default::default() };
    sidecar.locks().force_release(request).await.unwrap();
    let holders = sidecar.locks().inspect_lock(InspectLockRequest { name: LOCK.into() }).await.unwrap();
    assert!(holders.into_inner().holders[0].force_release_requested);
    sidecar.release(&lease).await;
    assert_eq!(sell_without_wait(&client, &[("hat", 1)]).await.unwrap().remaining_by_item["hat"], 19);
}

#[tokio::test]
async fn dead_seller_blocks_item_locks_until_its_session_expires() {
    let flags = ["--lock-caching", "on", "--session-timeout", "10s"];
    let (environment, seller, _client) = start_with_flags(&flags, STOCK).await;
    let other = start_lock_sidecar(&environment).await;
    seller.signal(Signal::SIGKILL);
    assert_error(other.try_acquire(LOCK).await, Reason::LockBusy).assert_mentions("sales at");
    other.try_acquire("job").await.unwrap();
    other.acquire(LOCK).await;
    assert_eq!(environment.list_lock_nodes("%sellers").await, [""; 0]);
}

#[tokio::test]
async fn seller_replaces_lease_after_session_expiry_or_deletion_of_its_node() {
    let environment = TestEnvironment::with_redis().await;
    let proxy = environment.zookeeper_proxy().await;
    let builder = environment.sidecar_builder().flag("--zk", proxy.address()).flag("--session-timeout", "4s");
    let seller = builder.flag("--lock-caching", "on").start().await;
    let client = StockClient::at(&seller);
    client.set(build_set("hat", 1_000_000)).await.unwrap();
    let wait_for_new_node = async || {
        wait_for_value("a new seller node", async || {
            client.sell("hat", 1, "").await.ok()?;
            environment.list_lock_nodes("%sellers").await.pop()
        })
        .await
    };

    environment.expire_session(&proxy).await;
    let path = environment.path(&format!("%sellers/{}", wait_for_new_node().await));
    environment.get_zookeeper_client().await.delete(&path, None).await.unwrap();
    wait_for_new_node().await;
}

#[tokio::test]
async fn items_with_rule_or_custom_lock_name_get_no_catalog_lease() {
    for (flag, value, lock) in
        [("--lock-recipe", "stock:{id}=curator-mutex", LOCK), ("--stock-lock", "item-{id}", "item-hat")]
    {
        let (environment, _sidecar, client) =
            start_with_flags(&[FLAGS, &[flag, value]].concat(), STOCK).await;
        wait_until("a cached lease on the item's lock", async || {
            client.sell("hat", 1, "").await.unwrap();
            environment.list_lock_nodes(lock).await.len() == 1
        })
        .await;
        environment.wait_for_no_znodes().await;
    }
}
