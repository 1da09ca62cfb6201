//! The exec helper: stops itself until the renewer knows its process group, and then executes the command.

use std::{
    env,
    io::ErrorKind,
    os::unix::process::{CommandExt, parent_id},
    process::Command,
};

use anyhow::{Context, ensure};
use nix::sys::signal::{SigSet, Signal, raise};

use crate::cli::diagnostics::print_error;

/// The process arguments are the supervisor's process id, followed by the command.
pub fn run() -> anyhow::Result<u8> {
    let mut args = env::args_os().skip(1);
    let (supervisor_pid, program) = args.next().zip(args.next()).context("the command is missing")?;
    // Kills the command if the supervisor and the renewer are killed together.
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(supervisor_pid == *parent_id().to_string(), "`run` was killed before its command started");
    raise(Signal::SIGSTOP)?;
    SigSet::empty().thread_set_mask()?;
    let error = Command::new(&program).args(args).exec();
    print_error(format_args!("can't run {program:?}: {error}"));
    // The exit codes of a POSIX shell.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
