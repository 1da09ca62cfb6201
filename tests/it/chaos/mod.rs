//! The chaos run, under load and random faults: a ZooKeeper ensemble, a durable Redis under Sentinel with three
//! sidecars, and a lossy Redis with two.
//!
//! The callers record their responses in a [`history::History`], in which [`check`] finds violations of the
//! guarantees. `scripts/chaos` runs the same test for longer.

mod callers;
mod check;
mod deployment;
mod durable_redis;
mod history;
mod injector;
mod lossy_redis;
mod random;
mod report;
mod rounds;
mod run;
mod sale_log;
mod schedule;

use std::{
    env,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use self::{deployment::BUSY_SIDECAR, run::ChaosRun, sale_log::SaleLogConsumer};

const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_PRINTED_VIOLATIONS: usize = 30;

#[tokio::test]
async fn every_guarantee_holds_under_random_faults() {
    let duration = env::var("CHAOS_DURATION").unwrap_or("20s".into());
    let duration =
        humantime::parse_duration(duration.trim()).expect("CHAOS_DURATION must be a duration such as 90s");
    let seed = env::var("CHAOS_SEED").map(|seed| seed.trim().parse().expect("CHAOS_SEED must be an integer"));
    let seed = seed.unwrap_or_else(|_| rand::random::<u16>().into());
    println!("Chaos for {}, with seed {seed}", humantime::format_duration(duration));

    let run = ChaosRun::start(seed).await;
    let log_consumer = SaleLogConsumer::start(&run, callers::create_items(&run).await).await;
    callers::set_lossy_stock(&run, BUSY_SIDECAR, 0).await;
    let scenario = async {
        tokio::join!(
            callers::run_callers(&run),
            callers::run_lossy_callers(&run),
            rounds::run_fault_rounds(&run, duration)
        );
        callers::record_final_items(&run).await;
        log_consumer.wait_until_consumed().await;
        let znodes = run.deployment.list_orphaned_znodes().await;
        run.borrow_history().orphaned_znodes = znodes;
    };
    tokio::select! {
        () = scenario => {}
        () = log_consumer.consume_forever() => {}
        () = sample_memory_forever(&run) => {}
    }

    let (history, check_started_at) = (run.borrow_history(), Instant::now());
    let violations = check::find_violations(&history);
    report::print_report(&history, check_started_at.elapsed());
    violations.iter().take(MAX_PRINTED_VIOLATIONS).for_each(|violation| println!("VIOLATION: {violation}"));
    assert!(violations.is_empty(), "{} violations, with seed {seed}", violations.len());
    println!("No violation, with seed {seed}");
}

async fn sample_memory_forever(run: &ChaosRun) {
    loop {
        let resident_bytes = run.deployment.pods.each_ref().map(|pod| pod.sidecar.resident_bytes().ok());
        run.borrow_history().memory_samples.push((run.now(), resident_bytes));
        sleep(MEMORY_SAMPLE_INTERVAL).await;
    }
}
