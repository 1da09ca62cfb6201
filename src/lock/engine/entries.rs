//! A queue entry's callers and its removal: grants, rejections, and requeueing after its nodes are lost.

use super::components::Engine;
use crate::{
    lock::{
        data::compute_token,
        errors,
        output::Output,
        request::{CallerId, LockEvent},
        state::{
            entry::EntryState,
            ids::EntryId,
            timers::{CallerTimer, Timer},
            waiter_table::Waiter,
            write_batch::{Deletion, NodeToDelete},
        },
    },
    model::RequestError,
};

impl Engine {
    /// Grants all that the entry can, and deletes it if no caller remains.
    pub(super) fn advance_entry(&mut self, id: EntryId) {
        self.grant_waiters(id);
        self.delete_entry_if_empty(id);
    }

    pub(super) fn grant_waiters(&mut self, id: EntryId) {
        self.entries.clear_awaiting_heartbeat(id);
        while let Some((caller, zxid)) = self.entries[id].get_grantable_waiter() {
            let token =
                compute_token(zxid, self.entries[id].next_token_index()).ok_or_else(errors::tokens_exhausted);
            let requested_ttl = self.waiters[caller].request.ttl;
            match token.and_then(|token| Ok((token, self.session.resolve_ttl(requested_ttl)?))) {
                Ok((_, ttl)) if !self.session.is_alive_until(self.now + ttl) => {
                    tracing::debug!(?caller, entry = ?id, ?ttl, "delayed a grant until the next heartbeat");
                    return self.entries.mark_awaiting_heartbeat(id);
                }
                Ok((token, ttl)) => {
                    let Waiter { request, renewal, arrived_at, .. } = self.detach_waiter(caller);
                    if !renewal.is_internal() {
                        self.emit(Output::WaitEnded { duration: self.now - arrived_at });
                    }
                    self.entries[id].record_grant();
                    self.grant_lease(caller, &request, renewal, id, token, ttl);
                    if self.entries[id].is_contended() {
                        self.emit(Output::Event(caller, LockEvent::Contended));
                    }
                }
                Err(error) => {
                    self.detach_waiter(caller);
                    self.reject_caller(caller, error);
                }
            }
        }
    }

    /// Removes the waiter from its entry. The entry is not advanced, and remains even if it is empty.
    pub(super) fn detach_waiter(&mut self, caller: CallerId) -> Waiter {
        let waiter = self.waiters.remove(caller);
        self.timers.cancel(Timer::Caller(caller, CallerTimer::Wait));
        self.entries[waiter.entry].remove_waiter(caller);
        waiter
    }

    fn detach_waiters(&mut self, id: EntryId) -> Vec<(CallerId, Waiter)> {
        let callers = self.entries[id].waiters().clone();
        callers.into_iter().map(|caller| (caller, self.detach_waiter(caller))).collect()
    }

    pub(super) fn remove_waiter(&mut self, caller: CallerId) {
        let id = self.detach_waiter(caller).entry;
        self.advance_entry(id);
    }

    /// Does nothing unless `caller` is a waiter.
    pub(super) fn cancel_waiter(&mut self, caller: CallerId) {
        if self.waiters.contains(caller) {
            tracing::trace!(?caller, "cancelled a waiter");
            self.remove_waiter(caller);
            self.emit(Output::CallerRemoved(caller));
        }
    }

    /// Sends the final event to a caller that is in no table.
    pub(super) fn reject_caller(&mut self, caller: CallerId, error: RequestError) {
        tracing::trace!(?caller, reason = ?error.reason, "rejected a request");
        self.emit(Output::Event(caller, LockEvent::Ended(error)));
        self.emit(Output::CallerRemoved(caller));
    }

    pub(super) fn reject_entry_waiters(&mut self, id: EntryId, error: &RequestError) {
        for (caller, _) in self.detach_waiters(id) {
            self.reject_caller(caller, error.clone());
        }
        self.delete_entry_if_empty(id);
    }

