//! Sales apply exactly once despite lost replies, script flushes and Redis restarts.

use super::{
    background_load::{BackgroundLoad, INITIAL_STOCK},
    fixture::*,
};
use crate::{
    servers::{Fault, Port, RedisOptions},
    support::{Reason, assert_error},
};

async fn assert_dropped_reply_applies_once(request_id: &str) {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let sidecar = builder.start().await;
    let client = UnitBuyer::new(&sidecar);
    client.warm_up(environment.redis()).await;

    let matches = proxy.on_request(ITEM, Fault::DropResponses);
    let sale = client.spawn_sale(request_id);
    matches.wait_for_match().await.unwrap();
    wait_for_counter(environment.redis(), 9).await;
    // A recomputed result would now differ from the original one.
    environment.redis().query::<()>(&["INCRBY", KEY, "100"]).await.unwrap();
    proxy.close_connections();

    let sale = sale.await.unwrap().unwrap();
    assert_eq!((sale.remaining(), sale.replayed), (9, false));
    assert_eq!(get_counter(environment.redis()).await, 109);
}

#[tokio::test]
async fn sale_with_dropped_reply_applies_once_and_returns_original_result() {
    assert_dropped_reply_applies_once("order-1").await;
}

#[tokio::test]
async fn sale_without_request_id_and_with_dropped_reply_applies_once() {
    assert_dropped_reply_applies_once(NO_ID).await;
}

#[tokio::test]
async fn sale_without_reply_has_unknown_outcome_and_replays_by_request_id() {
    for (request_id, reason) in [(NO_ID, Reason::OutcomeUnknown), ("order-1", Reason::RedisUnavailable)] {
        let environment = start_with_stock(10, RedisOptions::default()).await;
        let (builder, proxy) = start_redis_proxy(&environment).await;
        let sidecar = builder.start().await;
        let client = UnitBuyer::new(&sidecar);
        client.warm_up(environment.redis()).await;

        let unused_port = Port::reserve().unwrap();
        proxy.retarget(unused_port.address());
        proxy.on_request(ITEM, Fault::DropResponses);
        assert_error(client.sell_unit(request_id).await, reason);
        assert_eq!(get_counter(environment.redis()).await, 9);

        if request_id != NO_ID {
            proxy.retarget(environment.redis().address());
            let replay = client.sell_with_retry(request_id).await;
            assert_eq!((replay.remaining(), replay.replayed), (9, true));
        }
    }
}

#[tokio::test]
async fn sales_stay_exact_while_connections_are_cut() {
    let environment = start_with_stock(INITIAL_STOCK, RedisOptions::default()).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let (first, second) = tokio::join!(builder.start(), builder.start());
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;
    for _ in 0..10 {
        proxy.close_connections();
        background_load.wait_for_progress().await;
    }
    background_load.stop_and_verify(environment.redis()).await;
}

#[tokio::test]
async fn a_flushed_script_is_loaded_again_and_applied_once() {
    let environment = start_with_stock(INITIAL_STOCK, RedisOptions::default()).await;
    let (first, second) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;
    for _ in 0..10 {
        environment.redis().query::<()>(&["SCRIPT", "FLUSH"]).await.unwrap();
        background_load.wait_for_progress().await;
    }
    background_load.stop_and_verify(environment.redis()).await;
}

#[tokio::test]
async fn sales_stay_exact_through_restarts_of_a_redis_with_an_append_only_file() {
    let environment = start_with_stock(INITIAL_STOCK, RedisOptions::default().durable()).await;
    let (first, second) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    let mut background_load = BackgroundLoad::start(&[&first, &second]).await;
    for _ in 0..3 {
        environment.redis().restart().await.unwrap();
        background_load.wait_for_progress().await;
    }
    background_load.stop_and_verify(environment.redis()).await;
}
