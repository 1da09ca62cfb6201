//! `UpdateReservation`, partial confirmations and `ListReservations`.

use std::time::SystemTime;

use lockusher::proto::{stock_operation::Operation, stock_result::Result as OperationResult, *};

use super::client::*;
use crate::support::{Reason, assert_error, millis, seconds, wait_until};

async fn reserve_cart(client: &StockClient, items: &[(&str, i64)], id: &str) -> ReserveStockResponse {
    client.reserve(build_reservation(build_cart(items, id), None)).await.unwrap()
}

#[tokio::test]
async fn update_extends_ttl_and_resent_reservation_does_not() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 5), ("cap", 5)]).await;
    let reserve =
        async |item, ttl| client.reserve(build_reservation(build_sale(item, 2, "a"), ttl)).await.unwrap();
    let first = reserve("hat", seconds(5)).await;
    assert_eq!(reserve("hat", seconds(600)).await.expire_time, first.expire_time);
    let update = UpdateReservationRequest { ttl: seconds(600), ..build_update("hat", "a", &[], "") };
    let extended = client.update(update).await.unwrap();
    assert!(extended.expire_time.unwrap().seconds >= first.expire_time.unwrap().seconds + 595);
    assert_eq!(reserve("hat", seconds(5)).await.expire_time, extended.expire_time);

    // The sweeper restores a reservation that was to expire after the first.
    reserve("cap", seconds(5)).await;
    wait_for_counter(environment.redis(), "cap", 5).await;
    assert_error(client.update_items("cap", "a", &[("cap", 1)], "").await, Reason::SaleCancelled);
    assert_eq!(client.confirm("hat", "a").await.unwrap().remaining(), 3);
    assert_error(client.update_items("hat", "a", &[("hat", 1)], "").await, Reason::ReservationConfirmed);
}

#[tokio::test]
async fn own_units_count_as_available_and_failed_update_changes_nothing() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 6), ("cap", 9)]).await;
    client.limit("cap", 2).await.unwrap();
    let order = DecrStockRequest { buyer: "ann".into(), ..build_sale("hat", 5, "a") };
    client.reserve(build_reservation(order, None)).await.unwrap();
    assert_eq!(client.update_items("hat", "a", &[("hat", 6)], "").await.unwrap().remaining(), 0);
    assert_error(
        client.update_items("hat", "a", &[("hat", 7), ("cap", 1)], "").await,
        Reason::InsufficientStock,
    )
    .assert_mentions("has 6 left, and 7 were requested");
    assert_error(
        client.update_items("hat", "a", &[("hat", 1), ("cap", 3)], "").await,
        Reason::BuyerLimitReached,
    );
    assert_error(client.update_items("hat", "a", &[("hat", 1), ("pen", 1)], "").await, Reason::UnknownStock);
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((0, 6), (9, 0)));
    assert_eq!(client.update_items("hat", "a", &[("hat", 4), ("cap", 2)], "").await.unwrap().remaining(), 2);
}

#[tokio::test]
async fn duplicates_do_not_undo_later_updates_through_any_sidecar() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9), ("pen", 9)]).await;
    let other_sidecar = environment.start_sidecar().await;
    let other = StockClient::at(&other_sidecar);
    let original = reserve_cart(&client, &[("hat", 1), ("cap", 1)], "a").await;
    client.update_items("hat", "a", &[("hat", 3)], "first").await.unwrap();
    client.update_items("hat", "a", &[("pen", 2)], "second").await.unwrap();

    assert!(other.update_items("hat", "a", &[("hat", 3)], "first").await.unwrap().replayed);
    assert_error(other.update_items("hat", "a", &[("hat", 4)], "first").await, Reason::RequestIdReused);
    let replay = reserve_cart(&other, &[("hat", 1), ("cap", 1)], "a").await;
    assert_eq!(replay, ReserveStockResponse { replayed: true, ..original });
    assert_eq!(other.lookup("cap", "a").await.unwrap().items, build_lines(&[("pen", 2)]));

    // A removed item still names the reservation.
    other.confirm("cap", "a").await.unwrap();
    for (item, levels) in [("hat", (9, 0)), ("cap", (9, 0)), ("pen", (7, 0))] {
        assert_eq!(client.get_levels(item).await, levels, "{item}");
    }
}

#[tokio::test]
async fn update_needs_locks_of_added_and_removed_items() {
    let (_environment, sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9), ("pen", 9)]).await;
    reserve_cart(&client, &[("hat", 1), ("cap", 1)], "a").await;
    let update = UpdateReservationRequest {
        wait: millis(0),
        ..build_update("hat", "a", &[("hat", 1), ("pen", 1)], "")
    };
    for name in ["stock:cap", "stock:pen"] {
        let request = AcquireRequest { name: name.into(), wait: get_long_wait(), ..Default::default() };
        let lease = sidecar.acquire_with(request).await.unwrap();
        assert_error(client.update(update.clone()).await, Reason::LockBusy);
        assert!(sidecar.release(&lease).await);
    }
    assert_eq!(client.get_levels("cap").await, (8, 1));
    client.update(UpdateReservationRequest { wait: get_long_wait(), ..update }).await.unwrap();
    assert_eq!((client.get_levels("cap").await, client.get_levels("pen").await), ((9, 0), (8, 1)));
}

