//! The sale log.

use lockusher::proto::stock_operation::Operation::{Decr, Reserve};

use super::client::*;
use crate::support::{Reason, assert_error, millis};

#[tokio::test]
async fn every_change_is_logged_once_even_without_stock_log_flag() {
    let (environment, _sidecar, _) = start_with_flags(&["--stock-log"], &[("hat", 9)]).await;
    let other = environment.start_sidecar().await;
    let client = StockClient::at(&other);
    assert_eq!(client.get("hat").await.unwrap().log_key, LOG);
    for _ in 0..2 {
        client.sell("hat", 2, "a").await.unwrap();
    }
    assert_error(client.sell("hat", 99, "b").await, Reason::InsufficientStock);
    client.refund("hat", "a").await.unwrap();
    client.reserve(build_reservation(build_sale("hat", 4, "c"), millis(1))).await.unwrap();
    wait_for_counter(environment.redis(), "hat", 9).await;
    client.delete("hat").await.unwrap();

    let entries = read_log(environment.redis(), LOG).await;
    let summaries = entries
        .iter()
        .map(|entry| ["operation", "request_id", "change", "remaining"].map(|name| &*entry[name]).join(" "));
    let expected =
        ["set  9 9", "sale a -2 7", "refund a 2 9", "reserve c -4 5", "lapse c 4 9", "delete  -9 0"];
    assert_eq!(Vec::from_iter(summaries), expected);
}

#[tokio::test]
async fn log_is_disabled_by_default() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    assert_eq!(
        (client.get("hat").await.unwrap().log_key, list_keys(environment.redis(), LOG).await.len()),
        (String::new(), 0)
    );
}

#[tokio::test]
async fn full_log_rejects_sales_until_every_group_acknowledges() {
    let (environment, _sidecar, client) =
        start_with_flags(&["--stock-log", "--stock-log-limit", "3"], &[("hat", 9), ("cap", 9)]).await;
    let redis =
        async |words: &str| environment.redis().query::<()>(&Vec::from_iter(words.split(' '))).await.unwrap();
    let is_full = async || {
        assert_error(client.sell("hat", 1, "b").await, Reason::LimitReached)
            .assert_mentions("--stock-log-limit")
    };
    assert_error(client.decr(build_cart(&[("hat", 1), ("cap", 1)], "a")).await, Reason::LimitReached);
    client.sell("hat", 1, "a").await.unwrap();
    is_full().await;
    assert!(client.sell("hat", 1, "a").await.unwrap().replayed);

    redis(&format!("XGROUP CREATE {LOG} orders 0")).await;
    redis(&format!("XGROUP CREATE {LOG} audit 0")).await;
    redis(&format!("XREADGROUP GROUP audit me NOACK STREAMS {LOG} >")).await;
    is_full().await;
    redis(&format!("XREADGROUP GROUP orders me STREAMS {LOG} >")).await;
    is_full().await;
    let pending: (i64, String, String, redis::Value) =
        environment.redis().query(&["XPENDING", LOG, "orders"]).await.unwrap();
    redis(&format!("XACK {LOG} orders {}", pending.1)).await;
    assert_eq!(client.sell("hat", 1, "b").await.unwrap().remaining(), 7);

    let entries = read_log(environment.redis(), LOG).await;
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| &entry["remaining"])), ["9", "8", "7"]);
}

#[tokio::test]
async fn full_log_still_allows_confirm_cancel_refund_and_expiry() {
    let (environment, _sidecar, client) =
        start_with_flags(&["--stock-log", "--stock-log-limit", "4"], &[("hat", 9)]).await;
    let reservations = [("paid", None), ("cancelled", None), ("expired", millis(1))];
    client
        .apply_all(
            reservations
                .map(|(request_id, ttl)| Reserve(build_reservation(build_sale("hat", 1, request_id), ttl))),
        )
        .await;
    assert_error(client.sell("hat", 1, "new").await, Reason::LimitReached);
    client.confirm("hat", "paid").await.unwrap();
    client.cancel("hat", "cancelled").await.unwrap();
    client.refund("hat", "paid").await.unwrap();
    wait_for_counter(environment.redis(), "hat", 9).await;
    assert_eq!(read_log(environment.redis(), LOG).await.len(), 8);
    assert_error(
        client.reserve(build_reservation(build_sale("hat", 1, "new"), None)).await,
        Reason::LimitReached,
    );
}

#[tokio::test]
async fn acknowledged_entries_are_trimmed_before_log_is_full() {
    let (environment, _sidecar, client) = start_with_flags(&["--stock-log"], &[("hat", 9000)]).await;
    let sell = async || client.apply_all((0..1500).map(|_| Decr(build_sale("hat", 1, "")))).await;
    environment.redis().query::<()>(&["XGROUP", "CREATE", LOG, "orders", "0"]).await.unwrap();
    sell().await;
    assert_eq!(read_log(environment.redis(), LOG).await.len(), 1501);
    let read = ["XREADGROUP", "GROUP", "orders", "me", "NOACK", "STREAMS", LOG, ">"];
    environment.redis().query::<()>(&read).await.unwrap();
    sell().await;
    let entries = read_log(environment.redis(), LOG).await;
    assert!(entries.len() < 1700, "{} are left", entries.len());
    assert_eq!(entries[entries.len() - 1500]["remaining"], "7499");
}
