//! Sales, waiters and batches that exceed the memory budget.

use futures_util::future::join_all;
use lockusher::{
    model::limits::MAX_BATCH_OPERATIONS,
    proto::{
        AcquireRequest, DecrStockRequest, LookupRequestRequest,
        stock_operation::Operation::{Decr, Lookup},
        stock_result,
    },
};
use serde_json::json;
use tokio::task::JoinSet;

use super::CappedSidecar;
use crate::{
    locks::client::build_exclusive,
    servers::Sandbox,
    stock::client::*,
    support::{
        Reason, TestEnvironment, assert_error, build_program_command, run, seconds, wait_until, with_timeout,
    },
};

const INITIAL_STOCK: i64 = 10_000_000;

async fn start_with_two_items(limit_mib: usize) -> (TestEnvironment, CappedSidecar, StockClient) {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = CappedSidecar::start(&environment, limit_mib).await;
    let client = StockClient::at(&sidecar);
    for stock_id in ["hat", "cap"] {
        client.set(build_set(stock_id, INITIAL_STOCK)).await.unwrap();
    }
    (environment, sidecar, client)
}

fn build_waiting_sale() -> DecrStockRequest {
    DecrStockRequest { wait: seconds(600), ..build_sale("hat", 1, "") }
}

async fn assert_batches_applied_within_limit(
    sidecar: &CappedSidecar,
    client: &StockClient,
    applied_count: usize,
) {
    assert!(applied_count > 0);
    assert_eq!(
        client.get_levels("hat").await.0,
        INITIAL_STOCK - (applied_count * MAX_BATCH_OPERATIONS) as i64
    );
    sidecar.wait_for_empty_class("bulk").await;
    sidecar.assert_peak_within_limit();
}

#[tokio::test]
async fn sales_behind_exclusive_holder_are_rejected_at_memory_limit_and_holder_continues() {
    const SALE_COUNT: usize = 20_000;
    let (environment, sidecar, client) = start_with_two_items(96).await;
    let reservation = build_reservation(build_sale("cap", 1, "expires"), seconds(2));
    client.reserve(reservation).await.unwrap();
    let lease = sidecar.acquire("stock:hat").await;
    let (mut sales, idle_kib) = (JoinSet::new(), sidecar.read_peak_kib());
    for client in std::iter::repeat_n(client.clone(), SALE_COUNT) {
        sales.spawn(async move { client.decr(build_waiting_sale()).await });
    }
    let first_result = with_timeout("a rejection", sales.join_next()).await.unwrap().unwrap();
    let error = assert_error(first_result, Reason::LimitReached).assert_mentions("--max-memory");
    assert_eq!(error.details["class"], "interactive");
    let sale_calls = "lockusher_calls_total{method=\"DecrStock\"}";
    wait_until("all sales", async || sidecar.get_metric(sale_calls).await == SALE_COUNT as f64).await;

    sidecar.assert_renewal_and_health_check_succeed(&lease).await;
    let lease_write = DecrStockRequest { lease_id: lease.lease_id.clone(), ..build_sale("hat", 1, "") };
    client.decr(lease_write.clone()).await.unwrap();
    client.apply_all(vec![Decr(lease_write); 2]).await;
    client.apply_all(vec![Decr(build_sale("cap", 1, "")); 200]).await;
    assert_eq!(client.list_all("", 10).await.len(), 2);
    wait_for_counter(environment.redis(), "cap", INITIAL_STOCK - 200).await;
    assert!(sidecar.release(&lease).await);

    let (sold, rejected): (Vec<_>, Vec<_>) = sales.join_all().await.into_iter().partition(Result::is_ok);
    rejected.into_iter().for_each(|result| drop(assert_error(result, Reason::LimitReached)));
    println!("{} sales waited in {} KiB", sold.len(), sidecar.read_peak_kib() - idle_kib);
    assert!(sold.len() > SALE_COUNT / 4, "{}", sold.len());
    assert_eq!(client.get_levels("hat").await.0, INITIAL_STOCK - 3 - sold.len() as i64);
    sidecar.wait_for_empty_class("interactive").await;
    sidecar.assert_peak_within_limit();
}

#[tokio::test]
async fn concurrent_batches_are_applied_whole_or_rejected_whole() {
    let (_environment, sidecar, client) = start_with_two_items(96).await;
    let lease = sidecar.acquire("stock:hat").await;
    let (mut batches, idle_kib) = (JoinSet::new(), sidecar.read_peak_kib());
    for client in std::iter::repeat_n(client.clone(), 60) {
        batches
            .spawn(async move { client.batch(vec![Decr(build_waiting_sale()); MAX_BATCH_OPERATIONS]).await });
    }
    // The class has capacity for two, which wait for the lock.
    while batches.len() > 2 {
        let result = with_timeout("a rejection", batches.join_next()).await.unwrap().unwrap();
        assert_eq!(assert_error(result.map(drop), Reason::LimitReached).details["class"], "bulk");
    }
    client.sell("cap", 1, "").await.unwrap();
    assert!(sidecar.release(&lease).await);
    let applied_count = batches.join_all().await.into_iter().flatten().count();
    println!("{applied_count} batches waited in {} KiB", sidecar.read_peak_kib() - idle_kib);
    assert_batches_applied_within_limit(&sidecar, &client, applied_count).await;
}

