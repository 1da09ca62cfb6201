//! Runs the rounds of faults, and measures the recovery from each.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{
    callers::{REQUIRED_OPERATIONS, probe_locks, probe_lossy_sales, probe_sales, probe_waiters},
    history::FaultRound,
    random::random_millis,
    run::ChaosRun,
    schedule::{FaultSchedule, InjectedFault},
};
use crate::support::{TEST_TIMEOUT, wait_until};

/// Starts rounds for `duration`, or until a stall or an invalid response, and then stops the callers.
pub async fn run_fault_rounds(run: &ChaosRun, duration: Duration) {
    wait_for_required_operations(run).await;
    let (mut schedule, mut rng) = (FaultSchedule::new(run.create_rng(0)), run.create_rng(1));
    let deadline = run.now() + duration;
    while run.now() < deadline {
        let round = run_round(run, schedule.generate_round()).await;
        println!("{round}");
        let is_stalled = round.is_stalled();
        run.borrow_history().rounds.push(round);
        if is_stalled || !run.borrow_history().invalid_responses.is_empty() {
            break;
        }
        sleep(random_millis(&mut rng, 200..1500)).await;
    }
    run.shutdown.cancel();
}

async fn wait_for_required_operations(run: &ChaosRun) {
    let list_missing = || {
        let counts = &run.borrow_history().operation_counts;
        Vec::from_iter(REQUIRED_OPERATIONS.iter().filter(|kind| !counts.contains_key(*kind)))
    };
    let warm_up = wait_until("every kind of operation to succeed", async || list_missing().is_empty());
    assert!(
        timeout(TEST_TIMEOUT - Duration::from_secs(1), warm_up).await.is_ok(),
        "these operations never succeeded before the first fault: {:?}; first invalid response: {:?}",
        list_missing(),
        run.borrow_history().invalid_responses.first()
    );
}

async fn run_round(run: &ChaosRun, faults: Vec<InjectedFault>) -> FaultRound {
    let started_at = run.now();
    run.is_injecting_faults.set(true);
    join_all(faults.iter().map(|fault| fault.inject(run))).await;
    run.is_injecting_faults.set(false);
    let healed_at = run.now();
    let (lock_recovery, sale_recovery, lossy_sale_recovery, recovered_at) = tokio::join!(
        measure_probe(run, probe_locks(run)),
        measure_probe(run, probe_sales(run)),
        measure_probe(run, probe_lossy_sales(run)),
        async {
            run.deployment.wait_until_healthy().await;
            run.now()
        }
    );
    let waiter_recovery = measure_probe(run, probe_waiters(run, healed_at)).await;
    let lock_recovery = waiter_recovery.and(lock_recovery);
    FaultRound {
        faults,
        started_at,
        healed_at,
        recovered_at,
        lock_recovery,
        sale_recovery,
        lossy_sale_recovery,
    }
}

/// Returns the duration of `probe`, or `None` on a timeout.
async fn measure_probe(run: &ChaosRun, probe: impl Future<Output = ()>) -> Option<Duration> {
    let started_at = run.now();
    timeout(TEST_TIMEOUT, probe).await.ok().map(|()| run.now() - started_at)
}
