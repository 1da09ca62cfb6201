//! Job control for a command that runs in a process group of its own.

use std::{
    fs::File,
    io::{IsTerminal, stdin, stdout},
    time::Duration,
};

use nix::{
    sys::signal::{SigSet, Signal, killpg, raise},
    unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp},
};

/// Prevents a busy loop when the command repeatedly accesses a terminal that it cannot be given.
const RETRY_BACKOFF: Duration = Duration::from_millis(50);

/// Restores the terminal's foreground process group when dropped. SIGTTOU must be blocked.
pub struct Terminal {
    /// `None` without a controlling terminal.
    tty: Option<File>,
    group: Pid,
    /// Whether the command should be in the foreground. In a pipeline this is false until the command
    /// accesses the terminal, because a pager may need it.
    needs_foreground: bool,
}

impl Terminal {
    pub fn attach(group: Pid) -> Self {
        let needs_foreground = stdin().is_terminal() && stdout().is_terminal();
        let terminal = Self { tty: File::open("/dev/tty").ok(), group, needs_foreground };
        terminal.move_command_to_foreground();
        terminal
    }

    /// Handles a stop of the command by SIGTSTP, SIGTTIN or SIGTTOU. Suspends this job too if the shell
    /// expects that, and resumes the command afterwards.
    pub fn handle_stop(&mut self, signal: Signal) -> nix::Result<()> {
        let accessed_terminal = signal != Signal::SIGTSTP;
        self.needs_foreground |= accessed_terminal;
        if !(accessed_terminal && self.move_command_to_foreground()) {
            let had_terminal = self.transfer_foreground(self.group, getpgrp());
            let suspend = SigSet::from(Signal::SIGTSTP);
            suspend.thread_unblock()?;
            if had_terminal { killpg(getpgrp(), Signal::SIGTSTP) } else { raise(Signal::SIGTSTP) }?;
            suspend.thread_block()?;
            if !self.move_command_to_foreground() && accessed_terminal {
                std::thread::sleep(RETRY_BACKOFF);
            }
        }
        _ = killpg(self.group, Signal::SIGCONT);
        Ok(())
    }

    fn move_command_to_foreground(&self) -> bool {
        self.needs_foreground && self.transfer_foreground(getpgrp(), self.group)
    }

    fn transfer_foreground(&self, from: Pid, to: Pid) -> bool {
        self.tty.as_ref().is_some_and(|tty| tcgetpgrp(tty) == Ok(from) && tcsetpgrp(tty, to).is_ok())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.transfer_foreground(self.group, getpgrp());
    }
}
