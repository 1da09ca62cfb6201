//! A delayed batch has no effect when it reaches Redis after its deadline or its retry.

use lockusher::proto::DecrStockRequest;

use super::fixture::*;
use crate::{
    servers::{Fault, MatchCounter, Port, Proxy, RedisOptions},
    support::{Peer, Reason, TestEnvironment, assert_error, build_java_command},
};

/// Holds the next sale in the proxy, and routes its retries to `unused_port`.
fn delay_next_sale(proxy: &Proxy, unused_port: &Port) -> MatchCounter {
    proxy.retarget(unused_port.address());
    proxy.on_request(ITEM, Fault::HoldAndHalfClose)
}

async fn assert_late_sale_has_no_effect(environment: &TestEnvironment, proxy: &Proxy) {
    assert_eq!(get_counter(environment.redis()).await, 10);
    proxy.deliver_held_data().await;
    assert_eq!(
        get_counter(environment.redis()).await,
        10,
        "the late sale applied while another caller held the lock"
    );
}

#[tokio::test]
async fn delayed_sale_is_rejected_while_another_sidecar_holds_the_lock() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let (seller, lock_holder) = tokio::join!(builder.start(), environment.start_sidecar());
    let client = UnitBuyer::new(&seller);
    client.warm_up(environment.redis()).await;

    let unused_port = Port::reserve().unwrap();
    let delayed = delay_next_sale(&proxy, &unused_port);
    let sale = client.spawn_sale("order-1");
    delayed.wait_for_match().await.unwrap();
    let lease = lock_holder.acquire(KEY).await;
    assert_late_sale_has_no_effect(&environment, &proxy).await;
    assert!(is_retryable(&sale.await.unwrap().unwrap_err()));

    lock_holder.release(&lease).await;
    proxy.retarget(environment.redis().address());
    let replay = client.sell_with_retry("order-1").await;
    assert_eq!((replay.remaining(), replay.replayed), (9, false));
}

#[tokio::test]
async fn sale_of_paused_sidecar_is_rejected_while_curator_holds_the_lock() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let mut classic = Peer::spawn(build_java_command(
        "benches/peers/CuratorPeer.java",
        [environment.zookeeper.address().to_string()],
    ));
    assert_eq!(classic.read_line().await, "ready");
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let seller = builder.args(["--stock-lock", "lock", "--session-timeout", "4s"]).start().await;
    let client = UnitBuyer::new(&seller);
    client.warm_up(environment.redis()).await;

    let unused_port = Port::reserve().unwrap();
    let delayed = delay_next_sale(&proxy, &unused_port);
    let sale = client.spawn_sale("order-1");
    delayed.wait_for_match().await.unwrap();
    seller.pause();
    assert_eq!(
        classic.send_request(&format!("acquire path={} wait=50000", environment.path("lock"))).await,
        "true"
    );
    assert_late_sale_has_no_effect(&environment, &proxy).await;

    // After it resumes, the sidecar must not retry the sale under its expired lease.
    proxy.retarget(environment.redis().address());
    seller.resume();
    assert!(is_retryable(&sale.await.unwrap().unwrap_err()));
    assert_eq!(get_counter(environment.redis()).await, 10);
}

#[tokio::test]
async fn sale_with_lease_id_cannot_apply_after_release() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (builder, proxy) = start_redis_proxy(&environment).await;
    let (seller, next) = tokio::join!(builder.start(), environment.start_sidecar());
    UnitBuyer::new(&seller).warm_up(environment.redis()).await;
    let lease = seller.acquire(KEY).await;

    let unused_port = Port::reserve().unwrap();
    let delayed = delay_next_sale(&proxy, &unused_port);
    let request = DecrStockRequest { lease_id: lease.lease_id.clone(), ..build_sale("order-1") };
    let mut stock = seller.stock();
    let (sale, ()) = tokio::join!(stock.decr_stock(request), async {
        delayed.wait_for_match().await.unwrap();
        tokio::join!(seller.release(&lease), async {
            next.acquire(KEY).await;
            assert_late_sale_has_no_effect(&environment, &proxy).await;
        });
    });
    assert!(sale.is_err(), "{sale:?}");
}

#[tokio::test]
async fn delayed_first_attempt_has_no_effect_after_its_retry_was_rejected() {
    for (request_id, has_later_sale) in [("order-1", false), (NO_ID, false), (NO_ID, true)] {
        let environment = start_with_stock(0, RedisOptions::default()).await;
        let (builder, proxy) = start_redis_proxy(&environment).await;
        let sidecar = builder.start().await;
        let client = UnitBuyer::new(&sidecar);
        client.warm_up(environment.redis()).await;

        let delayed = proxy.on_request(ITEM, Fault::HoldAndHalfClose);
        assert_error(client.sell_unit(request_id).await, Reason::InsufficientStock);
        assert!(delayed.count() >= 2, "the sale was sent again");
        if has_later_sale {
            assert_error(client.sell_unit("a later order").await, Reason::InsufficientStock);
        }
        set_counter(environment.redis(), 10).await;
        proxy.deliver_held_data().await;
        assert_eq!(get_counter(environment.redis()).await, 10);
    }
}
