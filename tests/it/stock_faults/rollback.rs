//! Redis loses acknowledged writes, or restarts without losing any.

use lockusher::proto::{
    DecrStockRequest, GetStockRequest, ReserveStockRequest, SetStockRequest, StockLine,
    UpdateReservationRequest,
};

use super::fixture::*;
use crate::{
    servers::{Fault, Proxy, Redis, RedisCluster, RedisOptions},
    support::{
        Reason, Sidecar, TestEnvironment, assert_error, build_lockusher_command, run, wait_for_value,
        wait_until,
    },
};

const GAUGE: &str = "lockusher_stock_rolled_back";
const ALARM: &str = "Redis lost acknowledged writes";

async fn save_snapshot(redis: &Redis) {
    redis.query::<()>(&["SAVE"]).await.unwrap();
}

async fn set_stock(sidecar: &Sidecar, stock_id: &str, quantity: i64, request_id: &str) {
    let (stock_id, request_id) = (stock_id.into(), request_id.into());
    let request = SetStockRequest { stock_id, quantity, request_id, overwrite: true, ..Default::default() };
    wait_for_value("SetStock to succeed", async || sidecar.stock().set_stock(request.clone()).await.ok())
        .await;
}

async fn sell_units(sidecar: &Sidecar, count: usize) {
    for index in 0..count {
        UnitBuyer::new(sidecar).sell_with_retry(&format!("order-{index}")).await;
    }
}

/// Retries through the outage, and fails if any attempt sells.
async fn assert_rolled_back(sidecar: &Sidecar) {
    let result = wait_for_value("a definite result", async || {
        Some(UnitBuyer::new(sidecar).sell_unit("after-rollback").await)
            .filter(|result| !result.as_ref().is_err_and(is_retryable))
    });
    assert_error(result.await, Reason::StockRolledBack).assert_mentions("accept-rollback");
}

async fn wait_for_gauge(sidecar: &Sidecar, expected: f64) {
    wait_until("the rollback gauge", async || sidecar.get_metric(GAUGE).await == expected).await;
}

async fn accept_rollback(sidecar: &Sidecar) -> String {
    run(build_lockusher_command(["stock", "accept-rollback", "--address", &sidecar.address]))
        .await
        .expect_success()
}

async fn stop_sidecar(sidecar: Sidecar) {
    sidecar.terminate();
    assert!(sidecar.wait_for_exit().await.success());
}

async fn list_checkpoint_records(environment: &TestEnvironment) -> Vec<String> {
    environment.list_lock_nodes("%checkpoints").await
}

async fn wait_for_saved_checkpoint(environment: &TestEnvironment) {
    wait_until("the checkpoint to be saved", async || {
        let Some(name) = list_checkpoint_records(environment).await.pop() else { return false };
        let path = format!("{}/{name}", environment.path("%checkpoints"));
        !environment.get_zookeeper_client().await.get_data(&path).await.unwrap().0.is_empty()
    })
    .await;
}

#[tokio::test]
async fn crash_to_a_snapshot_stops_sales_through_busy_and_idle_sidecars_until_a_recount() {
    let environment = TestEnvironment::with_redis().await;
    let (busy, idle) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    set_stock(&busy, ITEM, 21, "first-count").await;
    set_stock(&busy, "cap", 5, "").await;
    UnitBuyer::new(&busy).sell_with_retry("in-snapshot").await;
    save_snapshot(environment.redis()).await;
    sell_units(&busy, 20).await;
    environment.redis().restart().await.unwrap();

    tokio::join!(assert_rolled_back(&idle), assert_rolled_back(&busy));
    let reservation = ReserveStockRequest { stock_id: ITEM.into(), quantity: 1, ..Default::default() };
    assert_error(idle.stock().reserve_stock(reservation).await, Reason::StockRolledBack);
    let item = idle.stock().get_stock(GetStockRequest { stock_id: ITEM.into() }).await.unwrap();
    assert_eq!(item.into_inner().remaining(), 20);
    assert!(UnitBuyer::new(&idle).sell_unit("in-snapshot").await.unwrap().replayed);
    for sidecar in [&busy, &idle] {
        sidecar.wait_for_log(ALARM).await;
        wait_for_gauge(sidecar, 1.0).await;
    }

    // The replay of an earlier count is no recount.
    set_stock(&idle, ITEM, 21, "first-count").await;
    assert_rolled_back(&idle).await;
    set_stock(&idle, ITEM, 2, "recount").await;
    assert_eq!(UnitBuyer::new(&busy).sell_unit("after-recount").await.unwrap().remaining(), 1);
    let items = [ITEM, "cap"].map(|stock_id| StockLine { stock_id: stock_id.into(), quantity: 1 }).into();
    let cart = busy.stock().decr_stock(DecrStockRequest { items, ..Default::default() }).await;
    assert_eq!(assert_error(cart, Reason::StockRolledBack).details["stock_id"], "cap");
    assert_eq!(busy.get_metric(GAUGE).await, 1.0);

    set_stock(&idle, "cap", 0, "").await;
    tokio::join!(wait_for_gauge(&busy, 0.0), wait_for_gauge(&idle, 0.0));
}

