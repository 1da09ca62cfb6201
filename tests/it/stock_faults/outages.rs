//! Outages of Redis and ZooKeeper, and sidecar shutdown.

use futures_util::future::join_all;
use lockusher::proto::{DecrStockRequest, GetStockRequest};

use super::{
    background_load::{BackgroundLoad, INITIAL_STOCK},
    fixture::*,
};
use crate::{
    servers::{Direction, Fault, Redis, RedisOptions, ZooKeeperOptions},
    support::{Reason, TestEnvironment, assert_error, get_reason, millis, wait_until},
};

#[tokio::test]
async fn sidecar_started_before_redis_sells_once_redis_is_available() {
    let environment = start_with_stock(10, RedisOptions::default().durable()).await;
    environment.redis().kill();
    let sidecar = environment.sidecar_builder().spawn().await;
    let client = UnitBuyer::new(&sidecar);
    assert_error(client.sell_unit(NO_ID).await, Reason::RedisUnavailable);
    assert!(!sidecar.is_ready().await);
    assert_eq!(sidecar.get_admin_page("/healthz").await.0, 200);

    environment.redis().restart().await.unwrap();
    sidecar.wait_until_ready().await;
    assert_eq!(client.sell_unit("order-1").await.unwrap().remaining(), 9);
}

#[tokio::test]
async fn locks_work_through_a_redis_outage() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (sidecar, other) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    let client = UnitBuyer::new(&sidecar);
    let held = sidecar.acquire("door").await;

    environment.redis().pause();
    let sale = client.spawn_sale("order-1");
    assert_error(other.try_acquire("door").await, Reason::LockBusy);
    assert!(sidecar.release(&held).await);
    other.try_acquire("door").await.unwrap();
    assert_error(sale.await.unwrap(), Reason::RedisUnavailable);
    sidecar.wait_until_not_ready().await;
    sidecar.try_acquire("window").await.unwrap();
    // The sale that got no reply does not block the item's lock either.
    other.release(&other.acquire(KEY).await).await;

    environment.redis().resume();
    assert_eq!(client.sell_with_retry("order-1").await.remaining(), 9);
}

#[tokio::test]
async fn sales_resume_under_the_lock_when_the_ensemble_is_replaced_by_an_empty_one() {
    let environment = TestEnvironment::with_dedicated_zookeeper(ZooKeeperOptions::for_tests())
        .await
        .attach_redis(Redis::start().await.unwrap());
    set_counter(environment.redis(), INITIAL_STOCK).await;
    let builder = environment.sidecar_builder().args(["--session-timeout", "4s"]);
    let (first, second) = tokio::join!(builder.start(), builder.start());
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;

    environment.zookeeper.restart_empty().await.unwrap();
    wait_until("both sidecars to hold the item's lock again", async || {
        environment.list_znodes().await.iter().filter(|path| path.contains("-lock-")).count() >= 2
    })
    .await;
    background_load.wait_for_progress().await;
    background_load.stop_and_verify(environment.redis()).await;
}

#[tokio::test]
async fn without_zookeeper_sales_stop_but_stock_can_be_read() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let zookeeper = environment.zookeeper_proxy().await;
    let sidecar = environment.sidecar_builder().flag("--zk", zookeeper.address()).start().await;
    zookeeper.reject_connections();
    sidecar.wait_until_not_ready().await;

    let short_wait_sale = DecrStockRequest { wait: millis(200), ..build_sale(NO_ID) };
    assert_error(sidecar.stock().decr_stock(short_wait_sale).await, Reason::ZookeeperUnavailable);
    let item = sidecar.stock().get_stock(GetStockRequest { stock_id: ITEM.into() }).await.unwrap();
    assert_eq!(item.into_inner().remaining(), 10);

    zookeeper.heal();
    assert_eq!(UnitBuyer::new(&sidecar).sell_with_retry("order-1").await.remaining(), 9);
}

#[tokio::test]
async fn sale_in_flight_at_sigterm_completes() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let sidecar = builder.start().await;
    let client = UnitBuyer::new(&sidecar);
    client.warm_up(environment.redis()).await;

    let matches = proxy.on_request(ITEM, Fault::Hold(Direction::Responses));
    let sale = client.spawn_sale(NO_ID);
    matches.wait_for_match().await.unwrap();
    wait_for_counter(environment.redis(), 9).await;
    sidecar.terminate();
    sidecar.wait_until_not_ready().await;
    assert_error(client.sell_unit(NO_ID).await, Reason::ShuttingDown);
    proxy.heal();

    assert_eq!(sale.await.unwrap().unwrap().remaining(), 9);
    assert!(sidecar.wait_for_exit().await.success());
    assert_eq!(get_counter(environment.redis()).await, 9);
}

#[tokio::test]
async fn sigterm_under_load_applies_exactly_the_acknowledged_sales() {
    let environment = start_with_stock(INITIAL_STOCK, RedisOptions::default()).await;
    let sidecar = environment.start_sidecar().await;
    let client = UnitBuyer::new(&sidecar);
    let load = join_all((0..50).map(async |_| {
        let mut sales = 0;
        loop {
            match client.sell_unit(NO_ID).await {
                Ok(_) => sales += 1,
                Err(status) => {
                    assert!(matches!(get_reason(&status), None | Some(Reason::ShuttingDown)), "{status}");
                    return sales;
                }
            }
        }
    }));
    let (sales, ()) = tokio::join!(load, async {
        wait_until("500 sales", async || get_counter(environment.redis()).await < INITIAL_STOCK - 500).await;
        sidecar.terminate();
    });
    assert!(sidecar.wait_for_exit().await.success());
    assert_eq!(get_counter(environment.redis()).await, INITIAL_STOCK - sales.iter().sum::<i64>());
}
