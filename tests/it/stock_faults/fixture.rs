//! A fixture with one item, and a client that sells it.

use std::{collections::HashSet, time::Duration};

use lockusher::proto::{DecrStockRequest, DecrStockResponse, stock_service_client::StockServiceClient};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, transport::Channel};

use crate::{
    servers::{Proxy, Redis, RedisOptions},
    support::{
        ErrorResponse, Reason, Sidecar, SidecarBuilder, TestEnvironment, assert_error, get_reason,
        wait_for_value, wait_until, with_timeout,
    },
};

pub const ITEM: &str = "widget";
/// The item's counter in Redis, and the name of its lock.
pub const KEY: &str = "stock:widget";
pub const NO_ID: &str = "";

/// Starts an environment whose Redis has `stock` units of the item.
pub async fn start_with_stock(stock: i64, options: RedisOptions) -> TestEnvironment {
    let redis = Redis::start_with(options).await.unwrap();
    set_counter(&redis, stock).await;
    TestEnvironment::new().await.attach_redis(redis)
}

pub async fn set_counter(redis: &Redis, stock: i64) {
    redis.query::<()>(&["SET", KEY, &stock.to_string()]).await.unwrap();
}

pub async fn get_counter(redis: &Redis) -> i64 {
    redis.query(&["GET", KEY]).await.unwrap()
}

pub async fn wait_for_counter(redis: &Redis, stock: i64) {
    wait_until(&format!("a counter of {stock}"), async || get_counter(redis).await == stock).await
}

pub async fn set_redis_config(redis: &Redis, setting: &str, value: &str) {
    redis.query::<()>(&["CONFIG", "SET", setting, value]).await.unwrap();
}

/// Returns a sidecar builder that connects to Redis through the returned fault proxy.
pub async fn start_redis_proxy(environment: &TestEnvironment) -> (SidecarBuilder, Proxy) {
    let proxy = Proxy::start(environment.redis().address()).await.unwrap();
    (environment.sidecar_builder().flag("--redis", format!("redis://{}", proxy.address())), proxy)
}

pub fn build_sale(request_id: &str) -> DecrStockRequest {
    DecrStockRequest {
        stock_id: ITEM.into(),
        quantity: 1,
        request_id: request_id.into(),
        ..Default::default()
    }
}

/// Sells one unit of the item per call, through one sidecar.
#[derive(Clone)]
pub struct UnitBuyer(StockServiceClient<Channel>);

impl UnitBuyer {
    pub fn new(sidecar: &Sidecar) -> Self {
        Self(sidecar.stock())
    }

    pub async fn sell_unit(&self, request_id: &str) -> Result<DecrStockResponse, Status> {
        let mut client = self.0.clone();
        Ok(with_timeout("a sale's response", client.decr_stock(build_sale(request_id))).await?.into_inner())
    }

    pub fn spawn_sale(&self, request_id: &str) -> AbortOnDropHandle<Result<DecrStockResponse, Status>> {
        let (client, request_id) = (self.clone(), request_id.to_owned());
        AbortOnDropHandle::new(tokio::spawn(async move { client.sell_unit(&request_id).await }))
    }

    /// Retries the sale until it succeeds. Panics on an error that is not retryable.
    pub async fn sell_with_retry(&self, request_id: &str) -> DecrStockResponse {
        let description = format!("sale {request_id} to succeed");
        with_timeout(&description, async {
            loop {
                match self.sell_unit(request_id).await {
                    Ok(sale) => return sale,
                    Err(status) => assert!(is_retryable(&status), "sale {request_id}: {status}"),
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await
    }

    /// Waits until a sale fails with `REDIS_UNAVAILABLE` and a message that contains `cause`.
    pub async fn wait_for_error(&self, request_id: &str, cause: &str) -> ErrorResponse {
        let mut output = HashSet::new();
        let description = format!("an error that contains {cause:?}");
        let status = wait_for_value(&description, async || {
            let status = self.sell_unit(request_id).await.err()?;
            if output.insert(status.message().to_owned()) {
                eprintln!("rejected: {}", status.message());
            }
            status.message().contains(cause).then_some(status)
        });
        assert_error(Err::<(), _>(status.await), Reason::RedisUnavailable)
    }

    /// Opens the connection and loads the script, so that the next sale is a single Redis request.
    pub async fn warm_up(&self, redis: &Redis) {
        let stock = get_counter(redis).await;
        set_counter(redis, 1).await;
        self.sell_with_retry("warm-up").await;
        set_counter(redis, stock).await;
    }
}

/// Whether the same call may succeed later.
pub fn is_retryable(status: &Status) -> bool {
    matches!(
        get_reason(status),
        Some(Reason::RedisUnavailable | Reason::ZookeeperUnavailable | Reason::LockBusy)
    )
}
