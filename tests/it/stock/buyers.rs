//! A limit for each buyer.

use futures_util::future::join_all;
use lockusher::proto::DecrStockRequest;

use super::client::*;
use crate::support::{Reason, assert_error, millis};

fn with_buyer(buyer: &str, order: DecrStockRequest) -> DecrStockRequest {
    DecrStockRequest { buyer: buyer.into(), ..order }
}

#[tokio::test]
async fn buyer_limit_is_enforced_across_sidecars() {
    let (environment, _sidecar, first) = start_with_stock(&[("hat", 50), ("cap", 50)]).await;
    let other = environment.start_sidecar().await;
    let clients = [first, StockClient::at(&other)];
    clients[0].limit("hat", 3).await.unwrap();
    let attempts =
        (0..20).map(|n| clients[n % 2].decr(with_buyer("ann", build_sale("hat", 1, &n.to_string()))));
    assert_eq!(join_all(attempts).await.iter().flatten().count(), 3);

    let client = &clients[1];
    let error = assert_error(
        client.decr(with_buyer("ann", build_cart(&[("cap", 1), ("hat", 1)], "c"))).await,
        Reason::BuyerLimitReached,
    );
    assert_eq!(
        [&error.details["stock_id"], &error.details["limit"], &error.details["bought"]],
        ["hat", "3", "3"]
    );
    assert_error(client.sell("hat", 1, "anonymous").await, Reason::InvalidArgument).assert_mentions("buyer");
    client.decr(with_buyer("bob", build_sale("hat", 3, "b"))).await.unwrap();
    assert_error(client.decr(with_buyer("cy", build_sale("hat", 3, "b"))).await, Reason::RequestIdReused);
    assert_eq!((client.get_levels("hat").await.0, client.get_levels("cap").await.0), (44, 50));
    assert_eq!(client.get("hat").await.unwrap().buyer_limit, 3);
}

#[tokio::test]
async fn refund_or_expiry_decrements_buyer_count() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    client.limit("hat", 2).await.unwrap();
    client.decr(with_buyer("ann", build_sale("hat", 2, "a"))).await.unwrap();
    client.refund("hat", "a").await.unwrap();
    client.reserve(build_reservation(with_buyer("ann", build_sale("hat", 2, "b")), millis(1))).await.unwrap();
    wait_for_counter(environment.redis(), "hat", 9).await;
    client.reserve(build_reservation(with_buyer("ann", build_sale("hat", 2, "c")), None)).await.unwrap();
    assert_error(client.decr(with_buyer("ann", build_sale("hat", 1, "d"))).await, Reason::BuyerLimitReached);
}

#[tokio::test]
async fn refund_of_sale_before_limit_keeps_buyer_count() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 9)]).await;
    for (request_id, limit) in [("uncounted", 0), ("forgotten", 1)] {
        client.limit("hat", limit).await.unwrap();
        client.decr(with_buyer("ann", build_sale("hat", 1, request_id))).await.unwrap();
    }
    client.limit("hat", 0).await.unwrap();
    client.limit("hat", 1).await.unwrap();
    client.decr(with_buyer("ann", build_sale("hat", 1, "counted"))).await.unwrap();
    for request_id in ["uncounted", "forgotten"] {
        client.refund("hat", request_id).await.unwrap();
    }
    assert_error(
        client.decr(with_buyer("ann", build_sale("hat", 1, "more"))).await,
        Reason::BuyerLimitReached,
    );
}
