//! The supervisor: the process that the user started, and the parent of the command.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{self, ChildStdin, Stdio},
};

use anyhow::{Context, bail};
use nix::{
    sys::{
        signal::{SigSet, Signal, Signal::*, killpg},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    args::Args,
    exit_code::{LEASE_LOST, REQUEST_FAILED},
    held_leases::{HELD_LEASES_VARIABLE, encode_held_leases},
    helper::{EXEC_HELPER_PROCESS_NAME, LEASE_VARIABLE, RENEWER_PROCESS_NAME, build_helper_command},
    terminal::Terminal,
};
use crate::cli::{diagnostics::print_error, runtime::block_on};

const FORWARDED_SIGNALS: [Signal; 9] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP];

pub fn run(args: &Args) -> anyhow::Result<u8> {
    // Reap the command's orphaned descendants, because a zombie keeps its process group in existence.
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    // Installing a handler resets an inherited SIG_IGN for SIGCHLD, under which `waitpid` reports no exit.
    _ = block_on(async { Ok(signal(SignalKind::child())?) })?;
    let (mut renewer, mut exec_helper) =
        (build_helper_command(RENEWER_PROCESS_NAME)?, build_helper_command(EXEC_HELPER_PROCESS_NAME)?);
    let mut renewer =
        renewer.args(env::args_os().skip(2)).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut renewer_stdin, renewer_stdout) = renewer
        .stdin
        .take()
        .zip(renewer.stdout.take())
        .context("the renewer's stdin or stdout is not piped")?;

    // Until the lock is granted, a signal terminates this process, and the renewer cancels its request.
    let grant = BufReader::new(renewer_stdout).lines().next().transpose()?.unwrap_or_default();
    let Some((token, lease_id)) = grant.split_once(' ') else {
        return Ok(renewer.wait()?.code().and_then(|code| code.try_into().ok()).unwrap_or(REQUEST_FAILED));
    };
    let awaited_signals = SigSet::from_iter(FORWARDED_SIGNALS) | SIGCHLD;
    (awaited_signals | SIGTTOU).thread_block()?;

    exec_helper.arg(process::id().to_string()).args(&args.command);
    exec_helper.env(HELD_LEASES_VARIABLE, encode_held_leases(lease_id, args));
    let exec_helper =
        exec_helper.env("LOCKUSHER_FENCING_TOKEN", token).env(LEASE_VARIABLE, lease_id).spawn()?;
    let [command, renewer] = [exec_helper.id(), renewer.id()].map(|id| Pid::from_raw(id.cast_signed()));
    if !matches!(waitpid(command, Some(WaitPidFlag::WUNTRACED))?, WaitStatus::Stopped(..)) {
        bail!("the command was terminated before it started");
    }
    let terminal = Terminal::attach(command);
    // A write error means that the renewer exited, which `reap_children` handles.
    _ = writeln!(renewer_stdin, "{command}");

    let mut job = Job {
        command,
        renewer,
        terminal,
        renewer_stdin: Some(renewer_stdin),
        exit_code: None,
        lease_retained: None,
    };
    loop {
        match awaited_signals.wait()? {
            SIGCHLD => job.reap_children()?,
            signal => _ = killpg(command, signal),
        }
        if let Some((code, lease_retained)) = job.exit_code.zip(job.lease_retained) {
            return Ok(if lease_retained { code } else { LEASE_LOST });
        }
    }
}

struct Job {
    /// The command's process id, which is also its process group id.
    command: Pid,
    renewer: Pid,
    terminal: Terminal,
    /// Closing it signals the renewer to release the lease and exit.
    renewer_stdin: Option<ChildStdin>,
    exit_code: Option<u8>,
    /// Whether the lease was valid until the command exited. `None` while the renewer runs.
    lease_retained: Option<bool>,
}

impl Job {
    fn reap_children(&mut self) -> nix::Result<()> {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED)) {
                Ok(WaitStatus::Exited(pid, code)) => self.handle_exit(pid, code as u8),
                Ok(WaitStatus::Signaled(pid, signal, _)) => self.handle_exit(pid, 128 + signal as u8),
                Ok(WaitStatus::Stopped(pid, signal)) if pid == self.command && signal != SIGSTOP => {
                    self.terminal.handle_stop(signal)?;
                }
                Ok(WaitStatus::StillAlive) | Err(_) => return Ok(()),
                Ok(_) => {}
            }
        }
    }

    fn handle_exit(&mut self, pid: Pid, code: u8) {
        if pid == self.command {
            (self.exit_code, self.renewer_stdin) = (Some(code), None);
        } else if pid == self.renewer {
            self.lease_retained = Some(code == 0);
            if code != 0 && killpg(self.command, SIGKILL).is_ok() && code != LEASE_LOST {
                print_error("the lease-keeper process exited unexpectedly, so the command was killed");
            }
        }
    }
}
