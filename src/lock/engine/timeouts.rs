//! Rejects a waiter whose `wait` has elapsed: with `LOCK_BUSY` if a conflicting contender is known to
//! precede it, and otherwise, after a grace period, with a ZooKeeper error. Also sends delayed responses.
//!
//! A waiter behind a deferred release or a seller gets the grace period too, and `LOCK_BUSY` after it.

use std::time::{Duration, Instant};

use super::components::Engine;
use crate::{
    lock::{
        errors,
        output::Output,
        request::CallerId,
        state::{
            ids::LockPath,
            lock_node::{LockNode, NodeState},
            pending_responses::PendingResponse,
            timers::{CallerTimer, Timer},
            waiter_table::Waiter,
        },
    },
    model::{LockName, Mode, RequestError},
};

// A response may exceed `wait` by 3 s, which must cover the listing grace period, its extension and the owner read.

/// How long after its `wait` a waiter remains queued for a listing that shows whether the lock is free.
const LISTING_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// The maximum extension of that period for a create that was sent late. Under a backlog, a create is sent
/// just as its grace period ends, so without an extension every waiter would time out.
const MAX_GRACE_EXTENSION: Duration = Duration::from_millis(700);
/// Replaces [`LISTING_GRACE_PERIOD`] behind a deferred release or a seller, within the same maximum. It exceeds
/// the 2.2 s for which a live seller with a stalled batch keeps its replaced lease.
const HANDOVER_GRACE_PERIOD: Duration = Duration::from_millis(2500);
/// How long a `LOCK_BUSY` error is delayed to read the holder's `owner`.
const OWNER_READ_TIMEOUT: Duration = Duration::from_millis(250);

impl Engine {
    pub(super) fn handle_wait_timer(&mut self, caller: CallerId) {
        if let Some(lock) = self.find_blocking_lock(caller) {
            return self.reject_as_busy(caller, &lock);
        }
        let overdue_since = self.waiters.mark_overdue(caller, self.now);
        let waiter = &self.waiters[caller];
        let sent_at = self.entries[waiter.entry].get_sent_at().unwrap_or(overdue_since);
        let deferred_blocker = self.find_deferred_blocker(caller);
        // Live sidecars have been able to delete those nodes since our create.
        let grace_end = match deferred_blocker {
            Some(_) => sent_at + HANDOVER_GRACE_PERIOD,
            None => sent_at.max(overdue_since) + LISTING_GRACE_PERIOD,
        };
        let deadline =
            waiter.clamp_deadline(grace_end.min(overdue_since + LISTING_GRACE_PERIOD + MAX_GRACE_EXTENSION));
        if self.session.is_connected() && deadline > self.now {
            tracing::trace!(?caller, "wait elapsed; waiting for a listing");
            self.timers.set(Timer::Caller(caller, CallerTimer::Wait), deadline);
        } else if let Some((name, holder_path)) = deferred_blocker.filter(|_| self.session.is_connected()) {
            self.reject_with_remote_owner(caller, name, holder_path);
        } else {
            self.reject_waiter(caller, self.session.build_error());
        }
    }

    /// If the waiter's entry has a deferred node, returns the lock's name and the path of a blocking node.
    fn find_deferred_blocker(&self, caller: CallerId) -> Option<(LockName, Option<String>)> {
        let waiter = &self.waiters[caller];
        let entry = &self.entries[waiter.entry];
        let is_deferred = |node: &&LockNode| {
            node.state == NodeState::Deferred
                || !entry.is_created() && self.is_exhausted_behind_deferred(&node.lock)
        };
        if let Some(node) = entry.nodes().iter().find(is_deferred) {
            let lock = &self.locks[&node.lock];
            return Some((lock.name.clone(), lock.first_contender.clone()));
        }
        entry.catalog_nodes().first().filter(|node| node.state == NodeState::Deferred)?;
        let name =
            waiter.request.names.iter().find(|name| self.namespace.find_catalog_item(name).is_some())?;
        Some((name.clone(), self.sellers.find_oldest().map(|(path, _)| path.into())))
    }

