//! The script's fast path for plain sales has the same effect as its general path, which the sale log forces.

use lockusher::proto::{
    BatchStockRequest, DecrStockRequest, ReserveStockRequest, SetStockRequest, StockOperation,
    stock_operation::Operation,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::support::TestEnvironment;

const ITEM_COUNT: u32 = 20;

fn generate_batch(rng: &mut StdRng) -> Vec<Operation> {
    let stock_id = |rng: &mut StdRng| rng.random_range(0..ITEM_COUNT).to_string();
    // Ids repeat now and then, so that some sales are replays and some conflict.
    let request_id = |rng: &mut StdRng| match rng.random_range(0..200) {
        0..20 => String::new(),
        number => number.to_string(),
    };
    let (id, quantity) = (stock_id(rng), rng.random_range(1..4));
    match rng.random_range(0..10) {
        0 => {
            let (quantity, basis) = (rng.random_range(0..20), rng.random_range(1..3));
            let request =
                SetStockRequest { stock_id: id, quantity, basis, overwrite: true, ..Default::default() };
            vec![Operation::Set(request)]
        }
        1 => {
            let request_id = rng.random_range(20..200).to_string();
            vec![Operation::Reserve(ReserveStockRequest {
                stock_id: id,
                quantity,
                request_id,
                ..Default::default()
            })]
        }
        _ => Vec::from_iter((0..rng.random_range(1..6)).map(|_| {
            let (stock_id, request_id) = (stock_id(rng), request_id(rng));
            Operation::Decr(DecrStockRequest { stock_id, quantity, request_id, ..Default::default() })
        })),
    }
}

/// Returns the result of every sale, and the final counters, metadata and request ids.
async fn run_batches(flags: &[&str]) -> Vec<String> {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.sidecar_builder().flag("--stock-lock", "none").args(flags).start().await;
    let (mut rng, mut observations) = (StdRng::seed_from_u64(1), Vec::new());
    for _ in 0..1_000 {
        let operations = generate_batch(&mut rng);
        let is_sale = matches!(operations[0], Operation::Decr(_));
        let operations =
            operations.into_iter().map(|operation| StockOperation { operation: Some(operation) });
        let response =
            sidecar.stock().batch_stock(BatchStockRequest { operations: operations.collect() }).await;
        for result in response.unwrap().into_inner().results.into_iter().filter(|_| is_sale) {
            observations.push(match result.result.unwrap() {
                lockusher::proto::stock_result::Result::Refusal(error) => error.message,
                sale => format!("{sale:?}"),
            });
        }
    }
    let redis = environment.redis();
    for id in 0..ITEM_COUNT {
        let keys = [format!("stock:{id}"), format!("lockusher.v1:item:stock:{id}")];
        let values: Vec<Option<Vec<u8>>> = redis.query(&["MGET", &keys[0], &keys[1]]).await.unwrap();
        let mut request_ids: Vec<String> =
            redis.query(&["HKEYS", &format!("lockusher.v1:requests:stock:{id}")]).await.unwrap();
        request_ids.sort();
        let rotation: Option<f64> =
            redis.query(&["ZSCORE", "lockusher.v1:chores:stock:", &format!("item:{id}")]).await.unwrap();
        observations.push(format!("{id}: {values:?} {request_ids:?} {}", rotation.is_some()));
    }
    let used_fast_path = redis.get_info_field("cmdstat_decrby").await.is_some();
    assert_eq!(used_fast_path, flags.is_empty());
    observations
}

#[tokio::test]
async fn fast_path_and_general_path_give_the_same_results_and_stored_data() {
    let (fast, general) = tokio::join!(run_batches(&[]), run_batches(&["--stock-log"]));
    assert_eq!(fast.len(), general.len());
    fast.iter().zip(&general).for_each(|(fast, general)| assert_eq!(fast, general));
    for outcome in ["replayed: false", "replayed: true", "nothing was", "use a new request_id"] {
        assert!(fast.iter().any(|observation| observation.contains(outcome)), "no {outcome}");
    }
}
