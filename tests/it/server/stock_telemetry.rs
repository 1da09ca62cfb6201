//! The metrics and logs that explain a slow or rejected sale.

use std::time::Duration;

use lockusher::proto::{DecrStockRequest, InspectLockRequest};
use serde_json::Value;

use crate::{
    servers::{Direction, Fault, Proxy},
    support::*,
};

async fn start_environment() -> TestEnvironment {
    let environment = TestEnvironment::with_redis().await;
    environment.redis().query::<()>(&["MSET", "stock:hat", "100", "stock:cap", "100"]).await.unwrap();
    environment
}

fn build_sale(stock_id: &str) -> DecrStockRequest {
    DecrStockRequest { stock_id: stock_id.into(), quantity: 1, ..Default::default() }
}

#[tokio::test]
async fn sales_are_in_latency_histograms_but_not_in_lock_histograms() {
    let environment = start_environment().await;
    let sidecar =
        environment.sidecar_builder().flag("--owner", "shop-7").flag("--lock-caching", "off").start().await;
    let mut sale_count = 0.0;
    let owner = wait_for_value("the sales' cached lease", async || {
        sidecar.stock().decr_stock(build_sale("hat")).await.unwrap();
        sale_count += 1.0;
        let lock = sidecar.locks().inspect_lock(InspectLockRequest { name: "stock:hat".into() }).await;
        Some(lock.unwrap().into_inner().holders.pop()?.owner)
    })
    .await;
    assert_eq!(owner, "sales at shop-7");
    sidecar.release(&sidecar.acquire("stock:hat").await).await;
    for (series, expected) in [
        (r#"lockusher_call_duration_seconds_count{method="DecrStock"}"#, sale_count),
        ("lockusher_lock_wait_seconds_count", 1.0),
        ("lockusher_lock_hold_seconds_count", 1.0),
    ] {
        assert_eq!(sidecar.get_metric(series).await, expected, "{series}");
    }
    assert!(sidecar.get_metric("lockusher_redis_latency_seconds_count").await >= sale_count);
}

#[tokio::test]
async fn slow_call_log_separates_lock_wait_from_redis_time() {
    let environment = start_environment().await;
    let proxy = Proxy::start(environment.redis().address()).await.unwrap();
    let builder = environment.sidecar_builder().flag("--redis", format!("redis://{}", proxy.address()));
    let sidecar = builder.env("RUST_LOG", "").flag("--log-format", "json").start().await;
    let find_slow_call = |stock_id: &str| {
        let log = sidecar.stderr();
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let line =
            lines.find(|line| line["message"] == "slow call" && line["stock_id"] == stock_id).expect(&log);
        ["lock_wait_ms", "redis_ms"].map(|field| line[field].as_u64().unwrap())
    };

    sidecar.acquire("stock:hat").await;
    let sale = DecrStockRequest { wait: millis(600), ..build_sale("hat") };
    assert_error(sidecar.stock().decr_stock(sale).await, Reason::LockBusy);
    assert!(matches!(find_slow_call("hat"), [(600..), 0]), "{}", sidecar.log());

    proxy.inject(Fault::Delay(Direction::Responses, Duration::from_millis(700)));
    sidecar.stock().decr_stock(build_sale("cap")).await.unwrap();
    assert!(matches!(find_slow_call("cap"), [_, (700..)]), "{}", sidecar.log());
}

#[tokio::test]
async fn sale_log_backlog_follows_acknowledgements() {
    let environment = start_environment().await;
    let builder = environment.sidecar_builder().args(["--stock-log", "--stock-log-limit", "10"]);
    let sidecar = builder.start().await;
    for _ in 0..8 {
        sidecar.stock().decr_stock(build_sale("hat")).await.unwrap();
    }
    sidecar.wait_for_gauge("sale_log_backlog", 8).await;
    assert_eq!(sidecar.get_metric("lockusher_sale_log_limit").await, 10.0);
    for command in [
        "XGROUP CREATE lockusher.v1:log:stock: orders 0",
        "XREADGROUP GROUP orders worker COUNT 5 NOACK STREAMS lockusher.v1:log:stock: >",
    ] {
        environment.redis().query::<()>(&Vec::from_iter(command.split(' '))).await.unwrap();
    }
    sidecar.wait_for_gauge("sale_log_backlog", 3).await;
}
