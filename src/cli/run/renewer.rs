//! The renewer: the process that acquires, renews and releases the lease. Its name is `lease-keeper`.
//!
//! It writes `TOKEN LEASE_ID` to the supervisor and reads the command's process group id. EOF on stdin means
//! that the command or the supervisor has exited.

use std::{
    io::{IsTerminal, stderr, stdin},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::bail;
use nix::{
    sys::signal::{SigSet, Signal::*, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    net::unix::pipe,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tonic::Status;

use super::{
    acquisition::{Acquisition, Service, get_reason},
    args::Args,
    exit_code::LEASE_LOST,
    group::{is_unsignalable, terminate_group, wait_while_unsignalable},
};
use crate::{
    cli::{client::describe_status, diagnostics::print_error, output},
    model::Reason,
    proto,
    proto::{ReleaseRequest, RenewRequest},
};

/// The wait after which an interactive user is notified that the lock is busy.
const WAIT_NOTICE_DELAY: Duration = Duration::from_secs(1);

type SupervisorPipe = Lines<BufReader<pipe::Receiver>>;

/// Blocks termination and job-control signals. A service manager signals all processes at once, and the
/// command may need the lock during its shutdown.
pub fn block_signals() -> anyhow::Result<()> {
    Ok(SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGTTOU])
        .thread_block()?)
}

pub async fn run(args: Args) -> anyhow::Result<u8> {
    let mut supervisor =
        BufReader::new(pipe::Receiver::from_owned_fd(stdin().as_fd().try_clone_to_owned()?)?).lines();
    let mut service = Service::new(args.connector.connect().await?);
    let mut acquisition = Acquisition::new(service.clone(), &args);
    let granted = tokio::select! {
        biased;
        granted = acquisition.wait_for_grant() => granted,
        _ = supervisor.next_line() => {
            acquisition.withdraw_request().await;
            return Ok(0);
        }
        () = print_wait_notice(&args) => unreachable!("print_wait_notice never returns"),
    };
    let mut lease = match granted.and_then(|(sent_at, lease)| Lease::new(sent_at, lease)) {
        Ok(lease) => lease,
        Err(status) if get_reason(&status) == Some(Reason::LockBusy) => {
            if !args.quiet {
                print_error(describe_status(&status));
            }
            return Ok(args.busy_exit_code);
        }
        Err(status) => bail!(describe_status(&status)),
    };

    let max_hold = MaxHold { duration: args.max_hold, granted_at: Instant::now() };
    let (id, mut group) = (lease.id.clone(), None);
    // A write error means that the supervisor exited, which `follow_supervisor` detects as EOF.
    _ = output::print_text(&format!("{} {id}\n", lease.token));
    let mut loss_cause = tokio::select! {
        biased;
        cause = lease.renew_until_lost(&mut service) => Some(describe_renewal_failure(&cause)),
        () = follow_supervisor(&mut supervisor, &mut group) => None,
        _ = max_hold.wait_until_elapsed() => None,
    };
    if let Some(group) = group {
        // Renewal continues after `--max-hold`, until the group has exited.
        if loss_cause.is_none() {
            loss_cause = tokio::select! {
                biased;
                () = terminate_group_and_wait(group, lease.kill_at(), &max_hold) => None,
                cause = lease.renew_until_lost(&mut service) => Some(describe_renewal_failure(&cause)),
            };
        }
        if let Some(cause) = &loss_cause {
            terminate_group(group, lease.kill_at()).await;
            if is_unsignalable(group) {
                print_error(format_args!(
                    "the lease is expiring, and this user has no permission to signal the command: {cause}"
                ));
                return Ok(LEASE_LOST);
            }
        }
    }
    let error_message = match loss_cause {
        Some(cause) => Some(format!("the command was stopped, because {cause}")),
        None => max_hold.describe_if_elapsed().map(|cause| format!("{cause} before the command exited")),
    };
    // If the release fails, the lease expires after its ttl.
    let release = service.release(ReleaseRequest { lease_id: id });
    _ = timeout_at(lease.valid_until, release).await;
    Ok(error_message.map_or(0, |message| {
        print_error(message);
        LEASE_LOST
    }))
}

fn describe_renewal_failure(cause: &str) -> String {
    format!("its lease could not be renewed: {cause}")
}

/// Returns when `group` has exited, however long its unsignalable processes run.
async fn terminate_group_and_wait(group: Pid, kill_at: Instant, max_hold: &MaxHold) {
    terminate_group(group, kill_at).await;
    tokio::select! {
        biased;
        () = wait_while_unsignalable(group) => return,
        cause = max_hold.wait_until_elapsed() => print_error(format_args!(
            "{cause}, but this user has no permission to signal the command; the lock is kept until it exits"
        )),
    }
    wait_while_unsignalable(group).await;
}

/// The timer of `--max-hold`.
struct MaxHold {
    duration: Option<Duration>,
    granted_at: Instant,
}

impl MaxHold {
    fn describe_if_elapsed(&self) -> Option<String> {
        self.duration.filter(|&duration| self.granted_at.elapsed() >= duration).map(describe_max_hold)
    }

    /// Returns the cause for terminating the command. Never returns if `duration` is `None`.
    async fn wait_until_elapsed(&self) -> String {
        let Some(duration) = self.duration else { return std::future::pending().await };
        sleep(duration.saturating_sub(self.granted_at.elapsed())).await;
        describe_max_hold(duration)
    }
}

fn describe_max_hold(duration: Duration) -> String {
    format!("--max-hold ({}) elapsed", humantime::format_duration(duration))
}

async fn print_wait_notice(args: &Args) {
    if stderr().is_terminal() && !args.quiet {
        sleep(WAIT_NOTICE_DELAY).await;
        print_error(format_args!(
            "waiting for {:?}; `lockusher locks inspect` shows the holders",
            args.names.join(", ")
        ));
    }
    std::future::pending().await
}

/// Reads the command's process group into `group` and resumes it. Returns at EOF.
async fn follow_supervisor(supervisor: &mut SupervisorPipe, group: &mut Option<Pid>) {
    while let Ok(Some(line)) = supervisor.next_line().await {
        *group = line.parse().ok().filter(|&id| id > 1).map(Pid::from_raw);
        group.map(|group| killpg(group, SIGCONT));
    }
}

struct Lease {
    id: String,
    token: i64,
    ttl: Duration,
    valid_until: Instant,
}

impl Lease {
    fn new(sent_at: Instant, lease: Option<proto::Lease>) -> Result<Self, Status> {
        let parse = || {
            let lease = lease?;
            let (elapsed, ttl): (Duration, Duration) =
                (lease.elapsed?.try_into().ok()?, lease.ttl?.try_into().ok()?);
            Some(Self {
                id: lease.lease_id,
                token: lease.fencing_token,
                ttl,
                valid_until: sent_at + elapsed + ttl,
            })
        };
        parse().ok_or_else(|| Status::internal("the response has no valid `lease`"))
    }

    /// The time at which renewal is abandoned and SIGTERM is sent.
    fn renewal_deadline(&self) -> Instant {
        self.valid_until - self.ttl / 2
    }

    fn kill_at(&self) -> Instant {
        self.valid_until - self.ttl / 4
    }

    /// Renews the lease until that fails, and returns the cause. Frequent renewal detects a force-release.
    async fn renew_until_lost(&mut self, service: &mut Service) -> String {
        let mut cause = "the renewal timed out".to_owned();
        loop {
            // Checked before the first await, so that the command never starts under an expired grant.
            if Instant::now() >= self.renewal_deadline() {
                return cause;
            }
            sleep_until(self.renewal_deadline().min(Instant::now() + self.ttl / 15)).await;
            let sent_at = Instant::now();
            let renewal = service.renew(RenewRequest { lease_id: self.id.clone(), ttl: None });
            let Ok(response) = timeout_at(self.renewal_deadline(), renewal).await else { return cause };
            match response.and_then(|response| Self::new(sent_at, response.into_inner().lease)) {
                Ok(renewed) => *self = renewed,
                Err(status) if get_reason(&status) == Some(Reason::LeaseLost) => {
                    return describe_status(&status);
                }
                Err(status) => cause = describe_status(&status),
            }
        }
    }
}
