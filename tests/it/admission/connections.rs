//! Connections that exceed the memory budget.

use lockusher::proto::{
    DecrStockRequest, ReleaseRequest, lock_service_client::LockServiceClient,
    stock_service_client::StockServiceClient,
};

use super::CappedSidecar;
use crate::{
    stock::client::*,
    support::{Reason, TestEnvironment, assert_error},
};

#[tokio::test]
async fn holder_connects_while_connections_are_at_memory_limit() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = CappedSidecar::start(&environment, 64).await;
    StockClient::at(&sidecar).set(build_set("hat", 9)).await.unwrap();
    let lease = sidecar.acquire("stock:hat").await;
    let connect_client = async || StockClient(StockServiceClient::new(sidecar.connect().await));
    let (mut clients, idle_kib) = (Vec::new(), sidecar.read_peak_kib());
    let result = loop {
        let client = clients.push_mut(connect_client().await);
        let result = client.get("hat").await;
        if result.is_err() || clients.len() > 1_000 {
            break result;
        }
    };
    println!("{} connections take {} KiB", clients.len(), sidecar.read_peak_kib() - idle_kib);
    assert_error(result, Reason::LimitReached).assert_mentions("limit of connections");

    // More than the overflow capacity. They are closed, though their clients keep them.
    for _ in 0..30 {
        let client = clients.push_mut(connect_client().await);
        assert_error(client.sell("hat", 1, "").await, Reason::LimitReached);
    }
    sidecar.assert_renewal_and_health_check_succeed(&lease).await;
    let lease_write = DecrStockRequest { lease_id: lease.lease_id.clone(), ..build_sale("hat", 1, "") };
    connect_client().await.decr(lease_write).await.unwrap();
    let mut locks = LockServiceClient::new(sidecar.connect().await);
    assert!(
        locks.release(ReleaseRequest { lease_id: lease.lease_id }).await.unwrap().into_inner().released()
    );
    sidecar.assert_peak_within_limit();
}
