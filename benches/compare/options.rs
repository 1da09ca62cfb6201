//! The benchmark's command-line options.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Parser;
use lockusher::cli::bench::driver::RunControl;

use crate::plan::{Probe, Row, System};

/// Benchmarks lockusher and its alternatives sequentially, and writes report.md, charts/ and raw/.
///
/// A case is SECTION/ROW/SYSTEM. The sections are targets, features, calls, topologies, interfaces, scale,
/// classic, isolation and shop. Cases that are not run keep their stored results.
///
/// ZOOKEEPER_HOME, CURATOR_CLASS_PATH and REDIS_SERVER select other versions than the installed packages.
#[derive(Clone, Parser)]
#[command(bin_name = "scripts/bench")]
pub struct Options {
    /// Run only the cases whose id contains these segments, such as `targets`, `hot-lock` or
    /// `targets/sale/lockusher`
    pub filters: Vec<String>,
    /// Run only these systems, such as `lockusher`
    #[arg(long, value_name = "SYSTEM", value_delimiter = ',')]
    only: Vec<System>,
    /// The lockusher binary to measure [default: the one built from this source tree]
    #[arg(long, value_name = "FILE", value_parser = parse_binary_path)]
    pub sidecar: Option<PathBuf>,
    /// A second lockusher binary, which runs each row as the system `baseline`
    #[arg(long, value_name = "FILE", value_parser = parse_binary_path)]
    pub baseline: Option<PathBuf>,
    /// Number of sidecars in shop/fleet
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(1..))]
    pub fleet_size: u16,
    /// Number of rounds of shop/fleet, which ignores --rounds because it starts slowly. 0 skips it
    #[arg(long, default_value = "1")]
    fleet_rounds: u16,
    /// Number of rounds for each case [default: 3 for the main comparisons, otherwise 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Measured duration of each round. An unmeasured warm-up of a third of it runs first
    #[arg(long, default_value = "3", value_parser = parse_seconds)]
    pub seconds: Duration,
    /// Duration of the JVM warm-up before the first round
    #[arg(long, value_name = "SECONDS", default_value = "12", value_parser = parse_seconds)]
    pub warm_up: Duration,
    /// Divide the counts of the scale and classic sections by this, for a quick trial
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u16).range(1..=500))]
    shrink: u16,
    /// Output directory
    #[arg(long, value_name = "DIRECTORY", default_value = "target/bench")]
    pub out: PathBuf,
    /// List the cases without running them
    #[arg(long)]
    pub list: bool,
    /// Write the report from stored results without running any case
    #[arg(long)]
    pub report: bool,
    #[arg(long, hide = true)]
    bench: bool,
    #[arg(long, hide = true)]
    pub serve_empty: Option<SocketAddr>,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim().parse()?)?)
}

fn parse_binary_path(text: &str) -> Result<PathBuf> {
    let path = std::path::absolute(text)?;
    ensure!(path.is_file(), "{} is not a file", path.display());
    Ok(path)
}

impl Options {
    pub fn get_round_count(&self, row: &Row) -> u16 {
        match row.probe {
            Some(Probe::Fleet) => self.fleet_rounds,
            _ => self.rounds.unwrap_or(if row.is_repeated { 3 } else { 1 }),
        }
    }

    pub fn build_run_control(&self) -> RunControl {
        RunControl { warmup: self.seconds / 3, duration: self.seconds, ..RunControl::default() }
    }

    pub fn scale_count(&self, count: usize) -> usize {
        count / usize::from(self.shrink)
    }

    pub fn is_case_selected(&self, row: &Row, system: System) -> bool {
        (self.filters.is_empty() || self.filters.iter().any(|filter| has_segments(&row.case(system), filter)))
            && (self.only.is_empty() || self.only.contains(&system))
            && (system != System::Baseline || self.baseline.is_some() || self.report)
    }
}

pub fn has_segments(case: &str, segments: &str) -> bool {
    format!("/{case}/").contains(&format!("/{}/", segments.trim_matches('/')))
}