#[tokio::test]
async fn added_item_expires_with_its_reservation() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    reserve_cart(&client, &[("hat", 1)], "a").await;
    let update = UpdateReservationRequest {
        ttl: millis(1),
        ..build_update("hat", "a", &[("hat", 2), ("cap", 3)], "")
    };
    assert_eq!(client.update(update).await.unwrap().remaining_by_item["cap"], 6);
    wait_for_counter(environment.redis(), "hat", 9).await;
    wait_for_counter(environment.redis(), "cap", 9).await;
}

#[tokio::test]
async fn partial_confirm_sells_items_and_releases_rest() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    reserve_cart(&client, &[("hat", 3), ("cap", 2)], "a").await;
    assert_error(client.confirm_items("cap", "a", &[("hat", 4)]).await, Reason::QuantityExceeded);
    for replayed in [false, true] {
        assert_eq!(client.confirm_items("cap", "a", &[("hat", 2)]).await.unwrap().replayed, replayed);
    }
    assert_error(client.confirm("hat", "a").await, Reason::ReservationConfirmed);
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((7, 0), (9, 0)));
    assert_eq!(client.lookup("cap", "a").await.unwrap().items, build_lines(&[("hat", 2)]));
    client.refund("cap", "a").await.unwrap();
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((9, 0), (9, 0)));
}

#[tokio::test]
async fn listing_continues_after_reservation_that_was_closed() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 2000)]).await;
    let ids = Vec::from_iter((0..1200).map(|index| format!("order:{index}")));
    let build_order = |id: &String| DecrStockRequest { buyer: "ann".into(), ..build_sale("hat", 1, id) };
    client.apply_all(ids.iter().map(|id| Operation::Reserve(build_reservation(build_order(id), None)))).await;
    let all = client.list_all_reservations("hat", 1000).await;
    assert_eq!((all.len(), &*all[0].buyer, all[0].quantity), (1200, "ann", 1));
    assert!(SystemTime::try_from(all[0].expire_time.unwrap()).unwrap() > SystemTime::now());

    let request = ListReservationsRequest { stock_id: "hat".into(), page_size: 7, page_token: String::new() };
    let page_token = client.list_reservations(request.clone()).await.unwrap().next_page_token;
    client.cancel("hat", &all[6].request_id).await.unwrap();
    let next_page = client.list_reservations(ListReservationsRequest { page_token, ..request.clone() }).await;
    assert_eq!(next_page.unwrap().reservations, all[7..14]);

    let listing = Operation::ListReservations(ListReservationsRequest { page_size: 1000, ..request.clone() });
    for result in client.batch(vec![listing.clone(); 3]).await.unwrap() {
        assert!(matches!(result, OperationResult::ListReservations(page) if page.reservations.len() == 1000));
    }
    assert_error(client.batch(vec![listing; 11]).await, Reason::InvalidArgument);
    let request = ListReservationsRequest { page_token: "x".into(), ..request };
    assert_error(client.list_reservations(request).await, Reason::InvalidArgument);
}

#[tokio::test]
async fn update_id_outlives_record_rotation() {
    let (_environment, _sidecar, client) = start_with_flags(&["--request-id-ttl", "1s"], &[("hat", 9)]).await;
    reserve_cart(&client, &[("hat", 1)], "a").await;
    client.update_items("hat", "a", &[("hat", 2)], "first").await.unwrap();
    client.update_items("hat", "a", &[("hat", 3)], "second").await.unwrap();
    client.sell("hat", 1, "marker").await.unwrap();
    wait_until("the rotation", async || {
        client.lookup("hat", "marker").await.unwrap().state() == RequestState::NotFound
    })
    .await;
    assert!(client.update_items("hat", "a", &[("hat", 2)], "first").await.unwrap().replayed);
    assert_eq!(client.get_levels("hat").await, (5, 3));
}

#[tokio::test]
async fn item_that_is_deleted_and_then_removed_names_its_reservation() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    reserve_cart(&client, &[("hat", 1), ("cap", 2)], "a").await;
    client.delete("hat").await.unwrap();
    for replayed in [false, true] {
        assert_eq!(client.update_items("hat", "a", &[("cap", 2)], "1").await.unwrap().replayed, replayed);
    }
    assert_eq!(client.lookup("hat", "a").await.unwrap().items, build_lines(&[("cap", 2)]));
    assert_eq!(client.confirm("cap", "a").await.unwrap().remaining(), 7);
    client.set(build_set("hat", 4)).await.unwrap();
    assert_eq!(client.refund("hat", "a").await.unwrap().outcome(), RefundOutcome::Restored);
    assert_eq!((client.get_levels("hat").await, client.get_levels("cap").await), ((4, 0), (9, 0)));
}

#[tokio::test]
async fn item_that_is_removed_and_then_deleted_names_its_reservation() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    reserve_cart(&client, &[("hat", 1), ("cap", 2)], "a").await;
    client.update_items("hat", "a", &[("cap", 2)], "1").await.unwrap();
    client.delete("hat").await.unwrap();
    assert_error(client.cancel("hat", "b").await, Reason::UnknownStock);
    client.cancel("hat", "a").await.unwrap();
    assert_eq!(client.get_levels("cap").await, (9, 0));
}
