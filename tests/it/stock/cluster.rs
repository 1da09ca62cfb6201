//! Behavior specific to Redis Cluster.

use lockusher::proto::stock_operation::Operation;

use super::client::*;
use crate::{
    servers::{RedisCluster, RedisOptions},
    support::{Reason, TestEnvironment, assert_error, seconds, wait_until},
};

#[tokio::test]
async fn carts_logs_lists_and_expiry_work_across_slots() {
    let (environment, cluster) =
        (TestEnvironment::new().await, RedisCluster::start(0, RedisOptions::default()).await.unwrap());
    let serve = environment.sidecar_builder().flag("--redis", cluster.url()).args([
        "--redis-replicas",
        "0",
        "--stock-log",
    ]);
    let sidecar = serve.start().await;
    let client = StockClient::at(&sidecar);
    let mut ids = Vec::from_iter((0..60).map(|n| n.to_string()));
    ids.extend(["{shop}hat", "{shop}cap", "a}b", "{}", "{"].map(String::from));
    client.apply_all(ids.iter().map(|id| Operation::Set(build_set(id, 9)))).await;

    assert_error(client.decr(build_cart(&[("1", 1), ("2", 1)], "a")).await, Reason::InvalidArgument)
        .assert_mentions("hash tag");
    client.decr(build_cart(&[("{shop}hat", 1), ("{shop}cap", 2)], "a")).await.unwrap();
    client.refund("{shop}hat", "a").await.unwrap();
    let owner = &cluster.servers[cluster.wait_for_slot_owner("stock:{shop}cap").await.unwrap()];
    assert_eq!(read_log(owner, &client.get("{shop}cap").await.unwrap().log_key).await.len(), 6);

    client
        .apply_all(
            ids.iter().map(|id| Operation::Reserve(build_reservation(build_sale(id, 4, "b"), seconds(2)))),
        )
        .await;
    drop(sidecar);
    let successor = serve.start().await;
    wait_until("every reservation to be restored", async || {
        let items = StockClient::at(&successor).list_all("", 10).await;
        items.iter().filter(|item| (item.remaining(), item.reserved()) == (9, 0)).count() == ids.len()
    })
    .await;

    let misconfigured = environment.sidecar_builder().flag("--redis", owner.url()).spawn().await;
    misconfigured.wait_for_log("redis+cluster://").await;
}
