//! An entry that holds its locks for [`PUBLISH_DELAY`] publishes its holders in its nodes' data, and then
//! watches or polls those nodes for a force-release or a delete. A shorter hold sends neither request.

use std::time::Duration;

use super::components::Engine;
use crate::{
    lock::{
        data::{NodeData, PublishedHolder},
        state::{
            entry::{EntryKind, EntryState},
            ids::{EntryId, LockPath},
            lock_node::NodeState,
            timers::Timer,
            watch_registry::WatchTarget,
        },
    },
    zookeeper::{POLL_INTERVAL, Query, ReadResult, WriteError, WriteOp},
};

/// The delay between a change of an entry's holders and the `setData` that publishes it.
pub const PUBLISH_DELAY: Duration = Duration::from_millis(100);

impl Engine {
    pub(super) fn schedule_publish(&mut self, id: EntryId) {
        if self.entries[id].kind() == EntryKind::Regular {
            self.timers.set_if_unset(Timer::Publish(id), self.now + PUBLISH_DELAY);
        }
    }

    /// Publishes with the next batch, unless the entry has been removed.
    pub(super) fn queue_publish(&mut self, id: EntryId) {
        if self.entries.contains(id) {
            self.timers.cancel(Timer::Publish(id));
            self.requests.push_publish(id);
        }
    }

    /// Returns the holders' tokens and the ops that publish them. `None` if no write is needed or possible.
    pub(super) fn build_publish_ops(&self, id: EntryId) -> Option<(Vec<i64>, Vec<WriteOp>)> {
        let entry = &self.entries[id];
        let EntryState::Created { sent_at, .. } = entry.state() else { return None };
        let mut holders = Vec::from_iter(entry.holders().iter().map(|&caller| &self.leases[caller]));
        // A reentrant lease has its parent's token, and is not published separately.
        holders.sort_by_key(|holder| (holder.lease.token, holder.granted_at));
        holders.dedup_by_key(|holder| holder.lease.token);
        let tokens = Vec::from_iter(holders.iter().map(|holder| holder.lease.token));
        let mut writable_nodes =
            entry.nodes().iter().filter(|node| node.recipe.allows_data_changes()).peekable();
        if tokens == entry.published_tokens() || writable_nodes.peek().is_none() {
            return None;
        }
        let holders = holders.into_iter().map(|holder| PublishedHolder {
            owner: holder.owner.to_string(),
            token: holder.lease.token,
            waited_ms: (holder.granted_at - sent_at).as_millis() as u64,
            force_release: holder.is_revoked(),
        });
        let data = NodeData::new(entry.owner(), false, holders.collect()).encode();
        // The version check prevents overwriting a force-release that has not been read yet.
        let ops = writable_nodes.map(|node| {
            Some(WriteOp::SetData { path: node.path.clone()?, data: data.clone(), version: node.version? })
        });
        Some((tokens, ops.collect::<Option<_>>()?))
    }

    pub(super) fn handle_publish_error(&mut self, id: EntryId, write_index: usize, error: &WriteError) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        match error {
            WriteError::NoNode => self.replace_entry(id),
            // The other client's change fires our watch, and the following read queues the publish again.
            WriteError::BadVersion => entry.invalidate_version(write_index),
            _ => {}
        }
    }

    /// A `getData` for each of the entry's acquired nodes. Empty if the entry has been removed.
    pub(super) fn build_own_node_queries(&self, id: EntryId) -> impl Iterator<Item = (LockPath, Query)> {
        let nodes = self.entries.get(id).into_iter().flat_map(|entry| entry.nodes());
        nodes
            .filter(|node| node.state == NodeState::Acquired)
            .filter_map(|node| Some((node.lock.clone(), Query::Data(node.path.clone()?))))
    }

    pub(super) fn watch_own_nodes(&mut self, id: EntryId) {
        if !self.watches.can_watch_own_nodes() {
            return self.schedule_poll(id);
        }
        for (lock, query) in Vec::from_iter(self.build_own_node_queries(id)) {
            self.send_watch(query, WatchTarget::OwnNode(id, lock));
        }
        if self.get_locks_with_rules(id).next().is_some() {
            self.schedule_poll(id);
        }
    }

    /// All entries share one timer, so that their reads share requests.
    pub(super) fn schedule_poll(&mut self, id: EntryId) {
        if self.entries.contains(id) {
            self.watches.add_polled_entry(id);
            self.timers.set_if_unset(Timer::Poll, self.now + POLL_INTERVAL);
        }
    }

    pub(super) fn handle_poll_timer(&mut self) {
        for id in self.watches.take_polled_entries() {
            for lock in Vec::from_iter(self.get_locks_with_rules(id)) {
                self.requests.push_listing(lock);
            }
            self.requests.push_poll(id);
        }
    }

    pub(super) fn handle_own_node_read(&mut self, id: EntryId, lock: &LockPath, result: ReadResult) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let node = match result {
            ReadResult::Node(node) => node,
            ReadResult::Missing => return self.replace_entry(id),
            _ => return,
        };
        let (published, force_releases) =
            NodeData::decode(&node.data).map_or_default(|data| (data.holders, data.force_releases));
        if entry.handle_node_data(lock, node.version, published.iter().map(|holder| holder.token)) {
            self.queue_publish(id);
        }
        for caller in self.entries[id].holders().clone() {
            let holder = &self.leases[caller];
            let is_force_released =
                published.iter().any(|other| other.force_release && other.token == holder.lease.token);
            if is_force_released && !holder.is_revoked() {
                // A sidecar of an earlier release records no requester.
                let request = force_releases.iter().find(|request| request.token == holder.lease.token);
                self.revoke_lease(
                    caller,
                    "was force-released by an operator",
                    Some(request.cloned().unwrap_or_default()),
                );
            }
        }
    }
}
