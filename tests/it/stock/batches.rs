//! The batch RPC.

use std::{assert_matches, time::Duration};

use lockusher::{
    model::limits::{MAX_BATCH_OPERATIONS, MAX_CACHED_LEASES, MAX_ID_BYTES, MAX_PENDING_LOCK_REQUESTS},
    proto::{stock_operation::Operation, stock_result::Result as OperationResult, *},
};

use super::client::*;
use crate::{
    servers::{Direction, Fault},
    support::{Reason, TestEnvironment, assert_error, millis},
};

#[tokio::test]
async fn results_keep_operation_order_and_reads_run_last() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 3)]).await;
    let get = |item: &str| Operation::Get(GetStockRequest { stock_id: item.into() });
    let buy = |quantity| Operation::Decr(build_sale("hat", quantity, ""));
    let results = client
        .batch([get("cap"), buy(2), get("hat"), buy(9), Operation::Set(build_set("cap", 7))])
        .await
        .unwrap();
    let [
        OperationResult::Get(cap),
        OperationResult::Decr(sold),
        OperationResult::Get(hat),
        OperationResult::Refusal(short),
        OperationResult::Set(_),
    ] = &results[..]
    else {
        panic!("{results:?}")
    };
    assert_eq!((cap.remaining(), sold.remaining(), hat.remaining(), &*hat.lock_name), (7, 1, 1, "stock:hat"));
    assert_eq!((short.code, &*short.reason), (tonic::Code::FailedPrecondition.into(), "INSUFFICIENT_STOCK"));
}

#[tokio::test]
async fn empty_or_oversized_batch_is_rejected() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 3)]).await;
    for size in [0, MAX_BATCH_OPERATIONS + 1] {
        let outcome = client.batch(vec![Operation::Decr(build_sale("hat", 1, "")); size]).await;
        assert_error(outcome, Reason::InvalidArgument).assert_mentions("operations");
    }
    let unset = BatchStockRequest { operations: vec![StockOperation::default()] };
    let results = client.0.clone().batch_stock(unset).await.unwrap().into_inner().results;
    assert_matches!(&results[0].result, Some(OperationResult::Refusal(error)) if error.reason == "INVALID_ARGUMENT");
    assert_eq!(client.get_levels("hat").await.0, 3);
}

#[tokio::test]
async fn batch_exceeding_lease_cache_or_path_budget_completes() {
    let (environment, _sidecar, client) = start_with_stock(&[]).await;
    let short = (0..3 * MAX_CACHED_LEASES).map(|number| number.to_string());
    let long = (0..MAX_CACHED_LEASES).map(|number| format!("{number:/>MAX_ID_BYTES$}"));
    for ids in [Vec::from_iter(short), Vec::from_iter(long)] {
        client.apply_all(ids.iter().map(|id| Operation::Set(build_set(id, 1)))).await;
        client.apply_all(ids.iter().map(|id| Operation::Decr(build_sale(id, 1, "a")))).await;
    }
    let items = client.list_all("", 1000).await;
    assert_eq!(items.iter().filter(|item| item.remaining == Some(0)).count(), 4 * MAX_CACHED_LEASES);
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn sale_that_times_out_in_admission_queue_is_rejected_before_requesting_lock() {
    let environment = TestEnvironment::with_redis().await;
    let proxy = environment.zookeeper_proxy().await;
    let sidecar = environment
        .sidecar_builder()
        .flag("--zk", proxy.address())
        .flag("--session-timeout", "20m")
        .start()
        .await;
    let client = StockClient::at(&sidecar);
    proxy.inject(Fault::Hold(Direction::Responses));
    let earlier_operations =
        (0..MAX_PENDING_LOCK_REQUESTS).map(|number| Operation::Set(build_set(&number.to_string(), 1)));
    let try_once = Operation::Decr(DecrStockRequest { wait: millis(0), ..build_sale("hat", 1, "") });
    let (results, ()) = tokio::join!(client.batch(earlier_operations.chain([try_once])), async {
        // Bulk work has a quarter of the limit for waiting requests, and as much for try-once requests.
        sidecar.wait_for_gauge("waiters", MAX_PENDING_LOCK_REQUESTS / 2).await;
        tokio::time::sleep(Duration::from_millis(2_200)).await;
        proxy.heal();
    });
    let mut results = results.unwrap();
    let last = results.pop();
    assert_matches!(&last, Some(OperationResult::Refusal(error)) if error.reason == "LIMIT_REACHED");
    assert!(results.iter().all(|result| matches!(result, OperationResult::Set(_))));
}
