//! Deferred release: a `Release` of a brief exclusive hold responds before its node is deleted.
//!
//! The node's name has a tag. A waiter whose `wait` elapses behind such a node stays queued until the node is
//! deleted or publishes a holder, so a request that starts after the response is still granted. Cached leases
//! have the tag too, since they are released on contention.

use std::time::Duration;

use super::components::Engine;
use crate::{
    lock::{
        queue::Queue,
        request::LockRequest,
        state::{
            entry::{EntryKind, ReleaseMode},
            ids::{EntryId, LockPath, split_node_path},
            lock_node::NodeState,
            timers::Timer,
        },
    },
    model::Mode,
};

/// How long a delete waits for a create to share its `multi`.
const BATCHED_DELETE_DELAY: Duration = Duration::from_millis(1);
/// The maximum age of a retained node, and the maximum gap between a release and a reacquisition.
const MAX_RETENTION: Duration = Duration::from_millis(10);

impl Engine {
    /// Whether a new entry's nodes get the tag.
    pub(super) fn can_defer_release(&self, request: &LockRequest, kind: EntryKind) -> bool {
        // An entry with several locks may be first in one while it waits for another, and publish no holder.
        let is_eligible = kind == EntryKind::Cached
            || request.mode == Mode::Exclusive
                && request.names.len() == 1
                && request.wait != Some(Duration::ZERO);
        self.is_caching == Some(true)
            && is_eligible
            && !request.names.iter().any(|name| self.namespace.has_rule(name))
    }

    /// Call this when a caller joins the entry.
    pub(super) fn detect_reacquisition(&mut self, id: EntryId) {
        if let [node] = self.entries[id].nodes()
            && self.locks[&node.lock].released_at.is_some_and(|time| self.now < time + MAX_RETENTION)
        {
            self.entries[id].mark_reacquired();
        }
    }

    /// Retains or deletes an entry that a `Release` has emptied. Returns false, and changes nothing, if the
    /// entry is not empty or the response must wait for the delete.
    pub(super) fn defer_release(&mut self, id: EntryId) -> bool {
        let entry = &self.entries[id];
        if !entry.is_empty()
            || entry.release_mode() == ReleaseMode::Synchronous
            || self.is_caching != Some(true)
        {
            return false;
        }
        let lock = entry.nodes()[0].lock.clone();
        self.locks.mark_released(&lock, self.now);
        let is_awaited = self.is_draining || self.locks[&lock].get_entry_after(id).is_some();
        let window_end =
            entry.get_sent_at().map_or(self.now, |sent_at| sent_at + self.fairness_window.min(MAX_RETENTION));
        let delete_at = self.now + BATCHED_DELETE_DELAY;
        match if is_awaited { ReleaseMode::Immediate } else { entry.release_mode() } {
            ReleaseMode::Synchronous | ReleaseMode::Immediate => self.delete_entry_if_empty(id),
            ReleaseMode::Retained if self.now < window_end => {
                self.timers.set(Timer::Retention(id), window_end.max(delete_at));
            }
            ReleaseMode::Retained | ReleaseMode::Batched => {
                let deletion = self.remove_entry_if_empty(id).expect("a released entry has nodes");
                self.requests.push_batched_deletion(deletion);
                self.timers.set_if_unset(Timer::BatchedDeletions, delete_at);
            }
        }
        true
    }

    /// Returns the state of our node at `index`, which does not hold the lock.
    pub(super) fn classify_blocked_node(
        &self,
        path: &LockPath,
        queue: &Queue<'_>,
        index: usize,
    ) -> NodeState {
        let (lock, first_name) = (&self.locks[path], queue.contenders()[0].name);
        let is_first = |node_path: &str| split_node_path(node_path).1 == first_name;
        let is_published = lock.is_predecessor_published && lock.predecessor.as_deref().is_some_and(is_first);
        let is_held_locally = lock.entries.first().map(|&id| &self.entries[id]).is_some_and(|entry| {
            entry.kind() == EntryKind::Regular && entry.get_node(path).path.as_deref().is_some_and(is_first)
        });
        if !is_published && !is_held_locally && queue.is_blocked_only_by_deferred(index) {
            NodeState::Deferred
        } else {
            NodeState::Blocked
        }
    }

    /// The predecessor's `Release` will now wait for its delete, so the lock is busy while the node exists.
    pub(super) fn handle_predecessor_published(&mut self, path: &LockPath) {
        self.locks.mark_predecessor_published(path);
        for id in self.list_created_entries(path) {
            if self.entries[id].get_node(path).state == NodeState::Deferred {
                self.entries[id].set_node_state(path, NodeState::Blocked);
            }
        }
    }
}
