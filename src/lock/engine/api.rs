//! The engine's inputs and outputs.

use std::time::{Duration, Instant};

use super::components::Engine;
use crate::{
    lock::{
        output::{LockStatus, Output},
        request::{CallerId, LockRequest, Renewal},
        state::{
            lease_table::LeaseState,
            timers::{CallerTimer, Timer},
        },
    },
    model::{Lease, LeaseId, RequestError},
    zookeeper::Event,
};

impl Engine {
    /// Queues `request`. Its result is an [`Output::Event`] for `caller`.
    pub fn handle_acquire(&mut self, now: Instant, caller: CallerId, request: LockRequest, renewal: Renewal) {
        self.advance_time(now);
        if let Err(error) = self.admit_request(caller, request, renewal) {
            self.reject_caller(caller, error);
        }
    }

    pub fn handle_renew(
        &mut self,
        now: Instant,
        lease: LeaseId,
        ttl: Option<Duration>,
    ) -> Result<Lease, RequestError> {
        self.advance_time(now);
        self.renew_lease(lease, ttl)
    }

    /// Returns `None` if the lease has already ended. Otherwise, respond at the returned caller's
    /// [`Output::CallerRemoved`].
    pub fn handle_release(&mut self, now: Instant, lease: LeaseId) -> Option<CallerId> {
        self.advance_time(now);
        let caller = self.leases.find_caller(lease)?;
        self.release_lease(caller);
        Some(caller)
    }

    /// Removes a waiter, or releases a lease, whose caller is known to have stopped.
    pub fn handle_cancel(&mut self, now: Instant, caller: CallerId) {
        self.advance_time(now);
        self.cancel_waiter(caller);
        self.cancel_lease(caller);
    }

    /// Removes a waiter, or lets a lease expire, whose caller is unresponsive and may still be running.
    pub fn handle_abandon(&mut self, now: Instant, caller: CallerId) {
        self.advance_time(now);
        self.cancel_waiter(caller);
        if self.leases.get(caller).is_some() {
            self.leases.set_state(caller, LeaseState::Abandoned);
        }
    }

    /// Revokes the lease of `caller`, if it has one, and its reentrant leases. The lock stays held until they end.
    pub fn handle_revoke(&mut self, now: Instant, caller: CallerId, cause: &str) {
        self.advance_time(now);
        let Some(holder) = self.leases.get(caller) else { return };
        let token = holder.lease.token;
        for caller in self.entries[holder.entry].holders().clone() {
            if self.leases[caller].lease.token == token {
                self.revoke_lease(caller, cause, None);
            }
        }
    }

    /// Rejects all waiters, and from now on all requests and renewals.
    pub fn handle_drain(&mut self, now: Instant) {
        self.advance_time(now);
        self.is_draining = true;
        self.reject_all_waiters(&RequestError::shutting_down());
        for caller in self.leases.list_callers() {
            self.handle_lease_timer(caller);
        }
    }

    pub fn handle_event(&mut self, now: Instant, event: Event) {
        self.advance_time(now);
        match event {
            Event::Opened { timeout, requested_at, is_root_marked } => {
                self.session.handle_opened(timeout, requested_at, now);
                self.update_caching(is_root_marked);
            }
            Event::OpenFailed(error) => self.session.handle_open_failure(error),
            Event::Disconnected => self.mark_connection_suspended(),
            Event::Expired => self.handle_session_expired(),
            Event::Response(response) => self.handle_response(response),
            Event::WatchFired(query) => self.handle_watch_event(&query),
        }
    }

    /// Fires expired timers, and sends the next request batch unless one is in flight.
    pub fn flush(&mut self, now: Instant) {
        self.advance_time(now);
        // A retry does not correct wrong credentials, so waiters are rejected before their timeouts.
        if self.session.is_denied() {
            self.reject_all_waiters(&self.session.build_error());
        }
        if self.in_flight.is_empty() && self.session.poll_backoff(now) && self.session.is_open() {
            self.send_batch();
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// When to call [`Self::flush`] if there is no earlier input.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let session_deadline = self.session.get_next_deadline(self.in_flight.batch_sent_at());
        let session_deadline = session_deadline.filter(|_| self.in_flight.is_empty());
        self.timers.get_next_deadline().into_iter().chain(session_deadline).min()
    }

    pub fn get_status(&self) -> LockStatus {
        LockStatus {
            is_ready: self.session.is_ready(self.now) && !self.is_draining,
            is_caching: self.is_caching == Some(true),
            waiter_count: self.waiters.count(),
            lease_count: self.leases.count(),
            entry_count: self.entries.count(),
        }
    }

    /// The error for a request that fails because the engine is not ready. `None` while it is ready.
    pub fn get_unready_cause(&self) -> Option<RequestError> {
        match self.is_draining {
            true => Some(RequestError::shutting_down()),
            false => (!self.session.is_ready(self.now)).then(|| self.session.build_error()),
        }
    }

    /// The latest `valid_until` of all leases.
    pub fn get_last_lease_expiry(&self) -> Option<Instant> {
        self.leases.get_last_expiry()
    }

    /// Whether a drain is complete: no caller remains, and all nodes are deleted or ZooKeeper is unreachable.
    pub fn is_drained(&self) -> bool {
        !self.has_callers() && (self.locks.is_empty() || !self.session.is_connected())
    }

    /// Whether no caller, lock, node, watch or timer remains.
    pub fn is_idle(&self) -> bool {
        !self.has_callers()
            && self.locks.is_empty()
            && self.watches.is_empty()
            && self.timers.get_next_deadline().is_none()
            && self.path_budget.is_unused()
    }

    fn has_callers(&self) -> bool {
        self.waiters.count() > 0 || self.leases.count() > 0 || !self.pending_responses.is_empty()
    }

    /// Every input starts here, so that no input is applied to an expired lease.
    fn advance_time(&mut self, now: Instant) {
        self.now = now;
        while let Some(timer) = self.timers.poll_expired(now) {
            match timer {
                Timer::Caller(caller, CallerTimer::Wait) => self.handle_wait_timer(caller),
                Timer::Caller(caller, CallerTimer::Lease) => self.handle_lease_timer(caller),
                Timer::Caller(caller, CallerTimer::Response) => self.send_pending_response(caller, None),
                Timer::Publish(id) => self.queue_publish(id),
                Timer::Retention(id) => self.advance_entry(id),
                Timer::BatchedDeletions => self.requests.flush_batched_deletions(),
                Timer::Sweep => self.sweep_locks(),
                Timer::Poll => self.handle_poll_timer(),
            }
        }
    }
}
