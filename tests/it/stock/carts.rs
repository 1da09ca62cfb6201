//! Carts: atomic sales of several items.

use std::collections::HashMap;

use futures_util::future::join_all;
use lockusher::{
    model::limits::{MAX_CART_LINES, MAX_ID_BYTES},
    proto::stock_operation::Operation,
};

use super::client::*;
use crate::support::{Reason, assert_error};

#[tokio::test]
async fn cart_is_sold_atomically_and_replays_in_any_order() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 5), ("cap", 5), ("bag", 5)]).await;
    let sold = client.decr(build_cart(&[("hat", 1), ("cap", 2)], "a")).await.unwrap();
    assert_eq!(sold.remaining_by_item, HashMap::from([("hat".into(), 4), ("cap".into(), 3)]));
    client.sell("hat", 1, "b").await.unwrap();
    let replay = client.decr(build_cart(&[("cap", 1), ("hat", 1), ("cap", 1)], "a")).await.unwrap();
    assert_eq!((replay.replayed, replay.remaining_by_item), (true, sold.remaining_by_item));

    for other in [&[("hat", 1)][..], &[("hat", 1), ("cap", 1)], &[("hat", 1), ("cap", 2), ("bag", 1)]] {
        assert_error(client.decr(build_cart(other, "a")).await, Reason::RequestIdReused);
    }
    assert_eq!(client.decr(build_cart(&[("bag", 5)], "")).await.unwrap().remaining_by_item["bag"], 0);
}

#[tokio::test]
async fn duplicate_lines_are_summed_before_stock_check() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 3)]).await;
    assert_error(client.decr(build_cart(&[("hat", 2), ("hat", 2)], "a")).await, Reason::InsufficientStock);
    assert_eq!(client.get_levels("hat").await.0, 3);
}

#[tokio::test]
async fn error_names_every_insufficient_item_and_takes_nothing() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 1), ("cap", 5), ("bag", 0)]).await;
    let outcome = client.decr(build_cart(&[("hat", 2), ("cap", 2), ("bag", 2)], "a")).await;
    let details = assert_error(outcome, Reason::InsufficientStock)
        .assert_mentions("\"hat\"")
        .assert_mentions("\"bag\"")
        .details;
    assert_eq!(
        [&details["remaining.hat"], &details["remaining.bag"], &details["short_items"]],
        ["1", "0", "0,2"]
    );
    assert_error(client.decr(build_cart(&[("cap", 1), ("ghost", 1)], "a")).await, Reason::UnknownStock)
        .assert_mentions("ghost");
    assert_eq!(client.get_levels("cap").await.0, 5);
}

#[tokio::test]
async fn max_size_cart_is_sold_rejected_and_refunded() {
    let (_environment, _sidecar, client) = start_with_stock(&[]).await;
    let ids = Vec::from_iter((0..MAX_CART_LINES).map(|number| format!("{number:x>MAX_ID_BYTES$}")));
    client.apply_all(ids.iter().map(|id| Operation::Set(build_set(id, 1)))).await;
    let items = Vec::from_iter(ids.iter().map(|id| (id.as_str(), 1)));
    client.decr(build_cart(&items, "a")).await.unwrap();
    let error = assert_error(client.decr(build_cart(&items, "b")).await, Reason::InsufficientStock);
    assert_eq!(error.details["short_items"].split(',').count(), MAX_CART_LINES);
    client.refund(&ids[7], "a").await.unwrap();
    assert!(client.list_all("", 0).await.iter().all(|item| item.remaining == Some(1)));
}

#[tokio::test]
async fn carts_in_opposite_orders_neither_deadlock_nor_oversell_with_exclusive_holders() {
    let (environment, sidecar, first) = start_with_stock(&[("hat", 150), ("cap", 100)]).await;
    let other = environment.start_sidecar().await;
    let second = StockClient::at(&other);
    let buy = async |client: &StockClient, order: [&str; 2]| {
        let mut sold = 0;
        for _ in 0..20 {
            sold += i64::from(client.decr(build_cart(&order.map(|item| (item, 1)), "")).await.is_ok());
        }
        sold
    };
    let buyers = join_all(
        (0..10).map(|n| if n < 5 { buy(&first, ["hat", "cap"]) } else { buy(&second, ["cap", "hat"]) }),
    );
    let recounts = join_all(["stock:hat", "stock:cap"].map(async |lock| {
        for _ in 0..10 {
            sidecar.release(&sidecar.acquire(lock).await).await;
        }
    }));
    assert_eq!(tokio::join!(buyers, recounts).0.iter().sum::<i64>(), 100);
    assert_eq!((first.get_levels("hat").await.0, first.get_levels("cap").await.0), (50, 0));
}
