//! `LookupRequest`, `ListStock` and `DeleteStock`.

use lockusher::proto::{stock_operation::Operation, *};

use super::client::*;
use crate::support::{Reason, assert_error};

#[tokio::test]
async fn lookup_returns_request_state() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9), ("cap", 9)]).await;
    let order = DecrStockRequest { buyer: "ann".into(), ..build_cart(&[("hat", 1), ("cap", 2)], "a") };
    assert_eq!(client.lookup("hat", "a").await.unwrap().state(), RequestState::NotFound);
    let reservation = client.reserve(build_reservation(order, None)).await.unwrap();
    let record = client.lookup("hat", "a").await.unwrap();
    assert_eq!(
        (record.kind(), record.state(), &*record.buyer),
        (RequestKind::Reservation, RequestState::Reserved, "ann")
    );
    assert_eq!(
        (record.items, record.expire_time),
        (build_lines(&[("cap", 2), ("hat", 1)]), reservation.expire_time)
    );
    assert_eq!(record.expire_time.unwrap().seconds - record.update_time.unwrap().seconds, 15 * 60);

    client.confirm("hat", "a").await.unwrap();
    assert_eq!(client.lookup("cap", "a").await.unwrap().state(), RequestState::Applied);
    client.refund("hat", "a").await.unwrap();
    assert_eq!(client.lookup("cap", "a").await.unwrap().state(), RequestState::Refunded);
}

#[tokio::test]
async fn list_paginates_and_matches_prefix_literally() {
    let (environment, _sidecar, client) = start_with_stock(&[("[a]*", 1), ("a", 2)]).await;
    client.apply_all((0..250).map(|n| Operation::Set(build_set(&format!("hat-{n:03}"), n)))).await;
    set_counter(environment.redis(), "junk", "five").await;
    assert!(client.list_all("hat-", 20).await.iter().map(StockSummary::remaining).eq(0..250));
    assert_eq!(Vec::from_iter(client.list_all("[a]", 0).await.iter().map(|item| &item.stock_id)), ["[a]*"]);
    assert!(client.list_all("junk", 0).await[0].corrupt);

    let page = client.list(ListStockRequest { page_size: 20, ..Default::default() }).await.unwrap();
    assert!(page.items.len() < 100 && !page.next_page_token.is_empty());
    for (page_size, token) in [(-1, ""), (1001, ""), (0, "nonsense")] {
        let request = ListStockRequest { page_size, page_token: token.into(), ..Default::default() };
        assert_error(client.list(request).await, Reason::InvalidArgument).assert_mentions("page_");
    }
}

#[tokio::test]
async fn delete_removes_records_reservations_and_buyer_counts() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    let order = |request_id| DecrStockRequest { buyer: "ann".into(), ..build_sale("hat", 1, request_id) };
    client.limit("hat", 2).await.unwrap();
    client.decr(order("a")).await.unwrap();
    client.reserve(build_reservation(order("b"), None)).await.unwrap();
    assert!(client.delete("hat").await.unwrap().deleted());
    assert!(!client.delete("hat").await.unwrap().deleted());
    assert_eq!(
        [list_keys(environment.redis(), "*hat*").await, list_keys(environment.redis(), "*lapses*").await]
            .concat(),
        [""; 0]
    );

    client.set(build_set("hat", 5)).await.unwrap();
    assert!(!client.decr(order("a")).await.unwrap().replayed);
    assert_error(client.confirm("hat", "b").await, Reason::UnknownReservation);
    assert_eq!(client.get_levels("hat").await, (4, 0));
}
