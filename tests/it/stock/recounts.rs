//! `SetStock` never creates units: its basis, shortfalls, and items that are created again.

use lockusher::proto::{stock_operation::Operation, *};

use super::client::*;
use crate::support::{Reason, assert_error, millis, wait_until};

fn build_recount(quantity: i64, basis: StockBasis) -> SetStockRequest {
    SetStockRequest { overwrite: true, basis: basis.into(), ..build_set("hat", quantity) }
}

/// Returns `remaining`, `reserved` and `shortfall`.
async fn get_quantities(client: &StockClient) -> (i64, i64, i64) {
    let item = client.get("hat").await.unwrap();
    (item.remaining(), item.reserved(), item.shortfall)
}

#[tokio::test]
async fn overwrite_with_open_reservations_requires_basis() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 5)]).await;
    client.reserve(build_reservation(build_sale("hat", 2, "a"), None)).await.unwrap();
    let error =
        assert_error(client.set(build_recount(9, StockBasis::Unspecified)).await, Reason::OpenReservations);
    assert_eq!(error.details["reserved"], "2");
    assert_eq!(client.set(build_recount(9, StockBasis::Available)).await.unwrap().remaining(), 9);
    assert_eq!(client.set(build_recount(9, StockBasis::OnHand)).await.unwrap().remaining(), 7);
    let invalid = SetStockRequest { basis: 3, ..build_set("hat", 1) };
    assert_error(client.set(invalid).await, Reason::InvalidArgument).assert_mentions("basis");
    let create = SetStockRequest { overwrite: false, ..build_recount(1, StockBasis::OnHand) };
    assert_error(client.set(create).await, Reason::StockExists);
}

#[tokio::test]
async fn expired_reservation_reduces_shortfall_instead_of_restoring_units() {
    let (environment, _sidecar, client) = start_with_flags(&["--stock-log"], &[("hat", 5)]).await;
    let reserve = Operation::Reserve(build_reservation(build_sale("hat", 5, "a"), millis(1)));
    client.apply_all([reserve, Operation::Set(build_recount(0, StockBasis::OnHand))]).await;
    wait_until("the expiry", async || get_quantities(&client).await == (0, 0, 0)).await;
    let entries = read_log(environment.redis(), LOG).await;
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| &entry["change"])), ["5", "-5", "0", "0"]);
}

#[tokio::test]
async fn shortfall_blocks_confirm_until_units_are_added() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    client.reserve(build_reservation(build_sale("hat", 3, "a"), None)).await.unwrap();
    client.reserve(build_reservation(build_cart(&[("cap", 1), ("hat", 4)], "b"), None)).await.unwrap();
    client.reserve(build_reservation(build_sale("hat", 2, "c"), None)).await.unwrap();
    let recount = SetStockRequest { request_id: "count".into(), ..build_recount(3, StockBasis::OnHand) };
    for replayed in [false, true] {
        let response = client.set(recount.clone()).await.unwrap();
        assert_eq!(response, SetStockResponse { remaining: Some(0), replayed, shortfall: 6 });
    }
    let other_basis = SetStockRequest { basis: StockBasis::Available.into(), ..recount };
    assert_error(client.set(other_basis).await, Reason::RequestIdReused);
    assert_eq!(get_counter(environment.redis(), "hat").await.unwrap(), "0");
    assert_eq!(client.list_all("hat", 0).await[0].shortfall, 6);

    client.confirm("hat", "a").await.unwrap();
    assert_error(client.confirm("cap", "b").await, Reason::InsufficientStock).assert_mentions("\"hat\"");
    assert_eq!(client.get_levels("cap").await, (8, 1));
    client.cancel("hat", "c").await.unwrap();
    assert_eq!(get_quantities(&client).await, (0, 4, 4));
    client.incr(build_restock("hat", 5, "")).await.unwrap();
    assert_eq!(get_quantities(&client).await, (1, 4, 0));
    client.confirm("cap", "b").await.unwrap();
}

#[tokio::test]
async fn counter_changed_by_another_program_is_distinct_from_shortfall() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 4)]).await;
    for request_id in ["a", "b"] {
        client.reserve(build_reservation(build_sale("hat", 2, request_id), None)).await.unwrap();
    }
    set_counter(environment.redis(), "hat", "-3").await;
    assert_eq!(get_quantities(&client).await, (-3, 4, 0));
    assert_eq!(client.confirm("hat", "a").await.unwrap().remaining(), -3);

    client.set(build_recount(0, StockBasis::OnHand)).await.unwrap();
    set_counter(environment.redis(), "hat", "3").await;
    client.confirm("hat", "b").await.unwrap();
    assert_eq!(get_quantities(&client).await, (1, 0, 0));
}

#[tokio::test]
async fn item_created_after_its_counter_expired_has_no_old_state() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    let order = |request_id| DecrStockRequest { buyer: "ann".into(), ..build_sale("hat", 4, request_id) };
    client.reserve(build_reservation(build_cart(&[("cap", 1), ("hat", 1)], "cart"), None)).await.unwrap();
    client.limit("hat", 8).await.unwrap();
    client.decr(order("sold")).await.unwrap();
    client.reserve(build_reservation(order("reserved"), None)).await.unwrap();
    environment.redis().query::<()>(&["EXPIRE", "stock:hat", "0"]).await.unwrap();
    assert_error(client.confirm("cap", "cart").await, Reason::UnknownStock);

    client.set(build_set("hat", 10)).await.unwrap();
    assert_eq!(client.get("hat").await.unwrap().buyer_limit, 0);
    assert_eq!(client.cancel("hat", "reserved").await.unwrap().outcome(), RefundOutcome::NoSuchSale);
    assert_eq!(client.cancel("hat", "cart").await.unwrap().outcome(), RefundOutcome::Restored);
    assert_eq!((get_quantities(&client).await, client.get_levels("cap").await), ((10, 0, 0), (9, 0)));
    client.limit("hat", 4).await.unwrap();
    assert!(!client.decr(order("sold")).await.unwrap().replayed);
}
