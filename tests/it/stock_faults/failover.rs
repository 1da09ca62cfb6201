//! The sidecar follows a failover automatically, and no sale is lost or duplicated.

use super::{
    background_load::{BackgroundLoad, INITIAL_STOCK},
    fixture::*,
};
use crate::{
    servers::{Fault, Redis, RedisCluster, RedisOptions, RedisSentinel},
    support::{Sidecar, TestEnvironment, wait_for_value},
};

async fn start_two_sidecars(url: String) -> (Sidecar, Sidecar) {
    let builder = TestEnvironment::new().await.sidecar_builder().flag("--redis", url);
    tokio::join!(builder.start(), builder.start())
}

#[tokio::test]
async fn sales_follow_sentinel_when_the_primary_is_killed() {
    let group = RedisSentinel::start(2, RedisOptions::default().password("s3cret")).await.unwrap();
    set_counter(&group.servers[0], INITIAL_STOCK).await;
    let (first, second) = start_two_sidecars(group.url()).await;
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;

    group.sentinels[0].kill();
    group.servers[0].kill();
    let promoted = group.wait_for_primary().await.unwrap();
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(&group.servers[promoted]).await;
}

#[tokio::test]
async fn sales_follow_sentinel_from_paused_primary_and_stay_after_it_resumes() {
    let group = RedisSentinel::start(2, RedisOptions::default()).await.unwrap();
    set_counter(&group.servers[0], INITIAL_STOCK).await;
    let (first, second) = start_two_sidecars(group.url()).await;
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;

    group.servers[0].pause();
    background_load.wait_for_progress().await;
    group.servers[0].resume();
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(&group.servers[group.wait_for_primary().await.unwrap()]).await;
}

#[tokio::test]
async fn sales_follow_manual_sentinel_failover() {
    let group = RedisSentinel::start(1, RedisOptions::default()).await.unwrap();
    set_counter(&group.servers[0], INITIAL_STOCK).await;
    let (first, second) = start_two_sidecars(group.url()).await;
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;

    let promoted = group.fail_over().await.unwrap();
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(&group.servers[promoted]).await;
}

#[tokio::test]
async fn sentinel_requires_a_replica_even_if_none_was_ever_seen() {
    let group = RedisSentinel::start(0, RedisOptions::default()).await.unwrap();
    set_counter(&group.servers[0], 10).await;
    let sidecar = TestEnvironment::new().await.sidecar_builder().flag("--redis", group.url()).spawn().await;
    UnitBuyer::new(&sidecar).wait_for_error("order-1", "--redis-replicas").await;
    assert_eq!(get_counter(&group.servers[0]).await, 10);
}

async fn start_cluster_with_stock() -> (RedisCluster, usize) {
    let cluster = RedisCluster::start(1, RedisOptions::default()).await.unwrap();
    let owner = cluster.wait_for_slot_owner(KEY).await.unwrap();
    set_counter(&cluster.servers[owner], INITIAL_STOCK).await;
    (cluster, owner)
}

#[tokio::test]
async fn sales_follow_slot_migration() {
    let (cluster, mut owner) = start_cluster_with_stock().await;
    let (first, second) = start_two_sidecars(cluster.url()).await;
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;
    for _ in 0..3 {
        owner = (owner + 1) % 3;
        cluster.move_slot(KEY, owner).await.unwrap();
        background_load.wait_for_progress().await;
    }
    background_load.stop_and_verify(&cluster.servers[owner]).await;
}

#[tokio::test]
async fn sales_follow_a_cluster_failover() {
    let (cluster, owner) = start_cluster_with_stock().await;
    let (first, second) = start_two_sidecars(cluster.url()).await;
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;

    cluster.servers[owner].kill();
    let promoted = cluster.wait_for_slot_owner(KEY).await.unwrap();
    // It restarts as the new primary's replica, which `WAIT` needs to acknowledge writes.
    cluster.servers[owner].restart().await.unwrap();
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(&cluster.servers[promoted]).await;
}

#[tokio::test]
async fn unresponsive_connection_is_replaced() {
    let environment = start_with_stock(INITIAL_STOCK, RedisOptions::default()).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let sidecar = builder.start().await;
    let mut background_load = BackgroundLoad::start(&[&sidecar]).await;

    proxy.inject_open(Fault::Blackhole);
    background_load.wait_for_progress().await;
    proxy.heal();
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(environment.redis()).await;
}

#[tokio::test]
async fn sales_reconnect_to_the_endpoint_when_the_primary_is_demoted() {
    let environment = start_with_stock(INITIAL_STOCK, RedisOptions::default()).await;
    let replica = Redis::start_replica(environment.redis().address(), RedisOptions::default()).await.unwrap();
    let (builder, endpoint) = start_redis_proxy(&environment).await;
    let sidecar = builder.start().await;
    let mut background_load = BackgroundLoad::start(&[&sidecar]).await;

    wait_for_value("FAILOVER to be accepted", async || {
        environment.redis().query::<()>(&["FAILOVER"]).await.ok()
    })
    .await;
    environment.redis().wait_until_synced().await.unwrap();
    endpoint.retarget(replica.address());
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(&replica).await;
}
