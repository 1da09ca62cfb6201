//! The arguments of `lockusher run`, which both the supervisor and the renewer parse.

use std::{ffi::OsString, time::Duration};

use clap::{Parser, error::ErrorKind};

use crate::{client::Connector, config::parse_duration};

#[derive(Parser)]
#[command(after_help = "\
The command gets LOCKUSHER_FENCING_TOKEN and LOCKUSHER_LEASE_ID in its environment. Its process group is \
terminated before the lock is released. The exit code is the command's, or 75 if the lock is busy, 76 if the \
lease was lost or --max-hold elapsed, and 69 if the lock request failed.

Example: lockusher run --wait 0 nightly-report -- ./report.sh")]
pub struct Args {
    /// Lock names. Multiple locks are acquired atomically
    #[arg(value_name = "NAME", required = true)]
    pub(super) names: Vec<String>,

    /// The command and its arguments
    #[arg(value_name = "COMMAND", required = true, last = true)]
    pub(super) command: Vec<OsString>,

    /// Maximum wait for the lock, such as 30s. 0 tries once [default: no limit]
    #[arg(short, long, value_name = "DURATION", value_parser = parse_duration)]
    pub(super) wait: Option<Duration>,

    /// Acquire the lock in shared mode
    #[arg(short, long)]
    pub(super) shared: bool,

    /// Acquire one permit of a semaphore with N permits
    #[arg(long, value_name = "N", conflicts_with = "shared")]
    pub(super) permits: Option<i32>,

    /// A label that identifies the holder [default: the sidecar's --owner]
    #[arg(long, value_name = "LABEL")]
    pub(super) owner: Option<String>,

    /// Keep the lock for at least this long after the grant. `run` still exits when the command does
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(super) min_hold: Option<Duration>,

    /// Terminate the command this long after the grant, and exit with 76
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(super) max_hold: Option<Duration>,

    /// Print nothing when the lock is busy
    #[arg(short, long)]
    pub(super) quiet: bool,

    /// The exit code when the lock is busy
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = 75)]
    pub(super) busy_exit_code: u8,

    #[command(flatten)]
    pub(super) connector: Connector,
}

impl Args {
    /// Checks the relations between values, which clap's attributes can't express.
    pub(super) fn validate(&self) -> Result<(), clap::Error> {
        let problem = match self.max_hold {
            Some(Duration::ZERO) => "--max-hold is 0; omit it for no limit\n",
            Some(max_hold) if self.min_hold > Some(max_hold) => "--min-hold is longer than --max-hold\n",
            _ => return Ok(()),
        };
        Err(clap::Error::raw(ErrorKind::ValueValidation, problem))
    }
}