#[tokio::test]
async fn rollback_is_detected_after_the_selling_sidecar_has_stopped() {
    for is_snapshot_older_than_dataset in [false, true] {
        let environment = start_with_stock(20, RedisOptions::default()).await;
        save_snapshot(environment.redis()).await;
        let seller = environment.start_sidecar().await;
        if !is_snapshot_older_than_dataset {
            UnitBuyer::new(&seller).sell_with_retry("in-snapshot").await;
            save_snapshot(environment.redis()).await;
        }
        sell_units(&seller, 5).await;
        stop_sidecar(seller).await;
        environment.redis().restart().await.unwrap();
        assert_rolled_back(&environment.sidecar_builder().spawn().await).await;
    }
}

#[tokio::test]
async fn rollback_is_detected_after_the_selling_sidecar_was_killed() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let seller = environment.start_sidecar().await;
    save_snapshot(environment.redis()).await;
    sell_units(&seller, 1).await;
    wait_for_saved_checkpoint(&environment).await;
    seller.kill();
    environment.redis().restart().await.unwrap();
    assert_rolled_back(&environment.sidecar_builder().spawn().await).await;
}

#[tokio::test]
async fn backup_restored_at_another_address_is_detected() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let seller = environment.start_sidecar().await;
    save_snapshot(environment.redis()).await;
    sell_units(&seller, 5).await;
    stop_sidecar(seller).await;
    environment.redis().restart().await.unwrap();
    let (serve, _proxy) = start_redis_proxy(&environment).await;
    assert_rolled_back(&serve.spawn().await).await;
}

#[tokio::test]
async fn backup_restored_after_redis_was_emptied_is_detected_at_either_address() {
    for is_address_new in [false, true] {
        let environment = start_with_stock(20, RedisOptions::default()).await;
        let (redis, seller) = (environment.redis(), environment.start_sidecar().await);
        save_snapshot(redis).await;
        sell_units(&seller, 5).await;
        wait_for_saved_checkpoint(&environment).await;
        // Unlike FLUSHALL, FLUSHDB leaves the snapshot on disk.
        redis.query::<()>(&["FLUSHDB"]).await.unwrap();
        assert_error(UnitBuyer::new(&seller).sell_unit(NO_ID).await, Reason::UnknownStock);
        stop_sidecar(seller).await;
        redis.restart().await.unwrap();
        let (proxied_builder, _proxy) = start_redis_proxy(&environment).await;
        let builder = if is_address_new { proxied_builder } else { environment.sidecar_builder() };
        assert_rolled_back(&builder.spawn().await).await;
    }
}

#[tokio::test]
async fn saved_checkpoint_raises_the_alarm_when_zookeeper_returns_to_a_sidecar_that_has_sold() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let builder = environment.sidecar_builder().flag("--stock-lock", "none");
    let seller = builder.start().await;
    save_snapshot(environment.redis()).await;
    sell_units(&seller, 5).await;
    stop_sidecar(seller).await;
    environment.redis().restart().await.unwrap();

    let zookeeper = environment.zookeeper_proxy().await;
    zookeeper.reject_connections();
    let sidecar = builder.flag("--zk", zookeeper.address()).spawn().await;
    UnitBuyer::new(&sidecar).sell_with_retry("without-evidence").await;
    zookeeper.heal();
    wait_for_gauge(&sidecar, 1.0).await;
    assert_rolled_back(&sidecar).await;
}

