//! The exit codes of `lockusher run`.

use std::process::ExitCode;

use crate::cli::diagnostics::print_error;

/// `EX_UNAVAILABLE`: the lock request failed.
pub const REQUEST_FAILED: u8 = 69;
/// `EX_PROTOCOL`: the lease was lost, and the command was terminated.
pub const LEASE_LOST: u8 = 76;

/// Prints an error, and maps it to [`REQUEST_FAILED`].
pub fn to_exit_code(result: anyhow::Result<u8>) -> ExitCode {
    result.inspect_err(|error| print_error(format_args!("{error:#}"))).unwrap_or(REQUEST_FAILED).into()
}
