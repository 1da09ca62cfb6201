//! No oversell, and no double sale.

use futures_util::future::join_all;
use lockusher::proto::{RequestState, SetStockRequest};

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, wait_until};

async fn assert_no_oversell(stock: i64, buyers: usize) {
    let (environment, _sidecar, first) = start_with_stock(&[("hat", stock)]).await;
    let other = environment.start_sidecar().await;
    let clients = [first, StockClient::at(&other)];
    let buy = async |buyer: usize, client: usize| {
        clients[client % 2].sell("hat", 1, &format!("order-{buyer}")).await
    };

    let mut sold = Vec::new();
    for (buyer, result) in join_all((0..buyers).map(|buyer| buy(buyer, buyer))).await.into_iter().enumerate()
    {
        match result {
            Ok(sale) => sold.push((sale.remaining(), sale.replayed, buyer)),
            result => assert_eq!(assert_error(result, Reason::InsufficientStock).details["remaining"], "0"),
        }
    }
    sold.sort();
    assert!(
        sold.iter()
            .map(|&(remaining, replayed, _)| (remaining, replayed))
            .eq((0..stock).map(|remaining| (remaining, false)))
    );

    let replay = join_all(sold.iter().map(|&(.., buyer)| buy(buyer, buyer + 1))).await;
    for (&(remaining, ..), replay) in sold.iter().zip(replay.into_iter().map(Result::unwrap)) {
        assert_eq!((replay.remaining(), replay.replayed), (remaining, true));
    }
    assert_eq!(get_counter(environment.redis(), "hat").await.unwrap(), "0");
}

#[tokio::test]
async fn ten_buyers_on_two_sidecars_get_exactly_five_and_each_sale_replays() {
    assert_no_oversell(5, 10).await;
}

#[tokio::test]
async fn five_thousand_buyers_on_two_sidecars_get_exactly_a_thousand_and_each_sale_replays() {
    assert_no_oversell(1_000, 5_000).await;
}

#[tokio::test]
async fn request_id_applies_once_per_item_and_rejects_different_content() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    let copies = join_all((0..20).map(|_| client.sell("hat", 2, "a"))).await;
    assert_eq!(copies.iter().filter(|copy| !copy.as_ref().unwrap().replayed).count(), 1);
    assert!(!client.sell("cap", 1, "a").await.unwrap().replayed);

    assert_error(client.sell("hat", 3, "a").await, Reason::RequestIdReused).assert_mentions("a sale of 2");
    assert_error(client.incr(build_restock("hat", 2, "a")).await, Reason::RequestIdReused);
    assert_error(
        client.reserve(build_reservation(build_sale("hat", 2, "a"), None)).await,
        Reason::RequestIdReused,
    );
    assert_eq!(client.get_levels("hat").await, (7, 0));
}

#[tokio::test]
async fn rejected_sale_leaves_request_id_unused_and_restock_replays() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 1)]).await;
    assert_error(client.sell("hat", 2, "a").await, Reason::InsufficientStock);
    assert_eq!(client.incr(build_restock("hat", 4, "b")).await.unwrap().remaining(), 5);
    assert_eq!(client.sell("hat", 2, "a").await.unwrap().remaining(), 3);
    let replay = client.incr(build_restock("hat", 4, "b")).await.unwrap();
    assert_eq!((replay.remaining(), replay.replayed, client.get_levels("hat").await.0), (5, true, 3));
}

#[tokio::test]
async fn set_only_creates_without_expected_or_overwrite() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 5)]).await;
    let build_conditional_set =
        |item, expected| SetStockRequest { expected: Some(expected), ..build_set(item, 0) };
    assert_eq!(
        assert_error(client.set(build_set("hat", 9)).await, Reason::StockExists).details["remaining"],
        "5"
    );
    assert_error(client.set(build_conditional_set("hat", 0)).await, Reason::StockChanged);
    assert_error(client.set(build_conditional_set("cap", 0)).await, Reason::UnknownStock);
    assert_eq!(client.set(build_conditional_set("hat", 5)).await.unwrap().remaining, Some(0));

    let recount = SetStockRequest { overwrite: true, request_id: "count".into(), ..build_set("hat", 8) };
    client.set(recount.clone()).await.unwrap();
    client.sell("hat", 1, "").await.unwrap();
    assert!(client.set(recount).await.unwrap().replayed);
    assert_eq!(client.get_levels("hat").await.0, 7);
}

