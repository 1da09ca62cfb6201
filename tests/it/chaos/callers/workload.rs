//! The mix of callers. Each sleeps between its operations, to limit the CPU load.

use std::ops::Range;

use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::FuturesUnordered,
};

use super::caller::{Caller, create_probe_callers};
use crate::chaos::{deployment::SIDECAR_COUNT, run::ChaosRun};

/// Each must succeed before the first fault, so that a run can't pass vacuously.
pub const REQUIRED_OPERATIONS: [&str; 31] = [
    "lock: exclusive",
    "lock: shared",
    "lock: semaphore",
    "lock: multiple",
    "lock: try-once",
    "lock: Hold",
    "lock: renewal",
    "lock: renewal by Hold",
    "lock: re-entry",
    "lock: cancel",
    "lock: force-release",
    "lock: release",
    "lock: expiry",
    "stock: sale",
    "stock: sale with no request id",
    "stock: cart",
    "stock: replay",
    "stock: refund",
    "stock: refund racing its sale",
    "stock: reservation",
    "stock: confirmation",
    "stock: cancellation",
    "stock: expiry",
    "stock: restock",
    "stock: write-off",
    "stock: update, partial confirmation and partial refund",
    "stock: batch",
    "stock: recount",
    "stock: sold out",
    "stock: buyer at the limit",
    "lossy stock: sale",
];

/// Runs all callers until the shutdown, and lets each complete its current operation.
pub async fn run_callers(run: &ChaosRun) {
    let callers = FuturesUnordered::new();
    let add_caller =
        |home_sidecar,
         idle_millis: Range<u64>,
         run_operation: for<'a> fn(&'a mut Caller) -> LocalBoxFuture<'a, ()>| {
            let mut caller = Caller { run, home_sidecar, rng: run.create_rng(100 + callers.len() as u64) };
            callers.push(async move {
                while !run.shutdown.is_cancelled() {
                    run_operation(&mut caller).await;
                    caller.sleep_random(idle_millis.clone()).await;
                }
            });
        };
    for home_sidecar in 0..SIDECAR_COUNT {
        for _ in 0..4 {
            add_caller(home_sidecar, 0..150, |caller| caller.run_lock_operation().boxed_local());
        }
        for _ in 0..5 {
            add_caller(home_sidecar, 0..200, |caller| caller.run_stock_operation().boxed_local());
        }
        add_caller(home_sidecar, 20..50, |caller| caller.hold_long_with_renew().boxed_local());
        add_caller(home_sidecar, 20..50, |caller| caller.hold_long_with_stream().boxed_local());
        add_caller(home_sidecar, 500..2500, |caller| caller.recount_item().boxed_local());
    }
    callers.collect().await
}

/// Returns when every sidecar has granted the locks in use, which an orphaned node would prevent.
pub fn probe_locks(run: &ChaosRun) -> LocalBoxFuture<'_, ()> {
    join_all(create_probe_callers(run).map(Caller::probe_locks)).map(drop).boxed_local()
}

/// Returns when every sidecar has made a sale.
pub fn probe_sales(run: &ChaosRun) -> LocalBoxFuture<'_, ()> {
    join_all(create_probe_callers(run).map(Caller::probe_sales)).map(drop).boxed_local()
}
