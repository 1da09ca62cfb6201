//! Reservations: confirmation, cancellation and expiry.

use futures_util::future::join_all;
use lockusher::proto::{RefundOutcome::*, RequestState, stock_operation::Operation};

use super::client::*;
use crate::support::{Reason, assert_error, get_reason, millis, seconds, wait_until};

#[tokio::test]
async fn confirmed_reservation_becomes_sale() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 10)]).await;
    let order = build_reservation(build_cart(&[("hat", 3), ("cap", 1)], "a"), seconds(5 * 3600));
    let first = client.reserve(order.clone()).await.unwrap();
    let replay = client.reserve(order).await.unwrap();
    assert_eq!((replay.replayed, replay.expire_time), (true, first.expire_time));
    assert_eq!(client.get_levels("hat").await, (7, 3));

    assert!(!client.confirm("cap", "a").await.unwrap().replayed);
    assert!(client.confirm("hat", "a").await.unwrap().replayed);
    assert_error(client.cancel("hat", "a").await, Reason::ReservationConfirmed)
        .assert_mentions("RefundStock");
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((7, 0), (9, 0)));
    assert_eq!(client.refund("hat", "a").await.unwrap().outcome(), Restored);
    assert_eq!(client.get_levels("cap").await, (10, 0));
}

#[tokio::test]
async fn cancelled_reservation_is_restored_once() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10)]).await;
    let id = client.reserve(build_reservation(build_sale("hat", 3, ""), None)).await.unwrap().request_id;
    assert_eq!(client.cancel("hat", &id).await.unwrap().outcome(), Restored);
    assert_eq!(client.cancel("hat", &id).await.unwrap().outcome(), AlreadyRefunded);
    assert_eq!(client.refund("hat", &id).await.unwrap().outcome(), AlreadyRefunded);
    assert_error(client.confirm("hat", &id).await, Reason::SaleCancelled).assert_mentions("cancelled");
    assert_eq!(client.get_levels("hat").await, (10, 0));
}

#[tokio::test]
async fn only_reservations_can_be_confirmed_or_cancelled() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 10)]).await;
    client.sell("hat", 1, "sale").await.unwrap();
    assert_error(client.confirm("hat", "sale").await, Reason::RequestIdReused)
        .assert_mentions("not a reservation");
    assert_error(client.cancel("hat", "sale").await, Reason::RequestIdReused);
    assert_error(client.confirm("hat", "none").await, Reason::UnknownReservation);
    assert_eq!(client.cancel("hat", "late").await.unwrap().outcome(), NoSuchSale);
    assert_error(
        client.reserve(build_reservation(build_sale("hat", 1, "late"), None)).await,
        Reason::SaleCancelled,
    );
    assert_eq!(client.get_levels("hat").await, (9, 0));
}

#[tokio::test]
async fn expired_cart_is_restored_by_another_sidecar() {
    let (environment, sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 10)]).await;
    let other = environment.start_sidecar().await;
    let order = build_reservation(build_cart(&[("hat", 3), ("cap", 1)], "a"), seconds(1));
    client.reserve(order.clone()).await.unwrap();
    drop(sidecar);
    wait_for_counter(environment.redis(), "hat", 10).await;
    wait_for_counter(environment.redis(), "cap", 10).await;

    let client = StockClient::at(&other);
    assert_error(client.confirm("hat", "a").await, Reason::SaleCancelled).assert_mentions("expired");
    assert_error(client.reserve(order).await, Reason::SaleCancelled);
    assert_eq!(client.refund("cap", "a").await.unwrap().outcome(), AlreadyRefunded);
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((10, 0), (10, 0)));
}

#[tokio::test]
async fn expiry_waits_for_item_lock_without_blocking_other_items() {
    let (environment, sidecar, client) = start_with_stock(&[("hat", 10), ("cap", 10)]).await;
    let lease = sidecar.acquire("stock:hat").await;
    let mut order = build_reservation(build_sale("hat", 3, "a"), millis(1));
    order.lease_id = lease.lease_id.clone();
    client.reserve(order).await.unwrap();
    environment.wait_for_queue_length("stock:hat", 2).await;
    client.reserve(build_reservation(build_sale("cap", 3, "a"), millis(1))).await.unwrap();
    wait_for_counter(environment.redis(), "cap", 10).await;

    assert_eq!(client.get_levels("hat").await, (7, 3));
    assert_eq!(client.lookup("hat", "a").await.unwrap().state(), RequestState::Lapsed);
    assert!(sidecar.release(&lease).await);
    wait_for_counter(environment.redis(), "hat", 10).await;
}

