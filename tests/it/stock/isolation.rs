//! Work that waits for locked items, or a bulk call, does not hold up unrelated sales and expiries.

use futures_util::future::join_all;
use lockusher::{
    model::limits::{MAX_BATCH_OPERATIONS, MAX_LOCKS_PER_LEASE, MAX_PENDING_LOCK_REQUESTS},
    proto::{AcquireRequest, DecrStockRequest, stock_operation::Operation},
};

use super::client::*;
use crate::support::{millis, seconds, wait_for_value, wait_until, with_timeout};

/// A lease lasts for the whole test.
const FLAGS: [&str; 2] = ["--session-timeout", "20m"];

#[tokio::test]
async fn carts_that_wait_for_a_locked_item_do_not_block_other_sales_or_carts() {
    let (environment, sidecar, client) = start_with_flags(&FLAGS, &[]).await;
    for stock_id in ["cap", "0", "scarf"] {
        set_counter(environment.redis(), stock_id, "9").await;
    }
    sidecar.acquire("stock:hat").await;
    let blocked_carts = join_all((0..MAX_PENDING_LOCK_REQUESTS).map(|other| {
        client.decr(DecrStockRequest {
            wait: seconds(600),
            ..build_cart(&[("hat", 1), (&other.to_string(), 1)], "")
        })
    }));
    let unrelated_sales = async {
        let has_full_queue =
            async || environment.list_lock_nodes("stock:hat").await.len() > MAX_PENDING_LOCK_REQUESTS / 2;
        wait_until("carts to fill their queue", has_full_queue).await;
        // With this wait, only the end of the test would let them out of a backlog.
        for sale in [build_sale("cap", 1, ""), build_cart(&[("0", 1), ("scarf", 1)], "")] {
            let sale = client.decr(DecrStockRequest { wait: seconds(600), ..sale });
            with_timeout("an unrelated sale", sale).await.unwrap();
        }
    };
    tokio::select! { results = blocked_carts => panic!("{results:?}"), () = unrelated_sales => {} }
}

#[tokio::test]
async fn expired_reservations_of_locked_items_do_not_block_other_sales_or_expiries() {
    let (environment, sidecar, client) = start_with_flags(&FLAGS, &[]).await;
    let stock_ids = Vec::from_iter((0..MAX_PENDING_LOCK_REQUESTS + 100).map(|index| index.to_string()));
    client.apply_all(stock_ids.iter().map(|id| Operation::Set(build_set(id, 1)))).await;
    for stock_ids in stock_ids.chunks(MAX_LOCKS_PER_LEASE) {
        let names = stock_ids.iter().map(|id| format!("stock:{id}")).collect();
        let lease =
            sidecar.acquire_with(AcquireRequest { names, wait: get_long_wait(), ..Default::default() });
        let lease_id = lease.await.unwrap().lease_id;
        let reserve = |id: &String| {
            let sale = DecrStockRequest { lease_id: lease_id.clone(), ..build_sale(id, 1, "") };
            Operation::Reserve(build_reservation(sale, millis(1)))
        };
        client.apply_all(stock_ids.iter().map(reserve)).await;
    }

    set_counter(environment.redis(), "cap", "9").await;
    client.reserve(build_reservation(build_sale("cap", 2, "expires-last"), millis(1_500))).await.unwrap();
    wait_for_counter(environment.redis(), "cap", 9).await;
    set_counter(environment.redis(), "scarf", "9").await;
    client.decr(DecrStockRequest { wait: millis(0), ..build_sale("scarf", 1, "") }).await.unwrap();
    assert_eq!(client.get_levels("0").await, (0, 1));
}

#[tokio::test]
async fn sale_passes_a_bulk_write_that_arrived_before_it() {
    let (environment, _sidecar, client) = start_with_flags(&FLAGS, &[]).await;
    set_counter(environment.redis(), "cap", "9").await;
    let count_keys = async || environment.redis().query::<usize>(&["DBSIZE"]).await.unwrap();
    let bulk_write =
        client.apply_all((0..MAX_BATCH_OPERATIONS).map(|id| Operation::Set(build_set(&id.to_string(), 1))));
    let ((), key_count_after_sale) = tokio::join!(bulk_write, async {
        wait_for_value("the bulk write to start", async || get_counter(environment.redis(), "0").await).await;
        client.decr(build_sale("cap", 1, "")).await.unwrap();
        count_keys().await
    });
    assert!(key_count_after_sale < MAX_BATCH_OPERATIONS / 2, "{key_count_after_sale}");
}
