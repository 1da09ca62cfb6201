//! Prints the statistics of a run.

use std::{collections::BTreeMap, time::Duration};

use super::{
    check::{MIN_MEMORY_CHECK_DURATION, get_median, get_memory_trend},
    deployment::{LONG_LIVED_SIDECAR, SESSION_TIMEOUT},
    history::{FaultRound, History, Outcome},
};

const MEMORY_ROWS: usize = 15;

pub fn print_report(history: &History, check_duration: Duration) {
    println!(
        "\nThree sidecars with {SESSION_TIMEOUT:?} sessions, and three ZooKeeper servers under a chroot."
    );
    println!("Redis: three Sentinels, a primary, one replica that confirms each write, appendfsync always.");
    println!("Lossy Redis: no AOF and no WAIT, with one busy and one idle sidecar.");
    let mut faults = BTreeMap::new();
    for fault in history.rounds.iter().flat_map(|round| &round.faults) {
        *faults.entry(fault.kind.into()).or_default() += 1;
    }
    print_counts("Faults", &faults);
    print_counts("Operations", &history.operation_counts);
    print_counts("Errors and calls without a response", &history.failure_counts);

    println!("\nRecovery: from the end of each of {} rounds, until", history.rounds.len());
    print_recovery_times(history, "every sidecar has granted locks", |round| round.lock_recovery);
    print_recovery_times(history, "every sidecar has made a sale", |round| round.sale_recovery);
    print_recovery_times(history, "the lossy Redis has resumed sales", |round| round.lossy_sale_recovery);
    print_recovery_times(history, "every server has rejoined its group", |round| {
        Some(round.recovered_at - round.healed_at)
    });

    println!("\nResident MiB of each sidecar (sidecar {LONG_LIVED_SIDECAR} is never restarted)");
    let format_mebibytes = |bytes: u64| format!("{:.1}", bytes as f64 / f64::from(1 << 20));
    for (sampled_at, resident) in
        history.memory_samples.iter().step_by(history.memory_samples.len().div_ceil(MEMORY_ROWS).max(1))
    {
        let columns = resident.map(|bytes| format!("{:>8}", bytes.map_or("down".into(), format_mebibytes)));
        println!("{:>8} s{}", sampled_at.as_secs(), columns.concat());
    }
    match get_memory_trend(history).map(|(early, late)| (format_mebibytes(early), format_mebibytes(late))) {
        Some((early, late)) => println!("  Median: {early} in the second quarter, {late} in the last"),
        None => println!("  Growth is checked only in a run of {MIN_MEMORY_CHECK_DURATION:?} or more"),
    }

    let unknown_count = history.orders.iter().filter(|order| order.outcome == Outcome::Unknown).count();
    println!(
        "\nChecked {} grants, {} orders ({unknown_count} with an unknown outcome) and {} log entries in {check_duration:.1?}",
        history.lease_intervals.len(),
        history.orders.len(),
        history.log.len()
    );
    let sale_count = history.lossy_sales.iter().filter(|sale| sale.is_sold()).count();
    let restarts = &history.lossy_restarts;
    println!(
        "Lossy Redis: {sale_count} sales, {} STOCK_ROLLED_BACK errors, {} restarts and failovers, of which {} lost \
         writes and {} followed an exit without a saved checkpoint",
        history.lossy_sales.len() - sale_count,
        restarts.len(),
        restarts.iter().filter(|restart| restart.loses_writes_after.is_some()).count(),
        restarts.iter().filter(|restart| restart.unsaved_sidecar.is_some()).count()
    );
}

fn print_counts(title: &str, counts: &BTreeMap<&'static str, u64>) {
    println!("\n{title}: {}", counts.values().sum::<u64>());
    counts.iter().for_each(|(kind, count)| println!("{count:>10}  {kind}"));
}

fn print_recovery_times(history: &History, label: &str, get_time: impl Fn(&FaultRound) -> Option<Duration>) {
    let times = || history.rounds.iter().filter_map(&get_time);
    if let Some((median, max)) = get_median(times()).zip(times().max()) {
        println!("  {label:<36} median {median:>8.2?}, max {max:>8.2?}");
    }
}
