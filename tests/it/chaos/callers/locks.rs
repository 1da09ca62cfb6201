//! Lock operations. A lease counts as held until its ttl expires, even after its loss is reported.

use std::time::Duration;

use lockusher::{
    model::Reason,
    proto::{
        AcquireRequest, ForceReleaseRequest, HoldRequest, Lease, LockMode, ReleaseRequest, RenewRequest,
    },
};
use rand::{RngExt, seq::IndexedRandom};
use tokio::time::{sleep, timeout};

use super::caller::{CALL_TIMEOUT, Caller};
use crate::{
    chaos::{
        history::{LeaseInterval, Mode, Timestamp},
        random::random_millis,
        run::ChaosRun,
    },
    support::{millis, to_duration},
};

/// Acquired in exclusive and shared mode, singly and several at once.
const READ_WRITE_LOCKS: [&str; 4] = ["lock-a", "lock-b", "lock-c", "锁/2"];
const SEMAPHORE: &str = "semaphore";
const SEMAPHORE_MODE: Mode = Mode::Semaphore(2);
/// Always held, in long leases, so that every fault coincides with a holder and waiters.
const LONG_HELD_LOCKS: [&str; 2] = ["long-renew", "long-hold"];
const LONG_WAIT_MILLIS: u64 = 3_600_000;

/// A lease that a caller holds.
pub(super) struct Grant {
    pub lease: Lease,
    locks: Vec<&'static str>,
    mode: Mode,
    requested_at: Timestamp,
    granted_at: Timestamp,
    pub ends_at: Timestamp,
}

impl Grant {
    /// Extends `ends_at` from the response to a request that was sent at `sent_at`.
    fn extend(&mut self, sent_at: Timestamp, lease: &Lease) {
        self.ends_at = self.ends_at.max(sent_at + to_duration(lease.elapsed) + to_duration(lease.ttl));
    }
}

/// Unlike `sleep`, it starts its timer when it is first polled.
async fn sleep_lazily(duration: Duration) {
    sleep(duration).await;
}

