//! Sales and the item's lock: cached leases, waits and `lease_id`.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use lockusher::{
    model::limits,
    proto::{stock_operation::Operation::Decr, *},
};

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, millis};

const LOCK: &str = "stock:hat";

fn with_wait(wait_ms: u64, order: DecrStockRequest) -> DecrStockRequest {
    DecrStockRequest { wait: millis(wait_ms), ..order }
}

fn with_lease(lease: &Lease, order: DecrStockRequest) -> DecrStockRequest {
    DecrStockRequest { lease_id: lease.lease_id.clone(), ..order }
}

#[tokio::test]
async fn sales_share_cached_lease_until_item_is_idle() {
    let (environment, sidecar, client) = start_with_stock(&[("hat", 1000), ("cap", 1000)]).await;
    let writes = async || sidecar.get_metric("lockusher_zookeeper_batch_size_count").await;
    let before = writes().await;
    for _ in 0..300 {
        client.decr(build_cart(&[("hat", 1), ("cap", 1)], "")).await.unwrap();
    }
    assert!(before > 0.0 && writes().await - before < 50.0);
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn exclusive_lock_is_granted_under_sales_load_and_blocks_sales() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 1_000_000)]).await;
    let other = environment.start_sidecar().await;
    let sales = async {
        loop {
            client.sell("hat", 1, "").await.unwrap();
        }
    };
    let exclusive_holds = async {
        for _ in 0..10 {
            let lease = other.acquire(LOCK).await;
            let observed = get_counter(environment.redis(), "hat").await;
            environment.wait_for_queue_length(LOCK, 2).await;
            assert_eq!(get_counter(environment.redis(), "hat").await, observed);
            other.release(&lease).await;
        }
    };
    tokio::select! { () = sales => {}, () = exclusive_holds => {} }
}