#[tokio::test]
async fn snapshot_loaded_into_a_running_server_is_detected() {
    let environment =
        start_with_stock(20, RedisOptions::default().setting("enable-debug-command", "yes")).await;
    let seller = environment.start_sidecar().await;
    save_snapshot(environment.redis()).await;
    sell_units(&seller, 5).await;
    environment.redis().query::<()>(&["DEBUG", "RELOAD", "NOSAVE"]).await.unwrap();
    assert_rolled_back(&seller).await;
}

#[tokio::test]
async fn accepted_rollback_is_not_raised_again_by_a_paused_sidecar_but_a_new_one_is() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let (active, paused) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    assert!(accept_rollback(&active).await.contains("No item is rolled back"));
    save_snapshot(environment.redis()).await;
    UnitBuyer::new(&active).sell_with_retry("lost-first").await;
    UnitBuyer::new(&paused).sell_with_retry("lost-second").await;
    paused.pause();
    environment.redis().restart().await.unwrap();
    assert_rolled_back(&active).await;
    assert!(accept_rollback(&active).await.contains("Accepted"));
    assert_eq!(UnitBuyer::new(&active).sell_with_retry("accepted").await.remaining(), 19);

    paused.resume();
    assert_eq!(UnitBuyer::new(&paused).sell_with_retry("resumed").await.remaining(), 18);
    assert_eq!(paused.get_metric(GAUGE).await, 0.0);

    // The same snapshot again.
    environment.redis().restart().await.unwrap();
    assert_rolled_back(&active).await;
}

#[tokio::test]
async fn failover_to_a_lagging_replica_is_detected_and_a_lossless_one_is_not() {
    for is_lagging in [false, true] {
        let environment = start_with_stock(20, RedisOptions::default()).await;
        let link = Proxy::start(environment.redis().address()).await.unwrap();
        let replica = Redis::start_replica(link.address(), RedisOptions::default()).await.unwrap();
        let (serve, endpoint) = start_redis_proxy(&environment).await;
        let sidecar = serve.flag("--redis-replicas", 0).start().await;
        UnitBuyer::new(&sidecar).sell_with_retry("replicated").await;
        wait_for_counter(&replica, 19).await;
        if is_lagging {
            link.inject(Fault::Blackhole);
        }
        sell_units(&sidecar, 3).await;
        wait_for_counter(&replica, if is_lagging { 19 } else { 16 }).await;
        environment.redis().kill();
        replica.query::<()>(&["REPLICAOF", "NO", "ONE"]).await.unwrap();
        endpoint.retarget(replica.address());
        if is_lagging {
            assert_rolled_back(&sidecar).await;
        } else {
            assert_eq!(UnitBuyer::new(&sidecar).sell_with_retry("after-failover").await.remaining(), 15);
            assert!(!sidecar.log().contains(ALARM));
        }
    }
}

#[tokio::test]
async fn clean_restarts_raise_no_alarm() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let (first, second) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    UnitBuyer::new(&second).sell_with_retry("second-before").await;
    for request_id in ["first-1", "first-2"] {
        save_snapshot(environment.redis()).await;
        environment.redis().restart().await.unwrap();
        UnitBuyer::new(&first).sell_with_retry(request_id).await;
    }
    assert_eq!(UnitBuyer::new(&second).sell_with_retry("second-after").await.remaining(), 16);
    assert!(!(first.log() + &second.log()).contains(ALARM));
}

#[tokio::test]
async fn emptied_redis_sells_as_soon_as_it_is_filled_again() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let redis = environment.redis();
    // After this restart the server has loaded keys, as most production servers have.
    save_snapshot(redis).await;
    redis.restart().await.unwrap();
    let (first, second) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    sell_units(&first, 2).await;

    redis.query::<()>(&["FLUSHALL"]).await.unwrap();
    set_counter(redis, 10).await;
    assert_eq!(UnitBuyer::new(&second).sell_unit("flushed-1").await.unwrap().remaining(), 9);
    assert_eq!(UnitBuyer::new(&first).sell_unit("flushed-2").await.unwrap().remaining(), 8);

    redis.restart_empty().await.unwrap();
    set_counter(redis, 5).await;
    assert_eq!(UnitBuyer::new(&first).sell_with_retry("restarted").await.remaining(), 4);
    assert!(!(first.log() + &second.log()).contains(ALARM));
}

