//! A lease from its grant to its end. A lease is never valid for longer than the session is known to be alive.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::components::Engine;
use crate::{
    lock::{
        data::ForceRelease,
        errors,
        output::{LeaseOutcome, LostLease, Output},
        request::{CallerId, LockEvent, LockRequest, Renewal},
        state::{
            ids::EntryId,
            lease_table::{Holder, LeaseState},
            pending_responses::PendingResponse,
            timers::{CallerTimer, Timer},
        },
    },
    model::{Lease, LeaseId, Mode, RequestError},
};

/// The maximum time for which a `Release` response waits for the delete of the lock nodes.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn grant_lease(
        &mut self,
        caller: CallerId,
        request: &LockRequest,
        renewal: Renewal,
        entry: EntryId,
        token: i64,
        ttl: Duration,
    ) {
        tracing::trace!(?caller, ?entry, token, ?ttl, "granted a lease");
        let now = self.now;
        let id = LeaseId(self.rng.random());
        let lease = Lease { id, names: request.names.clone(), token, issued_at: now, valid_until: now + ttl };
        self.emit(Output::Event(caller, LockEvent::Held(lease.clone())));
        let (owner, state) = (request.owner.clone(), LeaseState::Active);
        self.leases.insert(caller, Holder { lease, owner, ttl, renewal, granted_at: now, entry, state });
        self.entries[entry].add_holder(caller);
        self.set_lease_timer(caller, now + if renewal == Renewal::ByCaller { ttl } else { ttl / 3 });
        self.schedule_publish(entry);
    }

    /// Grants a lease that shares the entry and the fencing token of `parent`.
    pub(super) fn grant_reentrant_lease(
        &mut self,
        caller: CallerId,
        request: &LockRequest,
        renewal: Renewal,
        parent: LeaseId,
        ttl: Duration,
    ) -> Result<(), RequestError> {
        let parent = &self.leases[self.leases.find_renewable(parent)?];
        // Stock requests pass the parent lease as `lease_id`.
        let field = if renewal == Renewal::Cached { "lease_id" } else { "parent_lease_id" };
        let held_names = &parent.lease.names;
        if let Some(name) = request.names.iter().find(|name| !held_names.contains(name)) {
            let problem = format_args!("is a lease on {held_names:?}, not on {name:?}");
            return Err(RequestError::invalid(field, problem));
        }
        let problem = match self.entries[parent.entry].mode() {
            held_mode if held_mode == request.mode => None,
            Mode::Exclusive => None,
            Mode::Shared => {
                Some("is a shared lease, which can't be upgraded; request shared mode, or release it first")
            }
            Mode::Semaphore(_) => {
                Some("is a semaphore lease, which can't be upgraded; request the same permits")
            }
        };
        if let Some(problem) = problem {
            return Err(RequestError::invalid(field, problem));
        }
        if !self.session.is_alive_until(self.now + ttl) {
            return Err(self.session.build_error());
        }
        self.grant_lease(caller, request, renewal, parent.entry, parent.lease.token, ttl);
        Ok(())
    }

    pub(super) fn renew_lease(&mut self, id: LeaseId, ttl: Option<Duration>) -> Result<Lease, RequestError> {
        self.session.resolve_ttl(ttl)?;
        let caller = self.leases.find_renewable(id)?;
        let lease = self.extend_lease(caller, ttl.unwrap_or(self.leases[caller].ttl))?;
        if !self.leases[caller].is_auto_renewed() {
            self.set_lease_timer(caller, lease.valid_until);
        }
        Ok(lease)
    }

    /// Ends an expired lease, or attempts an automatic renewal.
    pub(super) fn handle_lease_timer(&mut self, caller: CallerId) {
        let holder = &self.leases[caller];
        let (ttl, valid_until) = (holder.ttl, holder.lease.valid_until);
        // Early enough for the caller to receive the event before its lease expires.
        let revoke_at = valid_until - ttl / 10;
        if self.now >= valid_until {
            let entry = self.end_lost_lease(caller, "expired");
            self.advance_entry(entry);
        } else if !holder.is_auto_renewed() {
            self.set_lease_timer(caller, valid_until);
        } else if let Ok(lease) = self.extend_lease(caller, ttl) {
            self.leases.set_state(caller, LeaseState::Active);
            self.emit(Output::Event(caller, LockEvent::Held(lease)));
            self.set_lease_timer(caller, self.now + ttl / 3);
        } else if self.now >= revoke_at {
            let cause = match self.session.get_request_failure() {
                _ if self.is_draining => "the sidecar is shutting down",
                Some(error) => &error.message,
                None => "ZooKeeper is unreachable",
            };
            self.revoke_lease(caller, &format!("can't be renewed, because {cause}"), None);
        } else {
            if self.leases.set_state(caller, LeaseState::AtRisk) == LeaseState::Active {
                self.emit(Output::Event(caller, LockEvent::AtRisk(self.leases[caller].lease.clone())));
            }
            self.set_lease_timer(caller, revoke_at.min(self.now + ttl / 30));
        }
    }

    fn extend_lease(&mut self, caller: CallerId, ttl: Duration) -> Result<Lease, RequestError> {
        let valid_until = self.now + ttl;
        if valid_until > self.leases[caller].lease.valid_until {
            if self.is_draining {
                return Err(RequestError::shutting_down());
            } else if !self.session.is_alive_until(valid_until) {
                return Err(self.session.build_error());
            }
        }
        Ok(self.leases.extend(caller, ttl, self.now))
    }

    /// Notifies the caller that its lease is lost, but keeps the lock until the lease expires.
    pub(super) fn revoke_lease(
        &mut self,
        caller: CallerId,
        cause: &str,
        force_release: Option<ForceRelease>,
    ) {
        self.report_lease_loss(caller, cause, force_release);
        self.notify_lease_lost(caller, cause);
        self.leases.set_state(caller, LeaseState::Revoked);
        self.set_lease_timer(caller, self.leases[caller].lease.valid_until);
    }

    /// If the release empties the entry and can't be deferred, delays the response until the nodes are deleted.
    pub(super) fn release_lease(&mut self, caller: CallerId) {
        self.notify_lease_lost(caller, "was released by its id");
        let entry = self.detach_holder(caller, LeaseOutcome::Released);
        self.grant_waiters(entry);
        if self.defer_release(entry) {
            return self.emit(Output::CallerRemoved(caller));
        }
        let Some(mut deletion) = self.remove_entry_if_empty(entry) else {
            return self.emit(Output::CallerRemoved(caller));
        };
        if self.session.is_connected() {
            deletion.releaser = Some(caller);
            self.delay_response(caller, PendingResponse::Released, self.now + RELEASE_TIMEOUT);
        } else {
            self.emit(Output::CallerRemoved(caller));
        }
        self.requests.push_deletion(deletion);
    }

    /// Does nothing unless `caller` holds a lease.
    pub(super) fn cancel_lease(&mut self, caller: CallerId) {
        let Some(holder) = self.leases.get(caller) else { return };
        // The revocation ended the `Hold` stream, so this cancel does not show that the caller has stopped.
        if holder.renewal == Renewal::ByEngine && holder.is_revoked() {
            return;
        }
        let entry = self.detach_holder(caller, LeaseOutcome::Released);
        self.emit(Output::CallerRemoved(caller));
        self.advance_entry(entry);
    }

    /// Returns the lease's entry, which is not advanced.
    pub(super) fn end_lost_lease(&mut self, caller: CallerId, cause: &str) -> EntryId {
        tracing::debug!(?caller, cause, "lost a lease");
        self.report_lease_loss(caller, cause, None);
        self.notify_lease_lost(caller, cause);
        self.emit(Output::CallerRemoved(caller));
        self.detach_holder(caller, LeaseOutcome::Lost)
    }

    fn report_lease_loss(&mut self, caller: CallerId, cause: &str, force_release: Option<ForceRelease>) {
        let holder = &self.leases[caller];
        if !holder.is_revoked() && !holder.renewal.is_internal() {
            let (names, owner, token) =
                (holder.lease.names.clone(), holder.owner.clone(), holder.lease.token);
            let lease = LostLease { names, owner, token, cause: cause.into(), force_release };
            self.emit(Output::LeaseLost(Box::new(lease)));
        }
    }

    fn notify_lease_lost(&mut self, caller: CallerId, cause: &str) {
        if self.leases[caller].is_auto_renewed() {
            self.emit(Output::Event(caller, LockEvent::Ended(errors::lease_lost(cause))));
        }
    }

    /// Removes the lease, and returns its entry. The entry is not advanced, and remains even if it is empty.
    fn detach_holder(&mut self, caller: CallerId, outcome: LeaseOutcome) -> EntryId {
        tracing::trace!(?caller, ?outcome, "ended a lease");
        let holder = self.leases.remove(caller);
        self.timers.cancel(Timer::Caller(caller, CallerTimer::Lease));
        self.entries[holder.entry].remove_holder(caller);
        let is_internal = holder.renewal.is_internal();
        self.emit(Output::LeaseEnded { duration: self.now - holder.granted_at, outcome, is_internal });
        self.schedule_publish(holder.entry);
        holder.entry
    }

    fn set_lease_timer(&mut self, caller: CallerId, deadline: Instant) {
        self.timers.set(Timer::Caller(caller, CallerTimer::Lease), deadline);
    }
}
