//! Benchmarks lockusher and its alternatives on real servers. `scripts/bench` runs it.

mod chart;
mod delay_proxy;
mod environment;
mod import;
mod isolation;
mod measurements;
mod open_loop;
mod options;
mod overload;
#[path = "../peers/mod.rs"]
mod peers;
mod plan;
mod probes;
mod ratios;
mod results;
#[path = "../../tests/servers/mod.rs"]
mod servers;
mod shop;
mod shop_plan;
mod sidecar;
mod tables;

use std::{
    collections::{HashMap, hash_map::Entry},
    fs,
    time::Instant,
};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use lockusher::cli::bench::report::format_value;

use crate::{
    environment::BenchEnvironment,
    options::{Options, has_segments},
    peers::etcd::Etcd,
    plan::{Row, System, Topology},
    results::{Results, Run, Sample},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Case<'a> = (&'a Row, System);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag that `cargo bench` adds.
    if !std::env::args_os().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let options = Options::parse();
    if let Some(address) = options.serve_empty {
        return peers::baselines::serve_empty(address).await;
    }
    let rows = plan::build_rows();
    let all_cases = || rows.iter().flat_map(|row| row.systems.iter().map(move |&system| (row, system)));
    for filter in &options.filters {
        let is_known = all_cases().any(|(row, system)| has_segments(&row.case(system), filter));
        ensure!(is_known, "no case matches the filter {filter:?}; --list prints all cases");
    }
    let cases: Vec<Case> =
        all_cases().filter(|&(row, system)| options.is_case_selected(row, system)).collect();
    if options.list {
        cases.iter().for_each(|&(row, system)| println!("{:52}{}", row.case(system), row.title));
        return Ok(());
    }

    let mut results = Results::load(&options.out, all_cases().map(|(row, system)| row.case(system)))?;
    let result = if options.report { Ok(()) } else { run_cases(&options, &cases, &mut results).await };

    let charts = options.out.join("charts");
    fs::create_dir_all(&charts)?;
    for row in &rows {
        if let Some(svg) = chart::render_chart(row, &results) {
            fs::write(charts.join(format!("{}.svg", row.id.replace('/', "-"))), svg)?;
        }
    }
    let report = options.out.join("report.md");
    fs::write(&report, tables::render_report(&rows, &results))?;
    let mut selected_rows: Vec<_> = cases.iter().map(|case| case.0).collect();
    selected_rows.dedup_by_key(|row| &row.id);
    println!(
        "\n{}The full report is in {}",
        tables::render_sections(&selected_rows, &results),
        report.display()
    );
    result
}

/// Interleaves the rounds of each section, so that a drift in machine speed affects all its cases equally.
async fn run_cases(options: &Options, cases: &[Case<'_>], results: &mut Results) -> Result<()> {
    let (run, started) = (Run::describe(options)?, Instant::now());
    let mut environments = HashMap::new();
    let mut failed_cases = Vec::new();
    for section in cases.chunk_by(|a, b| a.0.section() == b.0.section()) {
        let round_count = section.iter().map(|case| options.get_round_count(case.0)).max().unwrap_or(0);
        for round in 0..round_count {
            for &(row, system) in section {
                let case = row.case(system);
                if round >= options.get_round_count(row) {
                    continue;
                }
                let environment = match environments.entry(row.servers) {
                    Entry::Occupied(environment) => environment.into_mut(),
                    Entry::Vacant(entry) => {
                        eprintln!("starting the servers, and warming up");
                        let cases_on_servers = cases.iter().filter(|other| other.0.servers == row.servers);
                        let systems: Vec<_> = cases_on_servers.map(|other| other.1).collect();
                        entry.insert(BenchEnvironment::start(row.servers, &systems, options).await?)
                    }
                };
                eprint!("{:4} s  {case:52}", started.elapsed().as_secs());
                match environment.run_case(row, system).await.and_then(reject_violation) {
                    Ok(sample) => {
                        eprintln!("{}", format_summary(&sample));
                        results.add(&case, get_label(system)?, &run, sample)?;
                    }
                    Err(error) => {
                        eprintln!("FAILED: {error:#}");
                        failed_cases.push(case);
                    }
                }
                environment.clear().await?;
            }
        }
        environments.remove(&Topology::Replicated);
    }
    failed_cases.iter().try_for_each(|case| results.remove(case))?;
    ensure!(failed_cases.is_empty(), "these cases failed, and have no results: {}", failed_cases.join(", "));
    Ok(())
}

fn reject_violation(sample: Sample) -> Result<Sample> {
    match sample.report.as_ref().and_then(|report| report.outcome.violation.as_ref()) {
        Some(violation) => bail!("the check failed: {violation}"),
        None => Ok(sample),
    }
}

fn format_summary(sample: &Sample) -> String {
    let Some(report) = &sample.report else { return "done".into() };
    let failures = report.outcome.first_failure.as_ref();
    let failures =
        failures.map_or(String::new(), |first| format!("; {} failures: {first}", report.outcome.failures));
    format!("{:>9} a second, p99 {} ms{failures}", format_value(report.rate), format_value(report.p99_ms))
}

fn get_label(system: System) -> Result<String> {
    let [name, ..] = system.describe();
    Ok(if system == System::Etcd { format!("{name} {}", Etcd::version()?) } else { name.into() })
}
