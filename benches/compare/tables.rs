//! Renders the results as Markdown.

use std::collections::BTreeSet;

use lockusher::cli::bench::report::format_value;
use strum::IntoEnumIterator;

use crate::{
    measurements::Summary,
    plan::{Row, System},
    ratios::format_ratio_lines,
    results::{CaseResult, Results},
};

const METHOD: &str = "Callers run in a closed loop, on the same machine as the servers. ZooKeeper and etcd \
fsync; Redis persistence is off. Values are medians over the rounds. A lock operation is one acquire and one \
release. A batch counts each sale, and its latency is that of the whole batch. The slowest caller's share is \
100% when all callers complete the same number of operations. MB is the sidecar's peak resident memory. \
The client `tonic` is the generated one, and `h2` is a minimal gRPC client that uses less CPU.";

/// Renders the rows that have results, a description of each system, and the list of runs.
pub fn render_report(rows: &[Row], results: &Results) -> String {
    let systems = System::iter().map(|system| system.describe().map(String::from));
    let runs: BTreeSet<_> = results.records.values().map(|record| &record.run).collect();
    let runs =
        runs.iter().map(|run| [&run.started, &run.commit, &run.machine, &run.versions].map(String::clone));
    format!(
        "# Benchmark\n\n{METHOD}\n\n{}## systems\n\n{}## runs\n\n{}",
        render_sections(&rows.iter().collect::<Vec<_>>(), results),
        render_table(["system", "configuration", "guarantees"], systems),
        render_table(["started", "commit", "machine", "servers"], runs),
    )
}

pub fn render_sections(rows: &[&Row], results: &Results) -> String {
    let section = |rows: &[&Row]| {
        let tables = render_table(
            [
                "workload",
                "system",
                "client",
                "operations/s",
                "range",
                "p50 ms",
                "p99 ms",
                "slowest caller",
                "failures",
                "MB",
            ],
            rows.iter().flat_map(|row| format_throughput_lines(row, results)),
        ) + &render_table(
            ["workload", "system", "client", "measurement", "value", "range"],
            rows.iter().flat_map(|row| format_measurement_lines(row, results)),
        ) + &render_table(
            ["workload", "ratio", "value"],
            rows.iter().flat_map(|row| format_ratio_lines(row, results)),
        );
        if tables.is_empty() { tables } else { format!("## {}\n\n{tables}", rows[0].section()) }
    };
    rows.chunk_by(|a, b| a.section() == b.section()).map(section).collect()
}

fn format_throughput_lines(row: &Row, results: &Results) -> Vec<[String; 10]> {
    let records =
        row.systems.iter().filter_map(|&system| Some((system, results.records.get(&row.case(system))?)));
    let line = |(index, (system, record)): (usize, (System, &CaseResult))| {
        let rate = record.summarize(|report| report.rate)?;
        Some([
            if index == 0 { row.title.clone() } else { String::new() },
            record.label.clone(),
            row.describe_client(system).into(),
            format_value(rate.median),
            format_range(rate, record),
            format_value(record.summarize(|report| report.p50_ms)?.median),
            format_value(record.summarize(|report| report.p99_ms)?.median),
            format!("{:.0}%", record.summarize(|report| report.slowest_share)?.median * 100.0),
            record.reports().map(|report| report.outcome.failures).sum::<u64>().to_string(),
            record.resident_mb().map_or(String::new(), |memory| format_value(memory.max)),
        ])
    };
    records.enumerate().filter_map(line).collect()
}

fn format_measurement_lines(row: &Row, results: &Results) -> Vec<[String; 6]> {
    let mut lines = Vec::new();
    for &system in &row.systems {
        let Some(record) = results.records.get(&row.case(system)) else { continue };
        let mut names = BTreeSet::new();
        for measurement in record.measurements().filter(|measurement| names.insert(&measurement.name)) {
            let Some(values) = record.summarize_measurement(&measurement.name) else { continue };
            lines.push([
                if lines.is_empty() { row.title.clone() } else { String::new() },
                record.label.clone(),
                row.describe_client(system).into(),
                measurement.name.clone(),
                format!("{} {}", format_measurement(values.median), measurement.unit),
                format_range(values, record),
            ]);
        }
    }
    lines
}

/// Formats a count without decimals.
fn format_measurement(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 100.0 { value.to_string() } else { format_value(value) }
}

fn format_range(summary: Summary, record: &CaseResult) -> String {
    match record.samples.len() {
        1 => "one round".into(),
        _ => format!("{} to {}", format_value(summary.min), format_value(summary.max)),
    }
}

/// Renders a table with padded columns, for terminals. Returns an empty string if `lines` is empty.
fn render_table<const N: usize>(header: [&str; N], lines: impl Iterator<Item = [String; N]>) -> String {
    let mut lines: Vec<_> = [header.map(String::from)].into_iter().chain(lines).collect();
    if lines.len() == 1 {
        return String::new();
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).fold(3, usize::max)
    });
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |cells: &[String; N]| {
        cells.iter().zip(widths).map(|(cell, width)| format!("| {cell:width$} ")).collect::<String>() + "|\n"
    };
    lines.iter().map(line).collect::<String>() + "\n"
}
