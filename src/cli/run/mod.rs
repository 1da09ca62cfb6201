//! `lockusher run`: runs a command under a lock. It uses three processes, so that the command cannot outlive
//! its lease when any one of them is killed.
//!
//! - The [`supervisor`] is the process that the user started, and the command's parent. It forwards signals,
//!   the terminal and the exit code. If the renewer dies, it kills the command.
//! - The [`renewer`] holds the lease. When the supervisor exits for any reason, or renewal fails, it
//!   terminates the command's process group and then releases the lease. It uses `Acquire`, because a broken
//!   connection would release a `Hold` immediately.
//! - The [`exec_helper`] executes the command after the renewer has received its process group id.

mod acquisition;
mod args;
mod exec_helper;
mod exit_code;
mod group;
mod held_leases;
mod helper;
mod renewer;
mod supervisor;
mod terminal;

use std::{env, process::ExitCode};

use clap::Parser;

pub use self::{args::Args, helper::LEASE_VARIABLE};
use self::{
    exit_code::to_exit_code,
    helper::{EXEC_HELPER_PROCESS_NAME, RENEWER_PROCESS_NAME},
};
use super::runtime::block_on;

pub fn run(args: &Args) -> ExitCode {
    if let Err(error) = args.validate() {
        error.exit();
    }
    to_exit_code(supervisor::run(args))
}

/// Runs the renewer or the exec helper if `argv[0]` names one, and returns its exit code.
pub fn run_if_helper() -> Option<ExitCode> {
    match env::args_os().next()?.to_str()? {
        RENEWER_PROCESS_NAME => {
            Some(to_exit_code(renewer::block_signals().and_then(|()| block_on(renewer::run(Args::parse())))))
        }
        EXEC_HELPER_PROCESS_NAME => Some(to_exit_code(exec_helper::run())),
        _ => None,
    }
}
