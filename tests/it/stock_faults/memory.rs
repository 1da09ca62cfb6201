//! Redis's `maxmemory` and eviction policies.

use super::{
    background_load::{BackgroundLoad, INITIAL_STOCK},
    fixture::*,
};
use crate::{
    servers::{Fault, Redis, RedisOptions},
    support::{Reason, assert_error, wait_until},
};

const POLICY_SETTING: &str = "maxmemory-policy";
const MAX_MEMORY: &str = "32mb";

fn build_memory_options(policy: &str) -> RedisOptions {
    RedisOptions::default().setting("maxmemory", MAX_MEMORY).setting(POLICY_SETTING, policy)
}

/// Makes Redis evict every key that its policy allows.
async fn evict_all_eligible_keys(redis: &Redis) {
    redis.query::<()>(&["SET", "cached", "page", "EX", "3600"]).await.unwrap();
    set_redis_config(redis, "maxmemory", "1").await;
    wait_until("every key with a TTL to be evicted", async || {
        redis.get_info_field("db0").await.unwrap().contains(",expires=0,")
    })
    .await;
    set_redis_config(redis, "maxmemory", MAX_MEMORY).await;
}

#[tokio::test]
async fn request_records_survive_volatile_eviction() {
    let environment = start_with_stock(INITIAL_STOCK, build_memory_options("volatile-lru")).await;
    let sidecar = environment.start_sidecar().await;
    let mut background_load = BackgroundLoad::start(&[&sidecar]).await;
    let value = "x".repeat(100_000);
    for index in 0..600 {
        environment
            .redis()
            .query::<()>(&["SET", &format!("cache:{index}"), &value, "EX", "3600"])
            .await
            .unwrap();
    }
    assert_ne!(environment.redis().get_info_field("evicted_keys").await.unwrap(), "0");
    background_load.wait_for_progress().await;
    evict_all_eligible_keys(environment.redis()).await;
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(environment.redis()).await;
}

#[tokio::test]
async fn stored_batch_reply_survives_volatile_eviction() {
    let environment = start_with_stock(10, build_memory_options("volatile-ttl")).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let sidecar = builder.start().await;
    let client = UnitBuyer::new(&sidecar);
    client.warm_up(environment.redis()).await;

    let matches = proxy.on_request(ITEM, Fault::DropResponses);
    let sale = client.spawn_sale(NO_ID);
    matches.wait_for_match().await.unwrap();
    wait_for_counter(environment.redis(), 9).await;
    evict_all_eligible_keys(environment.redis()).await;
    proxy.close_connections();
    assert_eq!(sale.await.unwrap().unwrap().remaining(), 9);
    assert_eq!(get_counter(environment.redis()).await, 9);
}

#[tokio::test]
async fn stock_calls_are_rejected_under_allkeys_eviction_policy() {
    let environment = start_with_stock(1_000_000, build_memory_options("allkeys-lru")).await;
    let sidecar = environment.sidecar_builder().spawn().await;
    let client = UnitBuyer::new(&sidecar);
    client.wait_for_error(NO_ID, POLICY_SETTING).await.assert_mentions("allkeys-lru");
    assert_eq!(get_counter(environment.redis()).await, 1_000_000);

    // Without a limit, the policy evicts nothing.
    set_redis_config(environment.redis(), "maxmemory", "0").await;
    client.sell_with_retry("order-1").await;
    set_redis_config(environment.redis(), "maxmemory", MAX_MEMORY).await;
    client.wait_for_error(NO_ID, POLICY_SETTING).await;
}

#[tokio::test]
async fn out_of_memory_returns_redis_unavailable() {
    let environment = start_with_stock(10, build_memory_options("noeviction")).await;
    let sidecar = environment.start_sidecar().await;
    let client = UnitBuyer::new(&sidecar);
    client.sell_with_retry("before").await;

    set_redis_config(environment.redis(), "maxmemory", "1").await;
    for request_id in ["order-1", NO_ID] {
        assert_error(client.sell_unit(request_id).await, Reason::RedisUnavailable)
            .assert_mentions("maxmemory");
    }
    assert_eq!(get_counter(environment.redis()).await, 9);

    set_redis_config(environment.redis(), "maxmemory", MAX_MEMORY).await;
    let sale = client.sell_with_retry("order-1").await;
    assert_eq!((sale.remaining(), sale.replayed), (8, false));
}