fn build_acquire_request(locks: &[&'static str], mode: Mode, wait_millis: u64) -> AcquireRequest {
    let mut request = AcquireRequest { wait: millis(wait_millis), ..Default::default() };
    match locks {
        [lock] => request.name = lock.to_string(),
        _ => request.names = locks.iter().map(|lock| lock.to_string()).collect(),
    }
    match mode {
        Mode::Exclusive => {}
        Mode::Shared => request.set_mode(LockMode::Shared),
        Mode::Semaphore(permits) => request.permits = Some(permits as i32),
    }
    request
}

/// Returns when each of `LONG_HELD_LOCKS` has been granted after `since`. Their waiters never time out and
/// retry, so a lost wake-up causes a stall.
pub async fn probe_waiters(run: &ChaosRun, since: Timestamp) {
    let was_granted = |lock| {
        let history = run.borrow_history();
        history
            .lease_intervals
            .iter()
            .rev()
            .take(5000)
            .any(|interval| interval.lock == lock && interval.granted_at > since)
    };
    while !LONG_HELD_LOCKS.into_iter().all(was_granted) {
        sleep(Duration::from_millis(50)).await;
    }
}

impl<'a> Caller<'a> {
    pub async fn run_lock_operation(&mut self) {
        let lock_count = self.rng.random_range(2..4);
        let names = Vec::from_iter(READ_WRITE_LOCKS.sample(&mut self.rng, lock_count).copied());
        let (kind, locks, mode, wait) = match self.rng.random_range(0..12) {
            0..3 => ("lock: exclusive", &names[..1], Mode::Exclusive, 2000),
            3..6 => ("lock: shared", &names[..1], Mode::Shared, 2000),
            6..9 => ("lock: semaphore", &[SEMAPHORE][..], SEMAPHORE_MODE, 2000),
            9 => ("lock: multiple", &names[..], self.choose(&[Mode::Exclusive, Mode::Shared]), 2000),
            _ => ("lock: try-once", &names[..1], Mode::Exclusive, 0),
        };
        if self.sample_one_in(10) {
            let hold_duration = random_millis(&mut self.rng, 0..30);
            return self.hold(locks, mode, wait, sleep_lazily(hold_duration)).await;
        }
        // A grant that races with its cancellation is orphaned until its ttl expires, so most ttls are short.
        let is_cancelled = self.sample_one_in(12);
        let ttl = if is_cancelled { 150 } else { self.choose(&[150, 400, 2000]) };
        let call_timeout = if is_cancelled { random_millis(&mut self.rng, 0..6) } else { Duration::MAX };
        let acquisition = self.acquire(
            locks,
            mode,
            AcquireRequest { ttl: millis(ttl), ..build_acquire_request(locks, mode, wait) },
        );
        let Ok(granted) = timeout(call_timeout, acquisition).await else {
            return self.run.count_operation("lock: cancel");
        };
        let Some(mut grant) = granted else { return };
        self.run.count_operation(kind);

        match self.rng.random_range(0..50) {
            0..2 if ttl == 150 => {
                self.run.count_operation("lock: expiry");
                return self.record_grant(grant);
            }
            2 => self.force_release_own_lease(&mut grant).await,
            3..8 => grant = self.re_enter(grant).await,
            8..10 => {
                let hold_duration = random_millis(&mut self.rng, 100..300);
                self.renew_until(&mut grant, sleep_lazily(hold_duration)).await;
            }
            _ => self.sleep_random(0..if mode == SEMAPHORE_MODE { 80 } else { 10 }).await,
        }
        self.release(grant).await;
    }

    pub async fn hold_long_with_renew(&mut self) {
        let acquisition = self.acquire_exclusive(&LONG_HELD_LOCKS[..1], LONG_WAIT_MILLIS);
        let Some(Some(mut grant)) = self.run.shutdown.run_until_cancelled(acquisition).await else { return };
        let hold_timer = self.create_long_hold_timer();
        self.renew_until(&mut grant, hold_timer).await;
        self.release(grant).await;
    }

    pub async fn hold_long_with_stream(&mut self) {
        let hold_timer = self.create_long_hold_timer();
        self.hold(&LONG_HELD_LOCKS[1..], Mode::Exclusive, LONG_WAIT_MILLIS, hold_timer).await;
    }

    /// Returns the timer of a long lease. Most leases that overlap a fault round last until its end.
    fn create_long_hold_timer(&mut self) -> impl Future<Output = ()> + use<'a> {
        let (run, min_duration, outlasts_faults) =
            (self.run, random_millis(&mut self.rng, 100..1000), !self.sample_one_in(3));
        async move {
            sleep(min_duration).await;
            while outlasts_faults && run.is_injecting_faults.get() {
                sleep(Duration::from_millis(50)).await;
            }
        }
    }

    pub async fn probe_locks(mut self) {
        for (locks, mode) in [(&READ_WRITE_LOCKS[..], Mode::Exclusive), (&[SEMAPHORE][..], SEMAPHORE_MODE)] {
            loop {
                match self.acquire(locks, mode, build_acquire_request(locks, mode, 5000)).await {
                    Some(grant) => break self.release(grant).await,
                    None => self.sleep_random(20..40).await,
                }
            }
        }
    }

    pub async fn acquire_exclusive(&self, locks: &[&'static str], wait_millis: u64) -> Option<Grant> {
        self.acquire(locks, Mode::Exclusive, build_acquire_request(locks, Mode::Exclusive, wait_millis)).await
    }

    async fn acquire(&self, locks: &[&'static str], mode: Mode, request: AcquireRequest) -> Option<Grant> {
        let (requested_at, call_timeout) = (self.run.now(), to_duration(request.wait) + CALL_TIMEOUT);
        let lease = self
            .await_response_within(call_timeout, self.get_sidecar(self.home_sidecar).locks().acquire(request))
            .await
            .ok()?
            .lease;
        Some(self.build_grant(locks, mode, requested_at, lease.expect("a grant has a lease")))
    }

    fn build_grant(
        &self,
        locks: &[&'static str],
        mode: Mode,
        requested_at: Timestamp,
        lease: Lease,
    ) -> Grant {
        let ends_at = requested_at + to_duration(lease.elapsed) + to_duration(lease.ttl);
        Grant { lease, locks: locks.into(), mode, requested_at, granted_at: self.run.now(), ends_at }
    }

    /// Renews the lease until `hold_timer` completes. Returns whether a renewal failed with `LEASE_LOST`.
    async fn renew_until(&self, grant: &mut Grant, hold_timer: impl Future<Output = ()>) -> bool {
        let renewing = async {
            loop {
                sleep((to_duration(grant.lease.ttl) / 4).min(Duration::from_millis(100))).await;
                let request = RenewRequest { lease_id: grant.lease.lease_id.clone(), ttl: None };
                let sent_at = self.run.now();
                match self.await_response(self.get_sidecar(self.home_sidecar).locks().renew(request)).await {
                    Ok(renewed) => {
                        grant.extend(sent_at, &renewed.lease.expect("a renewal has a lease"));
                        self.run.count_operation("lock: renewal");
                    }
                    Err(Some(Reason::LeaseLost)) => break,
                    Err(_) => {}
                }
            }
        };
        tokio::select! {
            () = renewing => true,
            () = hold_timer => false,
        }
    }

    async fn hold(
        &self,
        locks: &[&'static str],
        mode: Mode,
        wait_millis: u64,
        hold_timer: impl Future<Output = ()>,
    ) {
        let AcquireRequest { name, names, mode: requested_mode, permits, wait, .. } =
            build_acquire_request(locks, mode, wait_millis);
        let request = HoldRequest { name, names, mode: requested_mode, permits, wait, ..Default::default() };
        let requested_at = self.run.now();
        let acquisition = async {
            let mut stream = self.get_sidecar(self.home_sidecar).locks().hold(request).await?.into_inner();
            Ok((stream.message().await?.expect("a stream starts with the grant"), stream))
        };
        let (first, mut stream) = match self.run.shutdown.run_until_cancelled(acquisition).await {
            Some(Ok(granted)) => granted,
            Some(Err(status)) => {
                self.record_failure(&status);
                return;
            }
            None => return,
        };
        let mut grant =
            self.build_grant(locks, mode, requested_at, first.lease.expect("a grant has a lease"));
        self.run.count_operation("lock: Hold");
        let receiving = async {
            while let Ok(Some(update)) = stream.message().await.map_err(|status| self.record_failure(&status))
            {
                grant.extend(requested_at, &update.lease.expect("each message has the lease"));
                self.run.count_operation(if update.at_risk {
                    "lock: Hold at risk"
                } else {
                    "lock: renewal by Hold"
                });
            }
        };
        // Only a cancellation releases the lease. If the sidecar ends the stream, the rest of the ttl is
        // valid.
        tokio::select! {
            () = receiving => {}
            () = hold_timer => grant.ends_at = grant.ends_at.min(self.run.now()),
        }
        self.record_grant(grant);
    }

    /// Acquires a child lease and releases `parent`. The lock must remain held.
    async fn re_enter(&mut self, parent: Grant) -> Grant {
        let parent_lease_id = parent.lease.lease_id.clone();
        let request =
            AcquireRequest { parent_lease_id, ..build_acquire_request(&parent.locks, parent.mode, 0) };
        let Some(child) = self.acquire(&parent.locks, parent.mode, request).await else { return parent };
        self.run.count_operation("lock: re-entry");
        if child.lease.fencing_token != parent.lease.fencing_token {
            self.run.record_invalid_response(format!(
                "{:?} re-entered {:?} with another token",
                child.lease, parent.lease
            ));
        }
        let parent_ends_at = parent.ends_at.min(self.run.now());
        self.send_release(&parent.lease).await;
        self.sleep_random(0..20).await;
        Grant { lease: child.lease, ends_at: child.ends_at.max(parent_ends_at), ..parent }
    }

    /// Force-releases its own lease through any sidecar, and renews it until `LEASE_LOST`.
    async fn force_release_own_lease(&mut self, grant: &mut Grant) {
        let name = grant.lease.name.clone();
        let request =
            ForceReleaseRequest { name, fencing_token: grant.lease.fencing_token, ..Default::default() };
        let sidecar = self.choose_sidecar();
        if self.await_response(self.get_sidecar(sidecar).locks().force_release(request)).await.is_ok()
            && self.renew_until(grant, sleep_lazily(Duration::from_millis(200))).await
        {
            self.run.count_operation("lock: force-release");
            // The lock must not be granted again while this holder finishes its work.
            self.sleep_random(0..50).await;
        }
    }

    pub async fn release(&self, mut grant: Grant) {
        grant.ends_at = grant.ends_at.min(self.run.now());
        let lease = grant.lease.clone();
        self.record_grant(grant);
        self.send_release(&lease).await;
    }

    async fn send_release(&self, lease: &Lease) {
        let request = ReleaseRequest { lease_id: lease.lease_id.clone() };
        if self.await_response(self.get_sidecar(self.home_sidecar).locks().release(request)).await.is_ok() {
            self.run.count_operation("lock: release");
        }
    }

    fn record_grant(&self, Grant { lease, locks, mode, requested_at, granted_at, ends_at }: Grant) {
        for &lock in &locks {
            let token = if locks.len() == 1 { lease.fencing_token } else { lease.fencing_tokens[lock] };
            self.run.borrow_history().lease_intervals.push(LeaseInterval {
                lock,
                mode,
                token,
                sidecar: self.home_sidecar,
                requested_at,
                granted_at,
                ends_at,
            });
        }
    }
}
