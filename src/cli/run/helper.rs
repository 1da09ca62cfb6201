//! How the supervisor starts its helper processes.

use std::{env, io, os::unix::process::CommandExt, process};

/// The `argv[0]` of the renewer.
pub const RENEWER_PROCESS_NAME: &str = "lease-keeper";
/// The `argv[0]` of the exec helper.
pub const EXEC_HELPER_PROCESS_NAME: &str = "exec-helper";

/// The environment variable that passes the lease id to the command.
pub const LEASE_VARIABLE: &str = "LOCKUSHER_LEASE_ID";

/// Builds a command that runs this executable with `argv[0]` set to `name`, in a new process group.
pub fn build_helper_command(name: &str) -> io::Result<process::Command> {
    let mut command = process::Command::new(env::current_exe()?);
    command.arg0(name).process_group(0);
    Ok(command)
}