#[tokio::test]
async fn two_databases_under_one_root_raise_no_alarm() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let other_redis = Redis::start().await.unwrap();
    set_counter(&other_redis, 10).await;
    save_snapshot(&other_redis).await;
    other_redis.restart().await.unwrap();
    let seller = environment.start_sidecar().await;
    sell_units(&seller, 2).await;
    stop_sidecar(seller).await;

    let other = environment.sidecar_builder().flag("--redis", other_redis.url()).start().await;
    assert_eq!(UnitBuyer::new(&other).sell_unit("order-1").await.unwrap().remaining(), 9);
    stop_sidecar(other).await;
    assert_eq!(list_checkpoint_records(&environment).await.len(), 2);
    assert_eq!(
        UnitBuyer::new(&environment.start_sidecar().await).sell_unit(NO_ID).await.unwrap().remaining(),
        17
    );
}

#[tokio::test]
async fn without_a_stock_lock_and_zookeeper_the_checkpoint_in_memory_detects_a_rollback() {
    let environment = start_with_stock(20, RedisOptions::default()).await;
    let zookeeper = environment.zookeeper_proxy().await;
    zookeeper.reject_connections();
    let serve = environment.sidecar_builder().flag("--zk", zookeeper.address()).flag("--stock-lock", "none");
    let sidecar = serve.spawn().await;
    UnitBuyer::new(&sidecar).sell_with_retry("in-snapshot").await;
    save_snapshot(environment.redis()).await;
    sell_units(&sidecar, 2).await;
    environment.redis().restart().await.unwrap();
    assert_rolled_back(&sidecar).await;
}

#[tokio::test]
async fn cluster_detects_a_rollback_of_a_moved_slot_and_keeps_selling_from_other_primaries() {
    let cluster = RedisCluster::start(0, RedisOptions::default()).await.unwrap();
    let environment = TestEnvironment::new().await;
    let serve = environment.sidecar_builder().flag("--redis", cluster.url()).flag("--redis-replicas", 0);
    let seller = serve.start().await;
    set_stock(&seller, ITEM, 20, "").await;
    let target = (cluster.wait_for_slot_owner(KEY).await.unwrap() + 1) % 3;
    let mut other_item = String::from("cap");
    while cluster.wait_for_slot_owner(&format!("stock:{other_item}")).await.unwrap() == target {
        other_item.push('s');
    }
    set_stock(&seller, &other_item, 5, "").await;
    cluster.move_slot(KEY, target).await.unwrap();
    UnitBuyer::new(&seller).sell_with_retry("after-move").await;
    save_snapshot(&cluster.servers[target]).await;
    sell_units(&seller, 3).await;
    assert!(!seller.log().contains(ALARM));
    stop_sidecar(seller).await;

    cluster.servers[target].restart().await.unwrap();
    let sidecar = serve.start().await;
    wait_for_gauge(&sidecar, 1.0).await;
    assert_rolled_back(&sidecar).await;
    let sale = DecrStockRequest { stock_id: other_item, ..build_sale(NO_ID) };
    assert_eq!(sidecar.stock().decr_stock(sale).await.unwrap().into_inner().remaining(), 4);
    accept_rollback(&sidecar).await;
    assert_eq!(UnitBuyer::new(&sidecar).sell_with_retry("accepted").await.remaining(), 18);
}

#[tokio::test]
async fn update_takes_no_more_units_of_rolled_back_item() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    set_stock(&sidecar, ITEM, 20, "").await;
    let reservation = ReserveStockRequest {
        stock_id: ITEM.into(),
        quantity: 2,
        request_id: "cart".into(),
        ..Default::default()
    };
    sidecar.stock().reserve_stock(reservation).await.unwrap();
    save_snapshot(environment.redis()).await;
    sell_units(&sidecar, 3).await;
    environment.redis().restart().await.unwrap();
    assert_rolled_back(&sidecar).await;

    let build_update = |quantity| UpdateReservationRequest {
        stock_id: ITEM.into(),
        request_id: "cart".into(),
        items: vec![StockLine { stock_id: ITEM.into(), quantity }],
        ..Default::default()
    };
    assert_error(sidecar.stock().update_reservation(build_update(3)).await, Reason::StockRolledBack);
    assert_eq!(
        sidecar.stock().update_reservation(build_update(1)).await.unwrap().into_inner().remaining(),
        19
    );
}