#[tokio::test]
async fn confirm_and_expiry_are_mutually_exclusive() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 1000), ("cap", 1000)]).await;
    // The TTLs range from shorter than a round trip to longer than the test.
    let ttls = (0..200).map(|n| 1 + n * n * n / 100);
    let races = ttls.enumerate().map(async |(n, ttl)| {
        let id = n.to_string();
        client
            .reserve(build_reservation(build_cart(&[("hat", 1), ("cap", 1)], &id), millis(ttl)))
            .await
            .unwrap();
        let confirmed = client.confirm("hat", &id).await;
        confirmed.inspect_err(|status| assert_eq!(get_reason(status), Some(Reason::SaleCancelled))).is_ok()
    });
    let remaining =
        1000 - join_all(races).await.into_iter().filter(|&is_confirmed| is_confirmed).count() as i64;
    for item in ["hat", "cap"] {
        wait_until("every reservation to be closed", async || client.get_levels(item).await.1 == 0).await;
        assert_eq!(client.get_levels(item).await.0, remaining);
    }
}

#[tokio::test]
async fn reservation_outlives_request_id_ttl() {
    let (environment, _sidecar, client) =
        start_with_flags(&["--request-id-ttl", "1s"], &[("hat", 10), ("cap", 10)]).await;
    client.reserve(build_reservation(build_cart(&[("hat", 3), ("cap", 1)], "a"), None)).await.unwrap();
    client.sell("hat", 1, "b").await.unwrap();
    wait_until("the sale's record to expire", async || {
        list_keys(environment.redis(), "*requests:stock:hat").await.is_empty()
    })
    .await;
    client.confirm("hat", "a").await.unwrap();
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((6, 0), (9, 0)));
}

#[tokio::test]
async fn sales_interleave_with_mass_expiry() {
    const RESERVATION_COUNT: i64 = 20_000;
    let (environment, sidecar, client) =
        start_with_stock(&[("hat", RESERVATION_COUNT), ("cap", 1_000_000)]).await;
    let order =
        |n: i64| Operation::Reserve(build_reservation(build_sale("hat", 1, &n.to_string()), seconds(3600)));
    for first in (0..RESERVATION_COUNT).step_by(5_000) {
        client.apply_all((first..first + 5_000).map(order)).await;
    }
    // Moves every expiry time to the past, while the item's lock blocks the expiry.
    let lease = sidecar.acquire("stock:hat").await;
    let expiry_key = "lockusher.v1:ends:stock:hat";
    environment
        .redis()
        .query::<()>(&["ZUNIONSTORE", expiry_key, "1", expiry_key, "WEIGHTS", "0"])
        .await
        .unwrap();
    environment.redis().query::<()>(&["ZADD", "lockusher.v1:lapses:stock:", "0", "hat"]).await.unwrap();
    environment.wait_for_queue_length("stock:hat", 2).await;
    sidecar.release(&lease).await;

    let mut interleaved_sale_count = 0;
    crate::support::with_timeout("all reservations to expire", async {
        while let (restored, 1..) = client.get_levels("hat").await {
            client.sell("cap", 1, "").await.unwrap();
            interleaved_sale_count += i32::from(restored > 0);
        }
    })
    .await;
    assert!(interleaved_sale_count > 0);
    assert_eq!(client.get_levels("hat").await, (RESERVATION_COUNT, 0));
}

#[tokio::test]
async fn cart_with_deleted_item_cannot_be_confirmed() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    client.reserve(build_reservation(build_cart(&[("hat", 1), ("cap", 2)], "a"), None)).await.unwrap();
    client.delete("hat").await.unwrap();
    client.set(build_set("hat", 9)).await.unwrap();
    assert_error(client.confirm("cap", "a").await, Reason::UnknownStock)
        .assert_mentions(r#""hat" was deleted"#);
    client.cancel("cap", "a").await.unwrap();
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((9, 0), (9, 0)));
}
