//! Sales of one item on the lossy Redis, with a recount after each `STOCK_ROLLED_BACK`.

use lockusher::{
    model::Reason,
    proto::{DecrStockRequest, SetStockRequest},
};
use tokio::time::{sleep, timeout};
use tonic::{Response, Status};

use super::caller::{CALL_TIMEOUT, CallResult, is_retryable};
use crate::{
    chaos::{
        deployment::{BUSY_SIDECAR, IDLE_SIDECAR},
        history::{LossySale, LossySaleResult},
        random::random_millis,
        run::ChaosRun,
    },
    support::{get_reason, millis, wait_until},
};

const STOCK_ID: &str = "lossy-item";
const INITIAL_COUNT: i64 = 1_000_000_000;

/// Sells through both sidecars until the shutdown.
pub async fn run_lossy_callers(run: &ChaosRun) {
    let busy_caller = async {
        let mut rng = run.create_rng(20);
        while !run.shutdown.is_cancelled() {
            try_sell(run, BUSY_SIDECAR).await;
            sleep(random_millis(&mut rng, 20..100)).await;
        }
    };
    let idle_caller = async {
        let mut rng = run.create_rng(21);
        loop {
            tokio::select! {
                () = sleep(random_millis(&mut rng, 3000..9000)) => {}
                // It usually has no lost write, so it must not sell before the other's checkpoint is verified.
                () = run.lossy_redis_restarted.notified() => {}
                () = run.shutdown.cancelled() => break,
            }
            while !run.shutdown.is_cancelled() && !try_sell(run, IDLE_SIDECAR).await {
                sleep(random_millis(&mut rng, 20..40)).await;
            }
        }
    };
    tokio::join!(busy_caller, idle_caller);
}

/// Returns when both sidecars have made a sale.
pub async fn probe_lossy_sales(run: &ChaosRun) {
    let mut rng = run.create_rng(22);
    for sidecar in [IDLE_SIDECAR, BUSY_SIDECAR] {
        while !try_sell(run, sidecar).await {
            sleep(random_millis(&mut rng, 20..40)).await;
        }
    }
}

/// Sets the item to its initial count minus the acknowledged sales, unless `generation` is already outdated.
pub async fn set_lossy_stock(run: &ChaosRun, sidecar: usize, generation: usize) {
    let mut current_generation = run.lossy_generation.write().await;
    if *current_generation != generation {
        return;
    }
    let sold_count = run.borrow_history().lossy_sales.iter().filter(|sale| sale.is_sold()).count();
    let request = SetStockRequest {
        stock_id: STOCK_ID.into(),
        quantity: INITIAL_COUNT - sold_count as i64,
        request_id: format!("count-{generation}"),
        overwrite: true,
        ..Default::default()
    };
    let mut client = run.deployment.lossy_pods[sidecar].sidecar.stock();
    wait_until("SetStock on the lossy Redis to succeed", async || {
        await_response(run, client.set_stock(request.clone())).await.is_ok()
    })
    .await;
    *current_generation += 1;
    run.count_operation("lossy stock: count");
}

/// Sends one sale without retries, and returns whether it was acknowledged.
async fn try_sell(run: &ChaosRun, sidecar: usize) -> bool {
    let generation_guard = run.lossy_generation.read().await;
    let (generation, sent_at) = (*generation_guard, run.now());
    let request = DecrStockRequest {
        stock_id: STOCK_ID.into(),
        quantity: 1,
        request_id: format!("sale-{sidecar}-{}", sent_at.as_nanos()),
        wait: millis(2000),
        ..Default::default()
    };
    let mut client = run.deployment.lossy_pods[sidecar].sidecar.stock();
    let result = match await_response(run, client.decr_stock(request)).await {
        Ok(response) => LossySaleResult::Sold { remaining: response.remaining() },
        Err(Some(Reason::StockRolledBack)) => LossySaleResult::RolledBack,
        Err(_) => return false,
    };
    let sale = LossySale { sidecar, generation, sent_at, completed_at: run.now(), result };
    let is_sold = sale.is_sold();
    run.borrow_history().lossy_sales.push(sale);
    drop(generation_guard);
    if is_sold {
        run.count_operation("lossy stock: sale");
    } else {
        set_lossy_stock(run, sidecar, generation).await;
    }
    is_sold
}

async fn await_response<T>(
    run: &ChaosRun,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> CallResult<T> {
    let result = timeout(CALL_TIMEOUT, call).await.map_err(|_| None)?;
    result.map(Response::into_inner).map_err(|status| {
        let reason = get_reason(&status);
        if !is_retryable(reason) && reason != Some(Reason::StockRolledBack) {
            run.record_invalid_response(format!("a valid request to the lossy Redis was rejected: {status}"));
        }
        reason
    })
}
