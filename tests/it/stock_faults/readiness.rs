//! `/readyz`, the log and a sale's error name the cause when Redis accepts no writes.

use super::fixture::*;
use crate::{
    servers::{Redis, RedisOptions},
    support::{Reason, Sidecar, assert_error, wait_for_value, wait_until},
};

async fn assert_unready(sidecar: &Sidecar, causes: &[&str]) {
    let page = wait_for_value("/readyz to name the cause", async || {
        Some(sidecar.get_admin_page("/readyz").await).filter(|(_, page)| page.contains(causes[0]))
    });
    let (status, page) = page.await;
    assert_eq!((status, sidecar.get_metric("lockusher_redis_ready").await), (503, 0.0));
    let error = assert_error(UnitBuyer::new(sidecar).sell_unit(NO_ID).await, Reason::RedisUnavailable);
    for cause in causes {
        assert!(page.contains(cause) && error.message.contains(cause), "{cause}: {page} {error:?}");
        sidecar.wait_for_log(cause).await;
    }
}

#[tokio::test]
async fn redis_over_maxmemory_is_not_ready_before_any_sale() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let sidecar = environment.start_sidecar().await;
    set_redis_config(environment.redis(), "maxmemory", "1").await;
    assert_unready(&sidecar, &["maxmemory"]).await;
    set_redis_config(environment.redis(), "maxmemory", "0").await;
    sidecar.wait_until_ready().await;
    assert_eq!(UnitBuyer::new(&sidecar).sell_unit(NO_ID).await.unwrap().remaining(), 9);
}

#[tokio::test]
async fn disabled_wait_command_is_named_with_its_remedy() {
    let environment =
        start_with_stock(10, RedisOptions::default().setting("rename-command", r#"WAIT """#)).await;
    let _replica =
        Redis::start_replica(environment.redis().address(), RedisOptions::default()).await.unwrap();
    assert_unready(&environment.sidecar_builder().spawn().await, &["WAIT", "--redis-replicas 0"]).await;
    let sidecar = environment.sidecar_builder().flag("--redis-replicas", 0).start().await;
    assert_eq!(UnitBuyer::new(&sidecar).sell_unit(NO_ID).await.unwrap().remaining(), 9);
}

#[tokio::test]
async fn acl_that_denies_our_keys_or_the_counters_is_named_with_its_remedy() {
    for allowed_keys in ["~stock:*", "~lockusher.v1:*"] {
        let user = format!("shop on >secret {allowed_keys} +@all");
        let environment = start_with_stock(10, RedisOptions::default().setting("user", user)).await;
        let url = format!("redis://shop:secret@{}", environment.redis().address());
        let sidecar = environment.sidecar_builder().flag("--redis", url).spawn().await;
        assert_unready(&sidecar, &["ACL", "EVALSHA", "lockusher.v1:*"]).await;
        assert_eq!(get_counter(environment.redis()).await, 10);
    }
}

#[tokio::test]
async fn scripts_do_not_call_info() {
    let environment = start_with_stock(1_000, RedisOptions::default()).await;
    let sidecar = environment.start_sidecar().await;
    let sale_count = 500;
    for _ in 0..sale_count {
        UnitBuyer::new(&sidecar).sell_unit(NO_ID).await.unwrap();
    }
    let statistics = environment.redis().get_info_field("cmdstat_info").await.unwrap();
    let info_count: u32 = statistics.trim_start_matches("calls=").split(',').next().unwrap().parse().unwrap();
    assert!(info_count < sale_count, "{statistics}");
}

#[tokio::test]
async fn learned_replica_requirement_ends_after_the_replica_has_gone() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let learning = environment.start_sidecar().await;
    let replica = Redis::start_replica(environment.redis().address(), RedisOptions::default()).await.unwrap();
    let configured = environment.sidecar_builder().flag("--redis-replicas", 1).start().await;
    learning.wait_for_log("writes now wait for one").await;
    replica.kill();
    assert_unready(&learning, &["--redis-replicas"]).await;

    learning.wait_for_log("writes no longer wait").await;
    assert_eq!(UnitBuyer::new(&learning).sell_with_retry("order-1").await.remaining(), 9);
    assert_unready(&configured, &["--redis-replicas"]).await;
}

#[tokio::test]
async fn live_sidecars_with_different_stock_locks_report_the_mismatch() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (first, same) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    let wait_for_gauge = async |sidecar: &Sidecar, expected: f64| {
        let gauge = "lockusher_stock_lock_mismatch";
        wait_until("the mismatch gauge", async || sidecar.get_metric(gauge).await == expected).await;
    };
    assert!(!(first.log() + &same.log()).contains("--stock-lock"));
    let different = environment.sidecar_builder().flag("--stock-lock", "none").start().await;
    for sidecar in [&first, &different] {
        sidecar.wait_for_log("different --stock-lock").await;
        wait_for_gauge(sidecar, 1.0).await;
    }
    drop(different);
    wait_for_gauge(&first, 0.0).await;
}
