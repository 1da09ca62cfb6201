//! Recovery after a create with an unknown outcome.
//!
//! After the barrier heartbeat, the entry's locks are listed and its nodes are identified by their UUID, as
//! in Curator's protected mode.
//!
//! A create can be applied even after the barrier. A partitioned follower may forward it late, together with
//! our earlier attempt to resume the session there, and the leader then assigns the session to that follower.
//! The resulting orphaned node would block its lock until the session ends. The reassignment makes our next
//! write or heartbeat fail, so a `getEphemerals` after each suspension finds every orphaned node.

use std::collections::BTreeSet;

use super::{batching::MAX_PERMITS_PER_MULTI, components::Engine};
use crate::{
    lock::{
        catalog::build_directory_name,
        state::{
            entry::{EntryKind, EntryState},
            ids::{EntryId, LockPath, split_node_path},
            in_flight::SentRequest,
            write_batch::{Deletion, Mutation, NodeToDelete},
        },
    },
    model::LockName,
    zookeeper::{Query, ReadResult, Request},
};

impl Engine {
    pub(super) fn send_recovery_reads(&mut self) {
        for id in self.requests.take_recovery_listings() {
            let queries =
                self.entries[id].all_nodes().iter().map(|node| Query::Children(node.lock.to_string()));
            self.send_request(Request::Read(queries.collect()), SentRequest::RecoveryListing(id));
        }
        for (id, paths) in self.requests.take_zxid_reads() {
            let request = Request::Read(vec![Query::Data(paths[0].clone())]);
            self.send_request(request, SentRequest::ZxidRead(id, paths));
        }
    }

    /// `listings` has the children of each of the entry's locks, read after the barrier.
    pub(super) fn handle_recovery_listings(&mut self, id: EntryId, listings: Vec<ReadResult>) {
        let entry = &self.entries[id];
        let paths = Vec::from_iter(entry.all_nodes().iter().zip(listings).map(|(node, listing)| {
            let prefix = [entry.prefix(), &node.suffix].concat();
            let ReadResult::Children(children) = listing else { return None };
            let child = children.into_iter().find(|child| child.starts_with(&prefix))?;
            Some(format!("{}/{child}", node.lock))
        }));
        tracing::debug!(entry = ?id, ?paths, "listed the nodes of a create with an unknown outcome");
        if paths.iter().all(Option::is_none) {
            self.retry_create(id);
        } else if paths.iter().all(Option::is_some) {
            entry.nodes().iter().for_each(|node| self.requests.push_listing(node.lock.clone()));
            self.queue_catalog_listing(id);
            self.requests.push_zxid_read(id, paths.into_iter().flatten().collect());
        } else {
            self.discard_recovered_nodes(id, paths);
        }
    }

    pub(super) fn handle_zxid_read(&mut self, id: EntryId, paths: Vec<String>, result: &ReadResult) {
        let (entry, lock) = (&self.entries[id], &self.entries[id].all_nodes()[0].lock);
        let previous = self.locks[lock].get_entry_before(id);
        if !split_node_path(&paths[0]).1.starts_with(entry.prefix()) {
            // `retry_create` of an earlier permit has replaced this entry's prefix.
            return self.retry_create(id);
        } else if previous.is_some_and(|previous| !self.entries[previous].is_created()) {
            // The permits of one `multi` are recovered in order.
            return self.requests.push_recovery_listing(id);
        }
        match result {
            ReadResult::Node(node) => self.handle_nodes_created(id, paths, node.created_zxid),
            _ => self.discard_recovered_nodes(id, paths.into_iter().map(Some)),
        }
    }

    /// Sends the create again under a new prefix, so that a node of the first attempt counts as orphaned.
    fn retry_create(&mut self, id: EntryId) {
        let prefix = self.generate_node_prefix();
        self.entries[id].replace_prefix(prefix);
        // Later permits of the same `multi` must not keep nodes that would precede this entry's new one.
        let lock = self.entries[id].all_nodes()[0].lock.clone();
        let later_entries =
            self.locks[&lock].entries.range(id..).skip(1).take(MAX_PERMITS_PER_MULTI).copied();
        for later in Vec::from_iter(later_entries) {
            if matches!(self.entries[later].state(), EntryState::Creating { .. }) {
                let prefix = self.generate_node_prefix();
                self.entries[later].replace_prefix(prefix);
                self.requests.push_orphan_scan();
            }
        }
        self.retry_mutation(Mutation::CreateNodes(id));
    }

    /// For an entry that lost a node before its recovery completed.
    fn discard_recovered_nodes(&mut self, id: EntryId, paths: impl IntoIterator<Item = Option<String>>) {
        self.entries[id].set_node_paths(paths);
        self.entries[id].mark_unsent();
        self.replace_entry(id);
    }

    /// `ephemeral_paths` has all the session's nodes. No write may be in flight.
    pub(super) fn delete_orphaned_nodes(&mut self, mut ephemeral_paths: Vec<String>) {
        let prefixes = BTreeSet::from_iter(self.entries.iter().map(|(_, entry)| entry.prefix()));
        let queued_deletes = self.requests.iter_deletions().flat_map(|deletion| &deletion.nodes);
        let queued_deletes = BTreeSet::from_iter(queued_deletes.map(|node| &node.path));
        ephemeral_paths.retain(|path| {
            let child = split_node_path(path).1;
            // All prefixes have one length, so only the greatest one up to `child` can match it.
            let has_entry =
                prefixes.range(..=child).next_back().is_some_and(|prefix| child.starts_with(prefix));
            !has_entry && !queued_deletes.contains(path)
        });

        for path in ephemeral_paths {
            tracing::debug!(path, "deleting an orphaned node");
            let lock: LockPath = split_node_path(&path).0.into();
            let name = match lock == self.intents_path || lock == self.sellers_path {
                true => Some(build_directory_name(split_node_path(&lock).1)),
                false => self.namespace.resolve_name(&lock).and_then(|name| LockName::new(&name).ok()),
            };
            self.locks.begin_orphan_delete(&lock, &name.expect("a lock's path resolves to its name"));
            let nodes = vec![NodeToDelete { lock, path, reserved_bytes: 0 }];
            self.requests.push_deletion(Deletion { nodes, kind: EntryKind::Regular, releaser: None });
        }
    }
}
