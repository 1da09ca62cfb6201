//! A write succeeds only after enough replicas acknowledge it.

use futures_util::future::join_all;
use lockusher::{
    model::limits::MAX_PIPELINE_LINES,
    proto::{BatchStockRequest, StockOperation, stock_operation::Operation},
};

use super::fixture::*;
use crate::{
    servers::{Fault, Proxy, Redis, RedisOptions},
    support::{Reason, assert_error, wait_until},
};

const REPLICAS_FLAG: &str = "--redis-replicas";

/// Returns a replica, and the proxy for its replication connection to `primary`.
async fn start_proxied_replica(primary: &Redis) -> (Redis, Proxy) {
    let replication_proxy = Proxy::start(primary.address()).await.unwrap();
    (
        Redis::start_replica(replication_proxy.address(), RedisOptions::default()).await.unwrap(),
        replication_proxy,
    )
}

#[tokio::test]
async fn no_acknowledged_sale_is_lost_when_a_partitioned_replica_is_promoted() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (replica, replication_proxy) = start_proxied_replica(environment.redis()).await;
    let (builder, endpoint) = start_redis_proxy(&environment).await;
    let sidecar = builder.start().await;
    let client = UnitBuyer::new(&sidecar);
    assert_eq!(client.sell_with_retry("before").await.remaining(), 9);

    replication_proxy.inject(Fault::Blackhole);
    let orders = ["order-1", "order-2", "order-3", "order-4", "order-5"];
    let outcomes = join_all(orders.map(|order| client.sell_unit(order))).await;
    assert!(get_counter(environment.redis()).await < 9, "the primary alone has some of them");
    environment.redis().kill();
    replica.query::<()>(&["REPLICAOF", "NO", "ONE"]).await.unwrap();
    assert_eq!(get_counter(&replica).await, 9);
    for outcome in outcomes {
        assert_error(outcome, Reason::RedisUnavailable);
    }

    let _successor = start_proxied_replica(&replica).await;
    endpoint.retarget(replica.address());
    assert!(client.sell_with_retry("before").await.replayed);
    join_all(orders.map(|order| client.sell_with_retry(order))).await;
    assert_eq!(get_counter(&replica).await, 4);
}

#[tokio::test]
async fn unreplicated_sale_is_not_replayed_until_a_replica_acknowledges() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (replica, replication_proxy) = start_proxied_replica(environment.redis()).await;
    let (first, second) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    let other = UnitBuyer::new(&second);
    other.warm_up(environment.redis()).await;

    replication_proxy.inject(Fault::Blackhole);
    let sale = UnitBuyer::new(&first).spawn_sale("order-1");
    wait_for_counter(environment.redis(), 9).await;
    assert_error(other.sell_unit("order-1").await, Reason::RedisUnavailable);
    assert_error(sale.await.unwrap(), Reason::RedisUnavailable);

    replication_proxy.heal();
    assert!(other.sell_with_retry("order-1").await.replayed);
    assert_eq!(get_counter(&replica).await, 9);
}

#[tokio::test]
async fn a_wait_that_times_out_is_an_unknown_outcome_for_a_sale_without_an_id() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (_replica, replication_proxy) = start_proxied_replica(environment.redis()).await;
    let sidecar = environment.start_sidecar().await;
    replication_proxy.inject(Fault::Blackhole);
    assert_error(UnitBuyer::new(&sidecar).sell_unit(NO_ID).await, Reason::OutcomeUnknown);
    assert_eq!(get_counter(environment.redis()).await, 9);
}

#[tokio::test]
async fn too_few_replicas_reject_a_sale_before_it_is_written() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let _first = start_proxied_replica(environment.redis()).await;
    let sidecar = environment.sidecar_builder().flag(REPLICAS_FLAG, 2).spawn().await;
    let client = UnitBuyer::new(&sidecar);
    client.wait_for_error(NO_ID, REPLICAS_FLAG).await;
    assert_eq!(get_counter(environment.redis()).await, 10);

    let (second, _replication_proxy) = start_proxied_replica(environment.redis()).await;
    assert_eq!(client.sell_with_retry("order-1").await.remaining(), 9);
    assert_eq!(get_counter(&second).await, 9);
}

#[tokio::test]
async fn replica_added_later_is_required_unless_redis_replicas_is_zero() {
    let environment = start_with_stock(1_000_000, RedisOptions::default()).await;
    let (sidecar, no_wait_sidecar) = (
        environment.start_sidecar().await,
        environment.sidecar_builder().flag(REPLICAS_FLAG, 0).start().await,
    );
    let client = UnitBuyer::new(&sidecar);
    client.sell_with_retry("alone").await;

    let (replica, _replication_proxy) = start_proxied_replica(environment.redis()).await;
    wait_until("the sidecar to wait for the replica", async || {
        client.sell_unit(NO_ID).await.is_ok()
            && environment.redis().get_info_field("cmdstat_wait").await.is_some()
    })
    .await;
    replica.kill();
    client.wait_for_error("order-1", REPLICAS_FLAG).await;

    // A new connection to a primary without replicas must not lower the count either.
    environment.redis().query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]).await.unwrap();
    let stock = get_counter(environment.redis()).await;
    client.wait_for_error("order-2", REPLICAS_FLAG).await;
    assert_eq!(get_counter(environment.redis()).await, stock);
    assert_eq!(UnitBuyer::new(&no_wait_sidecar).sell_with_retry("order-3").await.remaining(), stock - 1);
}

#[tokio::test]
async fn sales_queued_behind_unreplicated_batch_are_rejected_unsent() {
    let environment = start_with_stock(10_000, RedisOptions::default()).await;
    let (_replica, replication_proxy) = start_proxied_replica(environment.redis()).await;
    let sidecar = environment.start_sidecar().await;
    UnitBuyer::new(&sidecar).warm_up(environment.redis()).await;

    replication_proxy.inject(Fault::Blackhole);
    let sale = StockOperation { operation: Some(Operation::Decr(build_sale(NO_ID))) };
    sidecar.stock().batch_stock(BatchStockRequest { operations: vec![sale; 5_000] }).await.unwrap();
    assert!(get_counter(environment.redis()).await >= 10_000 - MAX_PIPELINE_LINES as i64);
}