#[tokio::test]
async fn sale_times_out_with_lock_busy_while_reads_and_other_items_proceed() {
    let (environment, sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    let lease = sidecar.acquire(LOCK).await;
    for wait_ms in [0, 50] {
        assert_error(client.decr(with_wait(wait_ms, build_sale("hat", 1, "a"))).await, Reason::LockBusy)
            .assert_mentions(LOCK);
        assert_error(
            client.decr(with_wait(wait_ms, build_cart(&[("cap", 1), ("hat", 1)], "a"))).await,
            Reason::LockBusy,
        );
    }
    client.sell("cap", 1, "").await.unwrap();
    assert_eq!(client.get_levels("hat").await.0, 9);
    environment.wait_for_queue_length(LOCK, 1).await;
    sidecar.release(&lease).await;
    assert_eq!(client.decr(with_wait(0, build_sale("hat", 1, "a"))).await.unwrap().remaining(), 8);
}

#[tokio::test]
async fn unlocked_item_without_cached_lease_sells_with_minimal_wait() {
    let (environment, _sidecar, client) = start_with_stock(&[]).await;
    for wait_ms in [0, 1] {
        let item = format!("cold-{wait_ms}");
        set_counter(environment.redis(), &item, "1").await;
        client.decr(with_wait(wait_ms, build_sale(&item, 1, ""))).await.unwrap();
    }
}

#[tokio::test]
async fn cancelled_sale_takes_nothing_and_leaves_queue() {
    let (environment, sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    let lease = sidecar.acquire(LOCK).await;
    tokio::select! {
        result = client.sell("hat", 1, "a") => panic!("{result:?}"),
        () = environment.wait_for_queue_length(LOCK, 2) => {}
    }
    environment.wait_for_queue_length(LOCK, 1).await;
    sidecar.release(&lease).await;
    assert_eq!(client.sell("hat", 1, "b").await.unwrap().remaining(), 8);
}

#[tokio::test]
async fn holder_writes_with_lease_id_until_release() {
    let (environment, sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    let other = environment.start_sidecar().await;
    let lease = sidecar.acquire(&client.get("hat").await.unwrap().lock_name).await;
    let recount =
        SetStockRequest { lease_id: lease.lease_id.clone(), expected: Some(9), ..build_set("hat", 20) };
    client.set(recount).await.unwrap();
    assert_eq!(
        client.decr(with_lease(&lease, with_wait(0, build_sale("hat", 1, "a")))).await.unwrap().remaining(),
        19
    );
    assert!(sidecar.release(&lease).await);
    other.try_acquire(LOCK).await.unwrap();
    assert_error(client.decr(with_lease(&lease, build_sale("hat", 1, "b"))).await, Reason::LeaseLost);
}

#[tokio::test]
async fn lease_id_must_be_exclusive_and_include_every_item() {
    let (_environment, sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    let both = || build_cart(&[("hat", 1), ("cap", 1)], "a");
    let build_acquire_request = |names: &[&str], mode: LockMode| AcquireRequest {
        names: names.iter().map(|&name| name.into()).collect(),
        mode: mode.into(),
        wait: get_long_wait(),
        ..Default::default()
    };
    for (names, mode) in [(&[LOCK][..], LockMode::Exclusive), (&[LOCK, "stock:cap"], LockMode::Shared)] {
        let lease = sidecar.acquire_with(build_acquire_request(names, mode)).await.unwrap();
        assert_error(client.decr(with_lease(&lease, both())).await, Reason::InvalidArgument);
        sidecar.release(&lease).await;
    }
    for lease_id in ["nonsense".into(), "0".repeat(32)] {
        assert_error(client.decr(DecrStockRequest { lease_id, ..both() }).await, Reason::LeaseLost);
    }
    let lease =
        sidecar.acquire_with(build_acquire_request(&[LOCK, "stock:cap"], LockMode::Exclusive)).await.unwrap();
    assert_eq!(client.decr(with_lease(&lease, both())).await.unwrap().remaining_by_item["cap"], 8);
}

#[tokio::test]
async fn cart_refund_requires_every_item_lock() {
    let (_environment, sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    client.decr(build_cart(&[("hat", 1), ("cap", 1)], "a")).await.unwrap();
    sidecar.acquire(LOCK).await;
    let refund = RefundStockRequest { wait: millis(0), ..build_request!(RefundStockRequest, "cap", "a") };
    assert_error(client.0.clone().refund_stock(refund).await, Reason::LockBusy);
    assert_eq!(client.get_levels("cap").await.0, 8);
}

#[tokio::test]
async fn constant_stock_lock_guards_every_item() {
    let (_environment, sidecar, client) =
        start_with_flags(&["--stock-lock", "lock"], &[("hat", 9), ("cap", 9)]).await;
    assert_eq!(client.get("cap").await.unwrap().lock_name, "lock");
    let lease = sidecar.acquire("lock").await;
    assert_error(client.decr(with_wait(0, build_sale("cap", 1, ""))).await, Reason::LockBusy);
    client.decr(with_lease(&lease, build_cart(&[("hat", 1), ("cap", 1)], "a"))).await.unwrap();
    sidecar.release(&lease).await;
    assert_eq!(client.refund("hat", "a").await.unwrap().remaining(), 9);
}

#[tokio::test]
async fn stock_lock_none_ignores_locks_and_rejects_lease_id() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.sidecar_builder().flag("--stock-lock", "None").start().await;
    let (client, lease) = (StockClient::at(&sidecar), sidecar.acquire(LOCK).await);
    client.set(SetStockRequest { wait: millis(0), ..build_set("hat", 9) }).await.unwrap();
    assert_eq!(client.get("hat").await.unwrap().lock_name, "");
    assert_error(client.decr(with_lease(&lease, build_sale("hat", 1, ""))).await, Reason::InvalidArgument)
        .assert_mentions("--stock-lock");
}

#[tokio::test]
async fn identical_carts_do_not_deadlock_with_sequential_item_locking() {
    let (environment, sidecar, client) =
        start_with_flags(&["--session-timeout", "20m"], &[("hat", 9), ("cap", 9)]).await;
    sidecar.acquire(LOCK).await;
    let buyer = async || {
        loop {
            assert_error(
                client.decr(with_wait(300, build_cart(&[("hat", 1), ("cap", 1)], ""))).await,
                Reason::LockBusy,
            );
        }
    };
    let recount = async {
        environment.wait_for_queue_length(LOCK, 2).await;
        sidecar.acquire("stock:cap").await
    };
    let later_buyer = async {
        tokio::time::sleep(Duration::from_millis(150)).await;
        buyer().await
    };
    tokio::select! { _ = recount => {}, () = buyer() => {}, () = later_buyer => {} }
}

#[tokio::test]
async fn operations_over_pending_limit_are_rejected() {
    let (_environment, sidecar, client) =
        start_with_flags(&["--session-timeout", "20m"], &[("hat", 1_000_000)]).await;
    let lease = sidecar.acquire(LOCK).await;
    let batch = |_| client.batch((0..limits::MAX_BATCH_OPERATIONS).map(|_| Decr(build_sale("hat", 1, ""))));
    let max_batch_count = limits::MAX_PENDING_LINES / limits::MAX_BATCH_OPERATIONS;
    let mut batches = FuturesUnordered::from_iter((0..=max_batch_count).map(batch));
    assert_error(batches.next().await.unwrap().map(drop), Reason::LimitReached).assert_mentions("100000");
    client
        .decr(DecrStockRequest { lease_id: lease.lease_id.clone(), ..build_sale("hat", 1, "") })
        .await
        .unwrap();
    client.get("hat").await.unwrap();
    sidecar.release(&lease).await;
    batches.count().await;
    assert_eq!(client.get_levels("hat").await.0, 899_999);
}

#[tokio::test]
async fn cart_is_rejected_before_validation_while_queue_is_full_unless_it_has_lease_id() {
    let (_environment, sidecar, client) =
        start_with_flags(&["--session-timeout", "20m"], &[("hat", 10)]).await;
    let lease = sidecar.acquire(LOCK).await;
    let stock_ids = Vec::from_iter((1..limits::MAX_CART_LINES).map(|index| format!("item-{index}")));
    let lines = Vec::from_iter(stock_ids.iter().map(|id| (id.as_str(), 1)).chain([("hat", 1)]));
    let cart = |_| client.decr(with_wait(600_000, build_cart(&lines, "")));
    let max_cart_count = limits::MAX_PENDING_LINES / limits::MAX_CART_LINES;
    let mut carts = FuturesUnordered::from_iter((0..=max_cart_count).map(cart));
    assert_error(carts.next().await.unwrap(), Reason::LimitReached).assert_mentions("100000");

    let invalid_cart = build_cart(&[("hat", 1), ("cap", 0)], "");
    assert_error(client.decr(invalid_cart).await, Reason::LimitReached).assert_mentions("100000");
    let sale = client.decr(with_lease(&lease, build_cart(&[("hat", 1), ("hat", 2)], ""))).await.unwrap();
    assert_eq!(sale.remaining_by_item["hat"], 7);
}
