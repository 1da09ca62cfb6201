//! Runs client commands against a test's sidecar.

use std::process::Command;

use crate::support::{Sidecar, build_lockusher_command};

/// Builds a `lockusher` command whose `LOCKUSHER_ADDRESS` is `sidecar`.
pub fn client(sidecar: &Sidecar, args: &[&str]) -> Command {
    let mut command = build_lockusher_command(args);
    command.env("LOCKUSHER_ADDRESS", &sidecar.address);
    command
}
