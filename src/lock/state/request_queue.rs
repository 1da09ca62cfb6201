//! ZooKeeper requests that wait for the next batch. Equal requests are merged.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem::take,
};

use super::{
    ids::{EntryId, LockPath},
    write_batch::{Deletion, WriteMode},
};
use crate::lock::request::CallerId;

/// A read for the catalog lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CatalogRead {
    /// List and watch the intents.
    Intents,
    /// Watch our seller nodes.
    OwnSellers,
    /// List the sellers.
    Sellers,
    /// Read the sellers that may be older than one of our intents, or else watch the oldest.
    OlderSellers,
}

#[derive(Default)]
pub struct RequestQueue {
    deletions: VecDeque<Deletion>,
    /// Deletions that wait for a create, so that they don't occupy a batch that would delay it.
    batched_deletions: VecDeque<Deletion>,
    /// Deletions that ZooKeeper rejected. They are retried after each heartbeat.
    denied_deletions: VecDeque<Deletion>,
    /// Entries whose create may be ready to send.
    creates: BTreeSet<EntryId>,
    /// Entries whose holders may differ from the published ones.
    publishes: BTreeSet<EntryId>,
    parent_deletes: BTreeSet<LockPath>,
    write_mode: WriteMode,

    /// Locks that need a `getChildren`.
    listings: BTreeSet<LockPath>,
    predecessor_watches: BTreeSet<LockPath>,
    catalog_reads: BTreeSet<CatalogRead>,
    /// Entries whose own nodes are to be read.
    polls: BTreeSet<EntryId>,
    /// The path of a holder's node, and the callers whose `LOCK_BUSY` error needs its `owner`.
    owner_reads: BTreeMap<String, Vec<CallerId>>,

    /// Entries whose create has an unknown outcome.
    recovery_listings: BTreeSet<EntryId>,
    /// Entries whose nodes were recovered, with their paths, and whose zxid is still unknown.
    zxid_reads: Vec<(EntryId, Vec<String>)>,
    /// The connection was suspended, so the session may own orphaned nodes.
    needs_orphan_scan: bool,
}

impl RequestQueue {
    pub fn push_deletion(&mut self, deletion: Deletion) {
        self.deletions.push_back(deletion);
    }

    pub fn pop_deletion(&mut self) -> Option<Deletion> {
        self.deletions.pop_front()
    }

    pub fn push_batched_deletion(&mut self, deletion: Deletion) {
        self.batched_deletions.push_back(deletion);
    }

    pub fn flush_batched_deletions(&mut self) {
        self.deletions.append(&mut self.batched_deletions);
    }

    pub fn push_denied_deletion(&mut self, deletion: Deletion) {
        self.denied_deletions.push_back(deletion);
    }

    pub fn retry_denied_deletions(&mut self) {
        self.deletions.append(&mut self.denied_deletions);
    }

    /// Includes batched and denied deletions.
    pub fn iter_deletions(&self) -> impl Iterator<Item = &Deletion> {
        self.deletions.iter().chain(&self.batched_deletions).chain(&self.denied_deletions)
    }

    pub fn push_create(&mut self, id: EntryId) {
        self.creates.insert(id);
    }

    pub fn has_creates(&self) -> bool {
        !self.creates.is_empty()
    }

    /// Returns the oldest entry first.
    pub fn pop_create(&mut self) -> Option<EntryId> {
        self.creates.pop_first()
    }

    pub fn push_publish(&mut self, id: EntryId) {
        self.publishes.insert(id);
    }

    pub fn pop_publish(&mut self) -> Option<EntryId> {
        self.publishes.pop_first()
    }

    /// Drops the queued create and publish of a removed entry.
    pub fn cancel_entry_writes(&mut self, id: EntryId) {
        self.creates.remove(&id);
        self.publishes.remove(&id);
    }

    /// The entries that have a queued create or publish.
    pub fn iter_entry_writes(&self) -> impl Iterator<Item = EntryId> {
        self.creates.iter().chain(&self.publishes).copied()
    }

    pub fn push_parent_delete(&mut self, lock: LockPath) {
        self.parent_deletes.insert(lock);
    }

    pub fn pop_parent_delete(&mut self) -> Option<LockPath> {
        self.parent_deletes.pop_first()
    }

    pub fn write_mode(&self) -> WriteMode {
        self.write_mode
    }

    pub fn set_write_mode(&mut self, mode: WriteMode) {
        self.write_mode = mode;
    }

    pub fn push_listing(&mut self, lock: LockPath) {
        self.listings.insert(lock);
    }

    pub fn has_listing(&self, lock: &str) -> bool {
        self.listings.contains(lock)
    }

    pub fn take_listings(&mut self) -> BTreeSet<LockPath> {
        take(&mut self.listings)
    }

    pub fn push_predecessor_watch(&mut self, lock: LockPath) {
        self.predecessor_watches.insert(lock);
    }

    pub fn take_predecessor_watches(&mut self) -> BTreeSet<LockPath> {
        take(&mut self.predecessor_watches)
    }

    pub fn push_catalog_read(&mut self, read: CatalogRead) {
        self.catalog_reads.insert(read);
    }

    pub fn take_catalog_reads(&mut self) -> BTreeSet<CatalogRead> {
        take(&mut self.catalog_reads)
    }

    pub fn push_poll(&mut self, id: EntryId) {
        self.polls.insert(id);
    }

    pub fn take_polls(&mut self) -> BTreeSet<EntryId> {
        take(&mut self.polls)
    }

    pub fn push_owner_read(&mut self, node_path: String, caller: CallerId) {
        self.owner_reads.entry(node_path).or_default().push(caller);
    }

    pub fn take_owner_reads(&mut self) -> BTreeMap<String, Vec<CallerId>> {
        take(&mut self.owner_reads)
    }

    pub fn push_recovery_listing(&mut self, id: EntryId) {
        self.recovery_listings.insert(id);
    }

    pub fn take_recovery_listings(&mut self) -> BTreeSet<EntryId> {
        take(&mut self.recovery_listings)
    }

    pub fn push_zxid_read(&mut self, id: EntryId, node_paths: Vec<String>) {
        self.zxid_reads.push((id, node_paths));
    }

    pub fn take_zxid_reads(&mut self) -> Vec<(EntryId, Vec<String>)> {
        take(&mut self.zxid_reads)
    }

    /// The entries that have a queued recovery request.
    pub fn iter_recoveries(&self) -> impl Iterator<Item = EntryId> {
        self.recovery_listings.iter().copied().chain(self.zxid_reads.iter().map(|&(id, _)| id))
    }

    pub fn push_orphan_scan(&mut self) {
        self.needs_orphan_scan = true;
    }

    /// Returns whether a scan was queued.
    pub fn take_orphan_scan(&mut self) -> bool {
        take(&mut self.needs_orphan_scan)
    }
}