#[tokio::test]
async fn minimum_memory_fits_full_batch_and_rejects_larger_cost_with_remedy() {
    let (_environment, sidecar, client) = start_with_two_items(64).await;
    client.apply_all(vec![Decr(build_sale("hat", 1, "")); MAX_BATCH_OPERATIONS]).await;
    let carts = client.batch(vec![Decr(build_cart(&[("hat", 1); 9], "")); MAX_BATCH_OPERATIONS]).await;
    assert_error(carts.map(drop), Reason::LimitReached).assert_mentions("make the call smaller");
    sidecar.assert_peak_within_limit();
}

#[tokio::test]
async fn mix_of_waiters_and_batches_stays_within_memory_limit() {
    const WAITER_COUNT: usize = 15_000;
    let (_environment, sidecar, client) = start_with_two_items(96).await;
    let lease = sidecar.acquire("stock:hat").await;
    let (mut calls, idle_kib) = (JoinSet::new(), sidecar.read_peak_kib());
    let waiter = AcquireRequest { wait: seconds(600), ..build_exclusive("stock:hat") };
    for index in 0..WAITER_COUNT {
        let (client, mut locks, waiter) = (client.clone(), sidecar.locks(), waiter.clone());
        calls.spawn(async move { locks.acquire(waiter).await.map(drop) });
        if index % 500 == 0 {
            calls.spawn(async move { client.batch(vec![Decr(build_waiting_sale()); 1_000]).await.map(drop) });
        }
    }
    let acquire_calls = "lockusher_calls_total{method=\"Acquire\"}";
    wait_until("all waiters", async || sidecar.get_metric(acquire_calls).await > WAITER_COUNT as f64).await;
    for _ in 0..WAITER_COUNT / 4 {
        let result = with_timeout("a rejection", calls.join_next()).await.unwrap().unwrap();
        assert_error(result, Reason::LimitReached).assert_mentions("--max-memory");
    }
    let reserved_kib = sidecar.get_metric("lockusher_memory_reserved_bytes").await as usize >> 10;
    println!("{reserved_kib} KiB are reserved for {} KiB", sidecar.read_peak_kib() - idle_kib);
    sidecar.assert_renewal_and_health_check_succeed(&lease).await;
    client
        .decr(DecrStockRequest { lease_id: lease.lease_id.clone(), ..build_sale("hat", 1, "") })
        .await
        .unwrap();
    calls.shutdown().await;
    sidecar.wait_for_gauge("waiters", 0).await;
    assert!(sidecar.release(&lease).await);
    sidecar.wait_for_empty_class("interactive").await;
    sidecar.assert_peak_within_limit();
}

#[tokio::test]
async fn concurrent_json_batches_stay_within_memory_limit() {
    let (_environment, sidecar, client) = start_with_two_items(128).await;
    let operations =
        vec![json!({"decr": {"stock_id": "hat", "quantity": 1, "wait": "60s"}}); MAX_BATCH_OPERATIONS];
    let directory = Sandbox::new("batch").unwrap();
    let file = directory.write("batch.json", json!({"operations": operations}).to_string()).unwrap();
    let responses = join_all((0..8).map(async |_| {
        let mut curl = build_program_command("curl");
        curl.args(["--silent", "--noproxy", "*", "--json", &format!("@{}", file.display())]);
        curl.arg(format!("http://{}/lockusher.v1.StockService/BatchStock", sidecar.address));
        run(curl).await.expect_success()
    }));
    let applied_count = responses.await.iter().filter(|response| !response.contains("LIMIT_REACHED")).count();
    assert_batches_applied_within_limit(&sidecar, &client, applied_count).await;
}

#[tokio::test]
async fn lookups_of_large_cart_are_rejected_once_their_results_fill_memory() {
    let (environment, sidecar, client) = start_with_two_items(64).await;
    let stock_ids = Vec::from_iter((0..100).map(|id| id.to_string()));
    for stock_id in &stock_ids {
        set_counter(environment.redis(), stock_id, "9").await;
    }
    client
        .decr(build_cart(&Vec::from_iter(stock_ids.iter().map(|id| (id.as_str(), 1))), "order"))
        .await
        .unwrap();
    let lookup = LookupRequestRequest { stock_id: "0".into(), request_id: "order".into() };
    let results = client.batch(vec![Lookup(lookup); 1_000]).await.unwrap();
    assert!(matches!(&results[0], stock_result::Result::Lookup(found) if found.items.len() == 100));
    assert!(matches!(&results[999], stock_result::Result::Refusal(error) if error.reason == "LIMIT_REACHED"));
    sidecar.assert_peak_within_limit();
}
