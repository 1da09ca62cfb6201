//! Sends queued requests as a batch: the writes in one `multi`, then the reads, which observe those writes.
//!
//! One batch is in flight at a time, and requests accumulate meanwhile. Batch size therefore grows with
//! load, without a timer.

use super::components::Engine;
use crate::{
    lock::{
        data::NodeData,
        output::Output,
        state::{
            entry::{EntryKind, EntryState, QueueEntry, ReleaseMode},
            ids::EntryId,
            in_flight::{ReadPurpose, SentRequest},
            timers::Timer,
            watch_registry::WatchTarget,
            write_batch::{Mutation, WriteBatch, WriteMode},
        },
    },
    zookeeper::{Effect, Query, Request, WriteOp},
};

/// A batch may delete one parent for each of its other ops, plus this many. More would delay the next batch.
const EXTRA_PARENT_DELETES: usize = 32;
/// The most entries of one semaphore in a `multi`. After an unknown outcome, each lists the lock to recover.
pub(super) const MAX_PERMITS_PER_MULTI: usize = 256;

impl Engine {
    /// The session must be open, with no request in flight.
    pub(super) fn send_batch(&mut self) {
        self.in_flight.begin_batch(self.now);
        if self.session.needs_heartbeat(self.now) {
            self.send_request(Request::Heartbeat, SentRequest::Heartbeat { sent_at: self.now });
        }
        if !self.session.is_connected() {
            return;
        }
        if self.is_draining {
            self.sweep_locks();
        }
        for query in self.watches.take_cancelled() {
            self.emit(Output::ZooKeeper(Effect::Unwatch(query)));
        }
        self.send_recovery_reads();

        if self.requests.has_creates() {
            self.requests.flush_batched_deletions();
            self.timers.cancel(Timer::BatchedDeletions);
        }
        let mut writes = WriteBatch::default();
        self.add_deletions(&mut writes);
        self.add_creates(&mut writes);
        let published_entries = self.add_publishes(&mut writes);
        let max_parent_deletes = EXTRA_PARENT_DELETES + writes.count_ops();
        self.send_writes(writes);
        self.send_reads();
        self.send_predecessor_watches();
        published_entries.into_iter().for_each(|id| self.watch_own_nodes(id));
        self.send_parent_deletes(max_parent_deletes);
        // Sent last, so that every write's response has been handled before this response.
        if self.requests.take_orphan_scan() {
            self.send_request(Request::GetEphemerals, SentRequest::OrphanScan);
        }
        self.requests.set_write_mode(WriteMode::Combined);
    }

    pub(super) fn send_request(&mut self, request: Request, context: SentRequest) {
        self.emit(Output::ZooKeeper(Effect::Send(request)));
        self.in_flight.push(context);
    }

    /// Does nothing if `query` is already watched.
    pub(super) fn send_watch(&mut self, query: Query, target: WatchTarget) {
        if self.watches.register(&query, &target) {
            let request = match target {
                WatchTarget::Intents => Request::WatchOrCreation(query.clone()),
                _ => Request::Watch(query.clone(), target.get_priority()),
            };
            self.send_request(request, SentRequest::Watch(query, target));
        }
    }

    fn add_deletions(&mut self, writes: &mut WriteBatch) {
        while writes.has_capacity()
            && let Some(deletion) = self.requests.pop_deletion()
        {
            for node in &deletion.nodes {
                if self.has_waiting_entry(&node.lock) {
                    self.requests.push_listing(node.lock.clone());
                }
            }
            let ops = deletion.nodes.iter().map(|node| WriteOp::Delete(node.path.clone())).collect();
            writes.push(Mutation::DeleteNodes(deletion), ops);
        }
    }

    fn add_creates(&mut self, writes: &mut WriteBatch) {
        while writes.has_capacity()
            && let Some(id) = self.requests.pop_create()
        {
            if self.can_send_create(id) {
                let parent_exists = self.locks[&self.entries[id].all_nodes()[0].lock].parent_exists;
                writes.push(Mutation::CreateNodes(id), self.prepare_create(id));
                self.entries[id].set_token_offset(0);
                if parent_exists
                    && self.entries[id].is_semaphore()
                    && self.requests.write_mode() == WriteMode::Combined
                {
                    self.add_permit_creates(writes, id);
                }
            }
        }
    }

    /// Each permit of a semaphore is an entry of its own, so the entries that follow `first` share its `multi`.
    /// The `multi` is atomic, which keeps their order.
    fn add_permit_creates(&mut self, writes: &mut WriteBatch, first: EntryId) {
        let (mode, lock) = (self.entries[first].mode(), self.entries[first].nodes()[0].lock.clone());
        // A node that can't publish its holder is identified by the token at offset 0.
        let is_batchable = |entry: &QueueEntry| {
            entry.is_semaphore()
                && entry.mode() == mode
                && matches!(entry.nodes(), [node] if node.recipe.allows_data_changes())
        };
        let mut previous = first;
        for offset in 1..MAX_PERMITS_PER_MULTI {
            let next = self.locks[&lock].get_entry_after(previous).filter(|&next| {
                is_batchable(&self.entries[previous])
                    && is_batchable(&self.entries[next])
                    && self.entries[next].state() == EntryState::Unsent
            });
            let Some(next) = next.filter(|_| writes.has_capacity()) else { return };
            writes.push(Mutation::CreateNodes(next), self.prepare_create(next));
            self.entries[next].set_token_offset(offset);
            previous = next;
        }
    }

