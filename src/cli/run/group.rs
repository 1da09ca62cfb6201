//! Terminates the command's process group.

use std::{fs, time::Duration};

use nix::{
    errno::Errno,
    sys::signal::{Signal, Signal::*, killpg},
    unistd::Pid,
};
use tokio::time::{Instant, sleep};

/// The maximum delay between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// The maximum wait after SIGKILL. No process runs by then, but a zombie stays in its group until reaped.
const REAP_TIMEOUT: Duration = Duration::from_millis(500);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);
const UNSIGNALABLE_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Sends SIGTERM to `group`, and SIGKILL if it still exists at `kill_at` or after the grace period.
pub async fn terminate_group(group: Pid, kill_at: Instant) {
    let signal_and_wait = async |signal: Signal, deadline: Instant| {
        _ = killpg(group, signal).and_then(|()| killpg(group, SIGCONT));
        while killpg(group, None).is_ok() {
            if Instant::now() >= deadline {
                return false;
            }
            sleep(EXIT_POLL_INTERVAL).await;
        }
        true
    };
    if !signal_and_wait(SIGTERM, kill_at.min(Instant::now() + GRACE_PERIOD)).await {
        signal_and_wait(SIGKILL, Instant::now() + REAP_TIMEOUT).await;
    }
}

/// Waits for the processes of `group` that this user has no permission to signal.
pub async fn wait_while_unsignalable(group: Pid) {
    while is_unsignalable(group) {
        sleep(UNSIGNALABLE_POLL_INTERVAL).await;
    }
}

/// Whether `group` contains only live processes of another user, as under sudo.
pub fn is_unsignalable(group: Pid) -> bool {
    killpg(group, None) == Err(Errno::EPERM) && !has_only_zombies(group)
}

/// Zombies count as exited, because a container's init process may never reap them.
fn has_only_zombies(group: Pid) -> bool {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let states = Vec::from_iter(processes.filter_map(|process| {
        let stat = fs::read_to_string(process.path().join("stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let (state, process_group) = (fields.next()?, fields.nth(1)?);
        (process_group.parse() == Ok(group.as_raw())).then(|| state == "Z")
    }));
    !states.is_empty() && states.iter().all(|&is_zombie| is_zombie)
}
