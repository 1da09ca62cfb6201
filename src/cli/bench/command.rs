//! `lockusher bench`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use tabwriter::TabWriter;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    cli::{
        bench::{
            driver::RunControl,
            report::{Report, format_value},
            runner::run_workload,
            workload::WorkloadSpec,
        },
        output,
    },
    client::{Address, Connector},
    config::parse_duration,
};

const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
#[command(after_help = "\
A run uses unique lock and item names, verifies its result and deletes its items. It puts real load on the \
sidecar's ZooKeeper and Redis, and its sales appear in the sale log. The exit code is 1 if a call or the \
verification fails.

Examples:
  lockusher bench sale
  lockusher bench lock --items each --callers 1000 --duration 10s
  lockusher bench cart --size 100 --json")]
pub struct Args {
    #[command(flatten)]
    spec: WorkloadSpec,
    /// Duration of the measurement
    #[arg(long, short, default_value = "5s", value_parser = parse_run_duration)]
    duration: Duration,
    /// Duration of the unmeasured warm-up
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = parse_run_duration)]
    warmup: Duration,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connector: Connector,
    /// An additional sidecar on the same servers, to distribute the callers over. Repeatable or
    /// comma-separated
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', help_heading = "Connection")]
    also: Vec<Address>,
}

fn parse_run_duration(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|&duration| duration <= MAX_DURATION)
        .ok_or_else(|| "must be at most 24h".into())
}

pub async fn run(args: Args) -> Result<()> {
    if args.duration.is_zero() {
        bail!("--duration must be more than 0");
    }
    let additional_sidecars =
        args.also.iter().map(|address| Connector { address: address.clone(), ..args.connector.clone() });
    let sidecars: Vec<_> = [args.connector.clone()].into_iter().chain(additional_sidecars).collect();
    let control = RunControl { warmup: args.warmup, duration: args.duration, ..RunControl::default() };

    let bar = ProgressBar::new(args.duration.as_millis() as u64)
        .with_style(ProgressStyle::with_template("{spinner} {bar:30} {msg}")?);
    let result = tokio::select! {
        // Polled first, so that the signal handlers are installed before any item is created.
        biased;
        Err(error) = stop_on_signal(&control) => Err(error),
        () = show_progress(&bar, &control) => unreachable!("show_progress never returns"),
        report = run_workload(&args.spec, &sidecars, &control) => report.map_err(Into::into),
    };
    bar.finish_and_clear();
    let report = result?;

    if args.json {
        let mut fields = serde_json::to_value(&report)?;
        fields["workload"] = args.spec.workload.to_string().into();
        output::print_text(&(output::format_json(&fields) + "\n"))?;
    } else {
        print_table(&args.spec, &report)?;
    }
    if let Some(prefix) = &report.outcome.undeleted_prefix {
        eprintln!("failed to delete some items; their ids start with {prefix:?}");
    }
    match (&report.outcome.violation, &report.outcome.first_failure) {
        (Some(violation), _) => bail!("the check failed: {violation}"),
        (None, Some(first)) => {
            bail!("{} calls failed; first error: {first}", report.outcome.failures)
        }
        (None, None) => Ok(()),
    }
}

/// The first SIGINT or SIGTERM stops the run gracefully. The second returns an error, which aborts it.
async fn stop_on_signal(control: &RunControl) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    loop {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if control.stop.is_cancelled() {
            bail!("aborted before cleanup: items with `bench-` in their ids may remain");
        }
        control.stop.cancel();
    }
}

async fn show_progress(bar: &ProgressBar, control: &RunControl) {
    loop {
        let measured_time = control.progress.start.get().map(|start| start.elapsed());
        bar.set_position(measured_time.unwrap_or_default().as_millis() as u64);
        bar.set_message(match measured_time {
            None => "preparing".into(),
            Some(time) if time >= control.duration || control.stop.is_cancelled() => {
                "checking and cleaning up".into()
            }
            Some(Duration::ZERO) => "warming up".into(),
            Some(time) => {
                format!(
                    "{} a second",
                    format_value(control.progress.operations.get() as f64 / time.as_secs_f64())
                )
            }
        });
        tokio::time::sleep(REDRAW_INTERVAL).await;
    }
}

fn print_table(spec: &WorkloadSpec, report: &Report) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout());
    writeln!(table, "workload\t{}", spec.workload)?;
    writeln!(table, "callers\t{}", report.callers)?;
    writeln!(table, "operations\t{} in {:.1} s", indicatif::HumanCount(report.operations), report.seconds)?;
    writeln!(table, "rate\t{} a second", format_value(report.rate))?;
    writeln!(table, "p50\t{} ms", format_value(report.p50_ms))?;
    writeln!(table, "p99\t{} ms", format_value(report.p99_ms))?;
    writeln!(table, "slowest caller\t{:.0}% of an even share", report.slowest_share * 100.0)?;
    writeln!(table, "failures\t{}", report.outcome.failures)?;
    writeln!(table, "check\t{}", if report.outcome.violation.is_none() { "passed" } else { "FAILED" })?;
    table.flush()
}