    /// If this is false for an unsent entry, its create is queued again once the previous entry is created or
    /// removed, or the sequence counter restarts.
    fn can_send_create(&self, id: EntryId) -> bool {
        let entry = &self.entries[id];
        entry.state() == EntryState::Unsent
            && entry.nodes().iter().all(|node| {
                let previous = self.locks[&node.lock].get_entry_before(id);
                !self.locks.is_exhausted(&node.lock)
                    && previous.is_none_or(|previous| self.entries[previous].is_created())
            })
    }

    /// Returns the ops that create the entry's nodes, and queues the listings that follow them.
    fn prepare_create(&mut self, id: EntryId) -> Vec<WriteOp> {
        let entry = &self.entries[id];
        let is_cached = entry.kind() != EntryKind::Regular;
        let data = NodeData::new(entry.owner(), is_cached, Vec::new()).encode();
        let mut ops = Vec::with_capacity(2);
        for node in entry.nodes() {
            let lock = &self.locks[&node.lock];
            let follows_conflicting_entry = lock
                .get_entry_before(id)
                .is_some_and(|previous| self.entries[previous].blocks_until_released(entry.mode()));
            // The delete of a conflicting local entry queues its own listing, and a new parent has no other child.
            if !follows_conflicting_entry && (lock.parent_exists || is_cached) {
                self.requests.push_listing(node.lock.clone());
            }
            if !lock.parent_exists {
                let persistent = node.recipe.requires_persistent_parent();
                ops.push(WriteOp::CreateParent { path: node.lock.to_string(), persistent });
            }
            if is_cached {
                self.locks.set_needs_child_watch(&node.lock, true);
            }
            let prefix = [&node.lock, "/", entry.prefix(), &node.suffix].concat();
            ops.push(WriteOp::CreateLockNode { prefix, data: data.clone() });
        }
        for node in entry.catalog_nodes() {
            if !self.locks[&node.lock].parent_exists {
                ops.push(WriteOp::CreateParent { path: node.lock.to_string(), persistent: false });
                // The batch's other intents must not create the directory again.
                self.locks.set_parent_exists(&node.lock, true);
            }
            let prefix = [&node.lock, "/", entry.prefix(), &node.suffix].concat();
            ops.push(WriteOp::CreateLockNode { prefix, data: data.clone() });
        }
        self.queue_catalog_listing(id);
        if self.entries[id].kind() == EntryKind::Catalog {
            self.intents.insert_entry(id);
        }
        self.entries[id].mark_creating(self.now);
        ops
    }

    /// Returns the dequeued entries, including those whose data is already current.
    fn add_publishes(&mut self, writes: &mut WriteBatch) -> Vec<EntryId> {
        let mut entries = Vec::new();
        while writes.has_capacity()
            && let Some(id) = self.requests.pop_publish()
        {
            if let Some((tokens, ops)) = self.build_publish_ops(id) {
                // A try-once that reads this data does not wait for the delete.
                self.entries[id].limit_release_mode(ReleaseMode::Synchronous);
                writes.push(Mutation::PublishHolders(id, tokens), ops);
            }
            entries.push(id);
        }
        entries
    }

    /// These have their own `multi`, since a delete fails if another client has created a child.
    fn send_parent_deletes(&mut self, max_count: usize) {
        let mut writes = WriteBatch::default();
        while writes.has_capacity()
            && writes.count_mutations() < max_count
            && let Some(path) = self.requests.pop_parent_delete()
        {
            // The lock may have come into use since the delete was queued.
            if self.locks.is_idle(&path) || self.locks.is_exhausted(&path) {
                let ops = vec![WriteOp::Delete(path.to_string())];
                writes.push(Mutation::DeleteParent(path), ops);
            }
        }
        self.send_writes(writes);
    }

    fn send_writes(&mut self, writes: WriteBatch) {
        for (ops, mutations) in writes.into_multis(self.requests.write_mode()) {
            tracing::trace!(op_count = ops.len(), "sending a multi");
            self.send_request(Request::Write(ops), SentRequest::Write(mutations));
        }
    }

    fn send_reads(&mut self) {
        let mut reads = self.send_catalog_reads();
        for path in self.requests.take_listings() {
            let Some(lock) = self.locks.get(&path) else { continue };
            let query = Query::Children(path.to_string());
            if lock.needs_child_watch && !self.watches.contains(&query) {
                self.send_watch(query, WatchTarget::Children(path));
            } else {
                reads.push((query, ReadPurpose::Listing(path)));
            }
        }
        for (node_path, callers) in self.requests.take_owner_reads() {
            reads.push((Query::Data(node_path), ReadPurpose::Owner(callers)));
        }
        for id in self.requests.take_polls() {
            let queries = self.build_own_node_queries(id);
            reads.extend(queries.map(|(lock, query)| (query, ReadPurpose::Poll(id, lock))));
        }

        if !reads.is_empty() {
            let (queries, purposes) = reads.into_iter().unzip();
            self.send_request(Request::Read(queries), SentRequest::Read(purposes));
        }
    }

    fn send_predecessor_watches(&mut self) {
        for path in self.requests.take_predecessor_watches() {
            if let Some(predecessor) = self.locks.get(&path).and_then(|lock| lock.predecessor.clone()) {
                self.send_watch(Query::Data(predecessor), WatchTarget::Predecessor(path));
            }
        }
    }
}
