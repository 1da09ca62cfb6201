//! Handles a listing: the result of `getChildren` on a lock. An entry acquires a lock only through a listing
//! that contains its node. A watch event only triggers the next listing.

use super::components::Engine;
use crate::{
    lock::{
        errors,
        output::Output,
        queue::{Contender, ContenderState, Queue},
        request::LockEvent,
        state::{
            entry::{EntryKind, ReleaseMode},
            ids::{EntryId, LockPath, split_node_path},
            lock_node::NodeState,
            request_queue::CatalogRead,
            watch_registry::WatchTarget,
            write_batch::WriteMode,
        },
    },
    model::{Mode, recipe::Recipe},
    zookeeper::{Query, ReadResult},
};

/// One of our entries, and the index of its node in the lock's queue.
type ListedEntry = (EntryId, usize);

impl Engine {
    pub(super) fn handle_children_response(&mut self, path: &LockPath, result: ReadResult) {
        if self.locks.get(path).is_none() {
            return;
        }
        self.locks.set_parent_exists(path, result != ReadResult::Missing);
        let children = match result {
            ReadResult::Children(children) => children,
            ReadResult::Denied => return self.handle_listing_denied(path),
            _ => Vec::new(),
        };
        let queue = Queue::new(&children);
        self.reject_incompatible_recipes(path, &queue);

        let mut listed = Vec::new();
        for id in self.list_created_entries(path) {
            let node_path = self.entries[id].get_node(path).path.as_deref();
            match node_path.and_then(|node_path| queue.find_index(split_node_path(node_path).1)) {
                Some(index) => listed.push((id, index)),
                None => self.replace_entry(id),
            }
        }
        let state = self.update_node_states(path, &queue, &listed);
        tracing::trace!(lock = %path, child_count = children.len(), ?state, "listed a lock");
        let has_uncontended_cached_entry = self.notify_contention(path, &queue, &listed);
        let predecessor = match state {
            ContenderState::WaitingForPredecessor(child) => Some(format!("{path}/{child}")),
            _ => None,
        };
        self.set_predecessor(path, predecessor);

        let is_blocked = state != ContenderState::Acquired;
        // After a failed write, the listing may contain one of our nodes that the write would have deleted.
        let has_failed_write =
            self.requests.write_mode() == WriteMode::Isolated || self.session.get_request_failure().is_some();
        let has_blocked_node = listed.iter().any(|&(id, _)| {
            self.entries.get(id).is_some_and(|entry| entry.get_node(path).state == NodeState::Blocked)
        });
        if has_blocked_node && !has_failed_write {
            self.locks.mark_blocked(path, self.in_flight.batch_sent_at());
        }
        let first_contender = queue.contenders().first().filter(|_| self.has_waiting_entry(path));
        self.locks.set_first_contender(path, first_contender.map(|first| format!("{path}/{}", first.name)));

        // Without data changes, a semaphore's waiter gets no event when its predecessor acquires.
        let lacks_predecessor_events = is_blocked
            && !self.namespace.get_recipe(&self.locks[path].name).allows_data_changes()
            && queue.contenders().iter().any(|other| matches!(other.mode(), Mode::Semaphore(_)));
        let needs_child_watch = has_uncontended_cached_entry
            || lacks_predecessor_events
            || state == ContenderState::WaitingForAnyHolder;
        self.locks.set_needs_child_watch(path, needs_child_watch);
        if needs_child_watch && !self.watches.contains(&Query::Children(path.to_string())) {
            self.requests.push_listing(path.clone());
        }
        self.handle_exhausted_lock_listing(path, &queue);
    }

    pub(super) fn list_created_entries(&self, path: &LockPath) -> Vec<EntryId> {
        self.locks[path].entries.iter().copied().take_while(|&id| self.entries[id].is_created()).collect()
    }

    /// Entries acquire in order, so only the last one is checked.
    pub(super) fn has_waiting_entry(&self, path: &str) -> bool {
        let last_entry = self.locks.get_last_entry(path);
        last_entry.is_some_and(|id| self.entries[id].get_node(path).state != NodeState::Acquired)
    }

