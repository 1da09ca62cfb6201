//! A sale is restored once.

use lockusher::proto::{RefundOutcome::*, RequestState};

use super::client::*;
use crate::support::{Reason, assert_error, wait_until};

#[tokio::test]
async fn concurrent_refunds_restore_once_and_resent_sale_is_rejected() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 10)]).await;
    let other = environment.start_sidecar().await;
    let second = StockClient::at(&other);
    client.sell("hat", 3, "a").await.unwrap();
    let (one, two) = tokio::join!(client.refund("hat", "a"), second.refund("hat", "a"));
    let mut outcomes = [one, two].map(|refund| refund.unwrap().outcome());
    outcomes.sort();
    assert_eq!(outcomes, [Restored, AlreadyRefunded]);
    assert_error(client.sell("hat", 3, "a").await, Reason::SaleCancelled).assert_mentions("refunded");
    assert_eq!(client.get_levels("hat").await.0, 10);
}

#[tokio::test]
async fn refund_before_sale_adds_nothing_and_blocks_sale() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 10)]).await;
    for _ in 0..2 {
        let refund = client.refund("hat", "a").await.unwrap();
        assert_eq!((refund.outcome(), refund.remaining()), (NoSuchSale, 10));
    }
    assert_error(client.sell("hat", 3, "a").await, Reason::SaleCancelled);
    assert_error(client.decr(build_cart(&[("cap", 1), ("hat", 1)], "a")).await, Reason::SaleCancelled);
    assert_error(
        client.reserve(build_reservation(build_sale("hat", 3, "a"), None)).await,
        Reason::SaleCancelled,
    );
    assert_eq!(client.lookup("hat", "a").await.unwrap().state(), RequestState::Blocked);
    assert_eq!((client.get_levels("hat").await.0, client.get_levels("cap").await.0), (10, 10));
}

#[tokio::test]
async fn refund_through_any_item_restores_whole_cart() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 20)]).await;
    client.decr(build_cart(&[("hat", 1), ("cap", 2)], "a")).await.unwrap();
    let (one, two) = tokio::join!(client.refund("hat", "a"), client.refund("cap", "a"));
    let (one, two) = (one.unwrap(), two.unwrap());
    assert_eq!((one.remaining(), two.remaining()), (10, 20));
    assert_eq!([one, two].iter().filter(|refund| refund.outcome() == Restored).count(), 1);
}

#[tokio::test]
async fn cart_refund_skips_recreated_item() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 10)]).await;
    client.decr(build_cart(&[("hat", 1), ("cap", 2)], "a")).await.unwrap();
    client.delete("cap").await.unwrap();
    client.set(build_set("cap", 3)).await.unwrap();
    assert_eq!(client.refund("hat", "a").await.unwrap().outcome(), Restored);
    assert_eq!((client.get_levels("hat").await.0, client.get_levels("cap").await.0), (10, 3));
}

#[tokio::test]
async fn cart_is_found_and_refunded_through_deleted_item() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 10), ("bag", 10)]).await;
    for (item, request_id) in [("hat", "a"), ("hat", "b"), ("bag", "c")] {
        client.decr(build_cart(&[(item, 1), ("cap", 2)], request_id)).await.unwrap();
    }
    client.delete("hat").await.unwrap();
    environment.redis().query::<()>(&["DEL", "stock:bag"]).await.unwrap();
    for (item, request_id) in [("hat", "a"), ("bag", "c")] {
        let record = client.lookup(item, request_id).await.unwrap();
        assert_eq!(record, client.lookup("cap", request_id).await.unwrap());
        let refund = client.refund(item, request_id).await.unwrap();
        assert_eq!((refund.outcome(), refund.remaining), (Restored, None));
        assert_eq!(client.refund(item, request_id).await.unwrap().outcome(), AlreadyRefunded);
    }
    assert_error(client.refund("hat", "unknown").await, Reason::UnknownStock);

    client.set(build_set("hat", 3)).await.unwrap();
    assert_eq!(client.refund("hat", "b").await.unwrap().outcome(), Restored);
    assert_eq!((client.get_levels("hat").await.0, client.get_levels("cap").await.0), (3, 10));
}

#[tokio::test]
async fn archived_records_of_deleted_item_are_freed() {
    let (environment, _sidecar, client) =
        start_with_flags(&["--request-id-ttl", "1s"], &[("hat", 9), ("cap", 9)]).await;
    client.decr(build_cart(&[("hat", 1), ("cap", 2)], "a")).await.unwrap();
    client.delete("hat").await.unwrap();
    assert!(!list_keys(environment.redis(), "*deleted:*").await.is_empty());
    wait_until("all records to be freed", async || {
        list_keys(environment.redis(), "*requests*").await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn restock_cannot_be_refunded() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10)]).await;
    client.incr(build_restock("hat", 5, "a")).await.unwrap();
    assert_error(client.refund("hat", "a").await, Reason::RequestIdReused)
        .assert_mentions("a restock, not a sale");
    assert_eq!(client.get_levels("hat").await.0, 15);
}

#[tokio::test]
async fn cart_with_one_expired_record_is_not_found_through_any_item() {
    let (environment, seller, client) =
        start_with_flags(&["--request-id-ttl", "1s"], &[("hat", 10), ("cap", 10)]).await;
    let other = environment.start_sidecar().await;
    let long_ttl_client = StockClient::at(&other);
    // Raises the record retention of one item to a day.
    long_ttl_client.sell("hat", 1, "earlier").await.unwrap();
    client.decr(build_cart(&[("hat", 1), ("cap", 2)], "a")).await.unwrap();
    drop(seller);
    wait_until("one item's record to expire", async || {
        list_keys(environment.redis(), "*requests:stock:cap").await.is_empty()
    })
    .await;
    for item in ["hat", "cap"] {
        assert_eq!(long_ttl_client.lookup(item, "a").await.unwrap().state(), RequestState::NotFound);
    }
    assert_eq!(long_ttl_client.refund("hat", "a").await.unwrap().outcome(), NoSuchSale);
    assert_eq!(
        (long_ttl_client.get_levels("hat").await.0, long_ttl_client.get_levels("cap").await.0),
        (8, 8)
    );
}