#[tokio::test]
async fn counter_is_plain_integer_that_other_programs_may_change() {
    let (environment, _sidecar, client) = start_with_flags(&["--stock-key-prefix", "product_"], &[]).await;
    environment.redis().query::<()>(&["SET", "product_7", "5", "EX", "9999"]).await.unwrap();
    assert_eq!(client.sell("7", 2, "").await.unwrap().remaining(), 3);
    assert!(environment.redis().query::<i64>(&["TTL", "product_7"]).await.unwrap() > 0);
    assert_eq!(environment.redis().query::<i64>(&["DECRBY", "product_7", "4"]).await.unwrap(), -1);
    assert_eq!(
        assert_error(client.sell("7", 1, "").await, Reason::InsufficientStock).details["remaining"],
        "-1"
    );
}

#[tokio::test]
async fn records_are_retained_for_ttl_then_swept_by_any_sidecar() {
    let environment = TestEnvironment::with_redis().await;
    let (seller, sweeper) = (
        environment.sidecar_builder().flag("--request-id-ttl", "2s").start().await,
        environment.start_sidecar().await,
    );
    let client = StockClient::at(&seller);
    client
        .apply_all(
            ["hat", "cap"].map(|item| lockusher::proto::stock_operation::Operation::Set(build_set(item, 9))),
        )
        .await;
    let before = std::time::Instant::now();
    client.decr(build_cart(&[("hat", 1), ("cap", 1)], "a")).await.unwrap();
    drop(seller);

    let client = StockClient::at(&sweeper);
    wait_until("the record to expire", async || {
        client.lookup("hat", "a").await.unwrap().state() == RequestState::NotFound
    })
    .await;
    assert!(before.elapsed().as_secs() >= 2);
    wait_until("the item's keys other than its counter to be deleted", async || {
        let remaining_keys = list_keys(environment.redis(), "lockusher*").await;
        remaining_keys.iter().all(|key| {
            [":batches:", ":chores:", ":dataset:", ":stock-locks:"].iter().any(|kind| key.contains(kind))
        })
    })
    .await;
    assert_eq!(client.get_levels("hat").await.0, 8);
}

#[tokio::test]
async fn record_replays_and_refunds_after_rotation() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    client.sell("hat", 2, "a").await.unwrap();
    environment.redis().query::<()>(&["ZADD", "lockusher.v1:chores:stock:", "0", "item:hat"]).await.unwrap();
    wait_until("the rotation", async || !list_keys(environment.redis(), "*older-requests*").await.is_empty())
        .await;

    assert!(client.sell("hat", 2, "a").await.unwrap().replayed);
    for _ in 0..2 {
        assert_eq!(client.refund("hat", "a").await.unwrap().remaining(), 9);
    }
    assert_error(client.sell("hat", 2, "a").await, Reason::SaleCancelled);
}

#[tokio::test]
async fn format_version_1_data_is_readable() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 3)]).await;
    let mut pipeline = redis::pipe();
    // Metadata: retention 100 ms, no older hash, nothing reserved, no limit. Record: a sale of 2 that left 3.
    pipeline.set("lockusher.v1:item:stock:hat", b"\x64\xc2\x00\x00\x00");
    pipeline.hset(
        "lockusher.v1:requests:stock:hat",
        "a",
        b"\x95\x01\x02\x02\x03\xcf\x00\x00\x7f\x00\x00\x00\x00\x00",
    );
    pipeline.exec_async(&mut environment.redis().connect().await.unwrap()).await.unwrap();
    assert!(client.sell("hat", 2, "a").await.unwrap().replayed);
    assert_eq!(client.refund("hat", "a").await.unwrap().remaining(), 5);
}