    pub(super) fn reject_all_waiters(&mut self, error: &RequestError) {
        for id in self.entries.list_ids() {
            self.reject_entry_waiters(id, error);
        }
    }

    /// For an entry with a missing or unusable node: ends its leases, and moves its waiters to new entries.
    pub(super) fn replace_entry(&mut self, id: EntryId) {
        tracing::debug!(entry = ?id, "replacing an entry whose node is missing or unusable");
        let cause = "was lost, because another client deleted its znode";
        let entry = &mut self.entries[id];
        let waiters = if entry.nodes().len() > 1 && !entry.holders().is_empty() {
            // The remaining nodes must keep their locks until the leases expire.
            entry.close();
            entry.holders().clone().into_iter().for_each(|caller| self.revoke_lease(caller, cause, None));
            self.detach_waiters(id)
        } else {
            self.evict_callers(id, cause)
        };
        self.requeue_waiters(waiters);
    }

    /// Ends the entry's leases as lost, deletes the entry, and returns its waiters.
    pub(super) fn evict_callers(&mut self, id: EntryId, cause: &str) -> Vec<(CallerId, Waiter)> {
        let waiters = self.detach_waiters(id);
        for caller in self.entries[id].holders().clone() {
            self.end_lost_lease(caller, cause);
        }
        self.delete_entry_if_empty(id);
        waiters
    }

    pub(super) fn requeue_waiters(&mut self, waiters: Vec<(CallerId, Waiter)>) {
        for (caller, Waiter { request, renewal, arrived_at, .. }) in waiters {
            if let Err(error) = self.enqueue_waiter(caller, request, renewal, arrived_at) {
                self.reject_caller(caller, error);
            }
        }
    }

    pub(super) fn delete_entry_if_empty(&mut self, id: EntryId) {
        if let Some(deletion) = self.remove_entry_if_empty(id) {
            self.requests.push_deletion(deletion);
        }
    }

    /// Removes an entry that has no caller. If it has nodes, returns their deletion, which must be queued.
    /// An entry in [`EntryState::Creating`] remains until it is known whether its nodes exist.
    #[must_use]
    pub(super) fn remove_entry_if_empty(&mut self, id: EntryId) -> Option<Deletion> {
        let entry = &self.entries[id];
        if !entry.is_empty() || matches!(entry.state(), EntryState::Creating { .. }) {
            return None;
        }
        tracing::trace!(entry = ?id, "removed an empty entry");
        self.timers.cancel(Timer::Publish(id));
        self.timers.cancel(Timer::Retention(id));
        self.unregister_catalog_entry(id);
        self.requests.cancel_entry_writes(id);
        self.queue_successor_creates(id);

        let entry = self.entries.remove(id);
        let mut nodes = Vec::new();
        for (index, node) in entry.all_nodes().iter().enumerate() {
            let reserved_bytes = entry.get_path_bytes(node);
            match node.path.clone() {
                Some(path) => {
                    self.locks.begin_delete(&node.lock);
                    nodes.push(NodeToDelete { lock: node.lock.clone(), path, reserved_bytes });
                }
                None => self.path_budget.release(entry.kind(), reserved_bytes),
            }
            if index < entry.nodes().len() {
                self.locks.remove_entry(&node.lock, id, self.now);
            } else {
                self.locks.remove_catalog_node(&node.lock, self.now);
            }
        }
        self.schedule_sweep();
        (!nodes.is_empty()).then(|| Deletion { nodes, kind: entry.kind(), releaser: None })
    }

    /// Each lock has creates in one `multi` at a time, so that sequence numbers follow the order of entry ids.
    pub(super) fn queue_successor_creates(&mut self, id: EntryId) {
        for node in self.entries[id].nodes() {
            if let Some(successor) = self.locks[&node.lock].get_entry_after(id)
                && self.entries[successor].state() == EntryState::Unsent
            {
                self.requests.push_create(successor);
            }
        }
    }
}