    /// Returns the state of the first blocked entry, or `Acquired` if none is blocked.
    fn update_node_states<'a>(
        &mut self,
        path: &LockPath,
        queue: &Queue<'a>,
        listed: &[ListedEntry],
    ) -> ContenderState<'a> {
        let (mut first_blocked, mut blocked_state) = (None, NodeState::Deferred);
        for (listed_index, &(id, queue_index)) in listed.iter().enumerate() {
            let entry = &mut self.entries[id];
            if entry.get_node(path).state == NodeState::Acquired {
                continue;
            }
            match first_blocked.unwrap_or_else(|| queue.get_state(queue_index)) {
                ContenderState::Acquired => {
                    entry.set_node_state(path, NodeState::Acquired);
                    let has_remote_successor = queue_index + 1 < queue.contenders().len()
                        && listed.get(listed_index + 1).is_none_or(|&(_, next)| next != queue_index + 1);
                    if has_remote_successor {
                        entry.limit_release_mode(ReleaseMode::Immediate);
                    }
                    // The data change notifies the successor that it is now the semaphore's first waiter.
                    if entry.is_semaphore() && has_remote_successor {
                        self.queue_publish(id);
                    } else {
                        self.schedule_publish(id);
                    }
                    self.advance_entry(id);
                }
                ContenderState::PermitsMismatch(permits) => {
                    self.reject_entry_waiters(id, &errors::permits_mismatch(&self.locks[path].name, permits));
                }
                state => {
                    // A sidecar that we wait for is likely to queue again behind us.
                    if listed_index == 0 {
                        entry.limit_release_mode(ReleaseMode::Immediate);
                    }
                    if blocked_state == NodeState::Deferred {
                        blocked_state = self.classify_blocked_node(path, queue, queue_index);
                    }
                    self.entries[id].set_node_state(path, blocked_state);
                    first_blocked.get_or_insert_with(|| {
                        queue
                            .find_deferred_holder(queue_index)
                            .map_or(state, ContenderState::WaitingForPredecessor)
                    });
                }
            }
        }
        first_blocked.unwrap_or(ContenderState::Acquired)
    }

    /// Notifies the holders of cached leases of a conflicting contender. Returns whether a cached entry has
    /// acquired this lock and is still uncontended.
    fn notify_contention(&mut self, path: &LockPath, queue: &Queue<'_>, listed: &[ListedEntry]) -> bool {
        let is_contending = |other: &Contender<'_>| {
            other.mode() != Mode::Shared
                // kazoo's `ReadLock` waits for our shared nodes, which have its write marker.
                || other.node_type.get_foreign_recipe() == Some(Recipe::Kazoo)
                // Requests for an exhausted lock wait without creating a node.
                || other.sequence.is_exhausted()
        };
        let mut has_uncontended_entry = false;
        for &(id, _) in listed {
            let Some(entry) = self.entries.get_mut(id) else { continue };
            if entry.kind() != EntryKind::Cached
                || entry.is_contended()
                || entry.get_node(path).state != NodeState::Acquired
            {
                continue;
            }
            if queue.contenders().iter().any(is_contending) {
                tracing::trace!(entry = ?id, lock = %path, "a cached lease is contended");
                entry.mark_contended();
                let events =
                    entry.holders().iter().map(|&caller| Output::Event(caller, LockEvent::Contended));
                self.outputs.extend(events);
            } else {
                has_uncontended_entry = true;
            }
        }
        has_uncontended_entry
    }

    fn handle_listing_denied(&mut self, path: &LockPath) {
        for id in self.list_created_entries(path) {
            if self.entries[id].get_node(path).state != NodeState::Acquired {
                self.reject_entry_waiters(id, &errors::access_denied(path, "getChildren is not permitted"));
            }
        }
    }

    /// Moves the lock's predecessor watch. One of our own nodes needs none, since its delete queues a listing.
    pub(super) fn set_predecessor(&mut self, path: &LockPath, predecessor: Option<String>) {
        let is_own_node = |node_path: &String| {
            let mut entries = self.locks[path].entries.iter();
            entries.any(|&id| self.entries[id].get_node(path).path.as_ref() == Some(node_path))
        };
        let predecessor = predecessor.filter(|node_path| !is_own_node(node_path));
        if predecessor.is_some() {
            self.requests.push_predecessor_watch(path.clone());
        }
        if let Some(previous) = self.locks.replace_predecessor(path, predecessor) {
            self.watches.cancel(Query::Data(previous));
        }
    }

    pub(super) fn handle_predecessor_read(&mut self, path: LockPath, node_path: &str, result: &ReadResult) {
        let Some(lock) = self.locks.get(&path) else { return };
        if matches!(result, ReadResult::Node(node) if node.version != 0)
            && lock.predecessor.as_deref() == Some(node_path)
        {
            self.handle_predecessor_published(&path);
        }
        let lock = &self.locks[&path];
        // In a semaphore, the predecessor may have acquired between our listing and our watch.
        if *result == ReadResult::Missing || lock.entries.iter().any(|&id| self.entries[id].is_semaphore()) {
            self.requests.push_listing(path);
        }
    }

    pub(super) fn handle_watch_event(&mut self, query: &Query) {
        if let Some(target) = self.watches.remove(query) {
            tracing::trace!(?target, "a watch fired");
            self.refresh_watch_target(target);
        }
    }

    /// Queues the request that reads `target` again, and that renews its watch if one is still needed.
    pub(super) fn refresh_watch_target(&mut self, target: WatchTarget) {
        match target {
            WatchTarget::Intents => self.requests.push_catalog_read(CatalogRead::Intents),
            WatchTarget::Seller => {
                self.requests.push_catalog_read(CatalogRead::OwnSellers);
                self.requests.push_catalog_read(CatalogRead::Sellers);
            }
            WatchTarget::OwnNode(id, _) if self.entries.contains(id) => self.queue_publish(id),
            WatchTarget::Children(path) | WatchTarget::Predecessor(path) | WatchTarget::OwnNode(_, path) => {
                if self.locks.get_last_entry(&path).is_some() {
                    self.requests.push_listing(path);
                }
            }
        }
    }
}
