//! Applies changes of the session's state to callers, entries and locks.

use std::time::Instant;

use super::components::Engine;
use crate::lock::state::{path_budget::PathBudget, request_queue::RequestQueue, seller_table::SellerTable};

impl Engine {
    pub(super) fn update_caching(&mut self, is_root_marked: bool) {
        let off_cause = self.namespace.get_caching_off_cause(is_root_marked);
        if self.is_caching.replace(off_cause.is_none()) != Some(off_cause.is_none()) {
            match off_cause {
                Some(cause) => tracing::info!(root = self.namespace.root(), "lock caching is off: {cause}"),
                None => tracing::info!(root = self.namespace.root(), "lock caching is on"),
            }
        }
    }

    pub(super) fn mark_connection_suspended(&mut self) {
        if self.session.is_open() {
            self.session.mark_suspended();
            self.requests.push_orphan_scan();
        }
        self.send_all_pending_responses();
    }

    pub(super) fn handle_heartbeat_response(&mut self, sent_at: Instant) {
        self.session.handle_heartbeat_response(sent_at, self.now);
        // A barrier is sent alone. A heartbeat with further requests in flight predates the suspension.
        if self.in_flight.is_empty() {
            self.session.mark_connected();
        }
        self.requests.retry_denied_deletions();
        for id in self.entries.take_awaiting_heartbeat() {
            self.advance_entry(id);
        }
    }

    /// ZooKeeper deletes the session's nodes and watches. All leases are lost, and all waiters are requeued.
    pub(super) fn handle_session_expired(&mut self) {
        tracing::debug!(entry_count = self.entries.count(), "discarding the expired session's entries");
        self.session.handle_expired();
        self.send_all_pending_responses();
        let mut waiters = Vec::new();
        for id in self.entries.list_ids() {
            if !self.entries[id].is_created() {
                self.entries[id].mark_unsent();
            }
            waiters.extend(self.evict_callers(id, "was lost with the ZooKeeper session"));
        }

        self.requests = RequestQueue::default();
        self.path_budget = PathBudget::default();
        // The next session may be on a new ensemble, whose zxids start again.
        self.sellers = SellerTable::default();
        self.in_flight.clear();
        self.watches.handle_session_expired();
        self.locks.handle_session_expired(self.now);
        self.schedule_sweep();
        self.requeue_waiters(waiters);
    }

    fn send_all_pending_responses(&mut self) {
        for caller in Vec::from_iter(self.pending_responses.iter_callers()) {
            self.send_pending_response(caller, None);
        }
    }
}
