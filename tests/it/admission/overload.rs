//! Ten times the load that Redis can serve.

use std::time::Duration;

use lockusher::model::limits::MAX_PIPELINE_LINES;
use tokio::{task::JoinSet, time::interval};
use tonic::Request;

use crate::{
    servers::{Direction, Fault, Proxy},
    stock::client::*,
    support::{Reason, TestEnvironment, get_reason},
};

/// With this delay, Redis serves at most `CARTS_PER_PIPELINE` carts per round trip, which takes little CPU.
const ROUND_TRIP: Duration = Duration::from_millis(400);
const CART_LINES: usize = 100;
const CARTS_PER_PIPELINE: usize = MAX_PIPELINE_LINES / CART_LINES;
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
const INITIAL_STOCK: i64 = 1_000_000;

#[tokio::test]
async fn overloaded_sidecar_spends_redis_time_on_calls_that_meet_their_deadline() {
    let environment = TestEnvironment::with_redis().await;
    let proxy = Proxy::start(environment.redis().address()).await.unwrap();
    let builder = environment.sidecar_builder().flag("--stock-lock", "none");
    let sidecar = builder.flag("--redis", format!("redis://{}", proxy.address())).start().await;
    let stock_ids = Vec::from_iter((0..CART_LINES).map(|id| id.to_string()));
    for stock_id in &stock_ids {
        set_counter(environment.redis(), stock_id, &INITIAL_STOCK.to_string()).await;
    }
    let cart = build_cart(&Vec::from_iter(stock_ids.iter().map(|id| (id.as_str(), 1))), "");
    sidecar.stock().decr_stock(cart.clone()).await.unwrap();
    proxy.inject(Fault::Delay(Direction::Responses, ROUND_TRIP));

    let (mut calls, mut ticks) = (JoinSet::new(), interval(ROUND_TRIP / (10 * CARTS_PER_PIPELINE) as u32));
    for _ in 0..20 * 10 * CARTS_PER_PIPELINE {
        ticks.tick().await;
        let (mut stock, mut request) = (sidecar.stock(), Request::new(cart.clone()));
        request.set_timeout(CALL_TIMEOUT);
        calls.spawn(async move { stock.decr_stock(request).await.map(drop) });
    }
    let results = calls.join_all().await;
    let success_count = results.iter().flatten().count() as i64;
    let remaining: i64 = get_counter(environment.redis(), "0").await.unwrap().parse().unwrap();
    let applied_count = INITIAL_STOCK - 1 - remaining;
    println!("{success_count} calls succeeded, and Redis applied {applied_count}, of {}", results.len());
    assert!(success_count > 0 && success_count * 10 >= applied_count * 8);

    // The other errors are the client's own timeouts.
    let errors = results.iter().filter_map(|result| result.as_ref().err());
    let rejections = Vec::from_iter(errors.filter(|status| get_reason(status).is_some()));
    assert!(rejections.len() > results.len() / 2, "{} rejections", rejections.len());
    for status in rejections {
        assert_eq!(get_reason(status), Some(Reason::LimitReached), "{status}");
        assert!(status.message().contains("queue for Redis"), "{status}");
    }
}
