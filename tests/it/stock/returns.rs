//! Partial refunds and `AdjustStock`.

use lockusher::proto::{stock_operation::Operation, *};

use super::client::*;
use crate::support::{Reason, assert_error, wait_until};

#[tokio::test]
async fn full_refund_after_partial_refund_restores_only_rest() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 100)]).await;
    let sale = client.sell("hat", 3, "a").await.unwrap();
    for outcome in [RefundOutcome::Restored, RefundOutcome::AlreadyRefunded] {
        let refund = client.refund_items("hat", "a", &[("hat", 1)], "r1").await.unwrap();
        assert_eq!((refund.outcome(), refund.remaining()), (outcome, 98));
    }
    assert_eq!(client.sell("hat", 3, "a").await.unwrap(), DecrStockResponse { replayed: true, ..sale });
    let record = client.lookup("hat", "a").await.unwrap();
    assert_eq!(
        (record.items, record.refunded_items),
        (build_lines(&[("hat", 3)]), build_lines(&[("hat", 1)]))
    );

    assert_error(client.refund_items("hat", "a", &[("hat", 2)], "r1").await, Reason::RequestIdReused);
    assert_error(client.refund_items("hat", "a", &[], "r1").await, Reason::RequestIdReused);
    assert_error(client.refund_items("hat", "a", &[("hat", 3)], "r2").await, Reason::QuantityExceeded);
    assert_error(client.refund_items("hat", "a", &[("hat", 1)], "").await, Reason::InvalidArgument);
    assert_eq!(client.refund("hat", "a").await.unwrap().remaining(), 100);
    assert_eq!(client.lookup("hat", "a").await.unwrap().refunded_items, build_lines(&[("hat", 3)]));
}

#[tokio::test]
async fn partial_refund_of_unknown_sale_does_not_block_it() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    assert_error(client.refund_items("hat", "a", &[("hat", 1)], "r").await, Reason::UnknownSale)
        .assert_mentions("AdjustStock");
    assert_eq!(client.sell("hat", 1, "a").await.unwrap().remaining(), 8);
}

#[tokio::test]
async fn refund_id_is_retained_as_long_as_its_sale() {
    let (_environment, _sidecar, client) =
        start_with_flags(&["--request-id-ttl", "3s"], &[("hat", 2000), ("cap", 9)]).await;
    client.decr(build_cart(&[("hat", 1000), ("cap", 2)], "a")).await.unwrap();
    client.refund_items("hat", "a", &[("cap", 1)], "first").await.unwrap();
    client.sell("cap", 1, "marker").await.unwrap();
    // Refunds of another item keep the sale on record, while a record as old as the first refund expires.
    wait_until("the rotation", async || {
        client.refund_items("hat", "a", &[("hat", 1)], &uuid::Uuid::new_v4().to_string()).await.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        client.lookup("cap", "marker").await.unwrap().state() == RequestState::NotFound
    })
    .await;
    let replay = client.refund_items("cap", "a", &[("cap", 1)], "first").await.unwrap();
    assert_eq!((replay.outcome(), replay.remaining()), (RefundOutcome::AlreadyRefunded, 7));
}

#[tokio::test]
async fn partial_refunds_of_one_sale_are_limited() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 2000)]).await;
    client.sell("hat", 2000, "a").await.unwrap();
    let build_refund = |index: u32| build_partial_refund("hat", "a", &[("hat", 1)], &index.to_string());
    client.apply_all((0..1000).map(build_refund).map(Operation::Refund)).await;
    assert_error(client.refund_items("hat", "a", &[("hat", 1)], "next").await, Reason::LimitReached);
    assert_eq!(client.refund("hat", "a").await.unwrap().remaining(), 2000);
}

#[tokio::test]
async fn adjustment_restores_late_return_and_frees_buyer_limit() {
    let (_environment, _sidecar, client) = start_with_flags(&["--request-id-ttl", "1s"], &[("hat", 9)]).await;
    client.limit("hat", 2).await.unwrap();
    let buy = async |quantity, id| {
        client.decr(DecrStockRequest { buyer: "ann".into(), ..build_sale("hat", quantity, id) }).await
    };
    buy(2, "a").await.unwrap();
    wait_until("the rotation", async || {
        client.lookup("hat", "a").await.unwrap().state() == RequestState::NotFound
    })
    .await;
    assert_error(client.refund_items("hat", "a", &[("hat", 1)], "r").await, Reason::UnknownSale);

    let adjustment = AdjustStockRequest { buyer: "ann".into(), ..build_adjustment("hat", 1, "return") };
    assert_eq!(client.adjust(adjustment).await.unwrap().remaining(), 8);
    assert_error(buy(2, "b").await, Reason::BuyerLimitReached);
    assert_eq!(buy(1, "b").await.unwrap().remaining(), 7);
}

#[tokio::test]
async fn write_off_is_idempotent_ignores_buyer_limit_and_stops_at_zero() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 5)]).await;
    client.limit("hat", 1).await.unwrap();
    for replayed in [false, true] {
        let response = client.adjust(build_adjustment("hat", -3, "a")).await.unwrap();
        assert_eq!((response.remaining(), response.replayed), (2, replayed));
    }
    assert_error(client.adjust(build_adjustment("hat", -3, "b")).await, Reason::InsufficientStock);
    assert_error(client.adjust(build_adjustment("hat", 3, "a")).await, Reason::RequestIdReused);
    assert_error(client.refund("hat", "a").await, Reason::RequestIdReused);
    for delta in [0, i64::MIN, i64::MAX] {
        assert_error(client.adjust(build_adjustment("hat", delta, "b")).await, Reason::InvalidArgument);
    }
}

#[tokio::test]
async fn log_shows_order_changes_and_when_full_still_allows_refunds() {
    let (environment, _sidecar, client) =
        start_with_flags(&["--stock-log", "--stock-log-limit", "4"], &[("hat", 9)]).await;
    client.reserve(build_reservation(build_sale("hat", 2, "a"), None)).await.unwrap();
    client.update_items("hat", "a", &[("hat", 4)], "").await.unwrap();
    client
        .adjust(AdjustStockRequest { reason: "torn".into(), ..build_adjustment("hat", -1, "") })
        .await
        .unwrap();
    assert_error(client.update_items("hat", "a", &[("hat", 5)], "").await, Reason::LimitReached);
    assert_error(client.adjust(build_adjustment("hat", -1, "")).await, Reason::LimitReached);
    client.confirm_items("hat", "a", &[("hat", 3)]).await.unwrap();
    client.refund_items("hat", "a", &[("hat", 1)], "r").await.unwrap();
    client.refund("hat", "a").await.unwrap();

    let fields = ["operation", "quantity", "change", "remaining", "reserved", "reason"];
    let entries = read_log(environment.redis(), LOG).await;
    let summaries = entries.iter().map(|entry| fields.map(|name| &*entry[name]).join(" ").trim().to_owned());
    let expected = [
        "set 9 9 9 0",
        "reserve 2 -2 7 2",
        "update 4 -2 5 4",
        "adjust 1 -1 4 4 torn",
        "confirm 3 1 5 0",
        "refund 1 1 6 0",
        "refund 2 2 8 0",
    ];
    assert_eq!(Vec::from_iter(summaries), expected);
}