    pub(super) fn reject_blocked_overdue_waiters(&mut self) {
        for caller in self.waiters.list_overdue() {
            // An earlier rejection may have caused a grant to this caller.
            if self.waiters.is_overdue(caller)
                && let Some(lock) = self.find_blocking_lock(caller)
            {
                self.reject_as_busy(caller, &lock);
            }
        }
    }

    /// Returns a lock in which a conflicting contender is known to precede the waiter.
    fn find_blocking_lock(&self, caller: CallerId) -> Option<LockPath> {
        let Waiter { entry: id, arrived_at, .. } = self.waiters[caller];
        let entry = &self.entries[id];
        let is_blocked_within_entry =
            entry.mode() == Mode::Exclusive && (!entry.holders().is_empty() || entry.waiters()[0] != caller);
        let node = entry.nodes().iter().find(|node| {
            // While disconnected, only a local holder is known to still hold the lock.
            if !self.session.is_connected() && self.get_local_owner(&node.lock).is_none() {
                return false;
            }
            let lock = &self.locks[&node.lock];
            let follows_conflicting_entry = lock.get_entry_before(id).is_some_and(|previous| {
                let previous = &self.entries[previous];
                !previous.is_empty() && previous.blocks_until_released(entry.mode())
            });
            // A batch need not create all of a lock's entries, so later ones rely on an earlier entry's listing.
            let follows_blocked_entry = lock.blocked_at.is_some_and(|blocked_at| blocked_at > arrived_at);
            is_blocked_within_entry
                || node.state == NodeState::Blocked
                || node.state == NodeState::Unlisted && (follows_blocked_entry || follows_conflicting_entry)
                || !entry.is_created() && self.is_exhausted_and_in_use(&node.lock)
        });
        node.map(|node| node.lock.clone())
    }

    /// The `owner` of the lock's first holder at this sidecar.
    fn get_local_owner(&self, lock: &LockPath) -> Option<&str> {
        let first_entry = &self.entries[*self.locks[lock].entries.first()?];
        Some(&self.leases[*first_entry.holders().first()?].owner)
    }

    fn reject_as_busy(&mut self, caller: CallerId, path: &LockPath) {
        let lock = &self.locks[path];
        let name = lock.name.clone();
        match self.get_local_owner(path) {
            Some(owner) => self.reject_waiter(caller, errors::lock_busy(&name, Some(owner))),
            None => self.reject_with_remote_owner(caller, name, lock.first_contender.clone()),
        }
    }

    fn reject_with_remote_owner(&mut self, caller: CallerId, name: LockName, holder_path: Option<String>) {
        let deadline = self.waiters[caller].clamp_deadline(self.now + OWNER_READ_TIMEOUT);
        match holder_path.filter(|_| deadline > self.now) {
            None => self.reject_waiter(caller, errors::lock_busy(&name, None)),
            // The read is sent after the delete of the caller's node, so that node is gone by the response.
            Some(holder_path) => {
                self.remove_waiter(caller);
                self.requests.push_owner_read(holder_path, caller);
                self.delay_response(caller, PendingResponse::Busy(name), deadline);
            }
        }
    }

    fn reject_waiter(&mut self, caller: CallerId, error: RequestError) {
        self.remove_waiter(caller);
        self.reject_caller(caller, error);
    }

    pub(super) fn delay_response(&mut self, caller: CallerId, response: PendingResponse, deadline: Instant) {
        self.timers.set(Timer::Caller(caller, CallerTimer::Response), deadline);
        self.pending_responses.insert(caller, response);
    }

    /// Does nothing if the response has been sent. `owner` is the holder's, for a `LOCK_BUSY` error.
    pub(super) fn send_pending_response(&mut self, caller: CallerId, owner: Option<&str>) {
        let Some(response) = self.pending_responses.remove(caller) else { return };
        self.timers.cancel(Timer::Caller(caller, CallerTimer::Response));
        match response {
            PendingResponse::Busy(name) => self.reject_caller(caller, errors::lock_busy(&name, owner)),
            PendingResponse::Released => self.emit(Output::CallerRemoved(caller)),
        }
    }
}
