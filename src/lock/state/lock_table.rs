//! The locks that this sidecar uses or has recently used, by path.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Bound, Index},
    time::Instant,
};

use super::ids::{EntryId, LockPath};
use crate::model::LockName;

pub struct Lock {
    pub name: LockName,
    /// This sidecar's entries, in queue order.
    pub entries: BTreeSet<EntryId>,
    /// For `%intents` and `%sellers`, which have no queue: the number of our entries' nodes in the directory.
    pub catalog_node_count: usize,
    /// The number of our nodes whose delete is not confirmed yet.
    pub pending_delete_count: usize,
    /// The last known state of the parent znode. A wrong value costs one round trip.
    pub parent_exists: bool,
    /// Whether the ACL has denied a create of the parent.
    was_parent_create_denied: bool,
    /// The path of the first contender in the last listing, if one of our entries was waiting.
    pub first_contender: Option<String>,
    /// The path that our first blocked entry watches. Our later entries can't acquire before that one.
    pub predecessor: Option<String>,
    /// Whether `predecessor` has published a holder, which ends its deferred release.
    pub is_predecessor_published: bool,
    /// The time of our last deferred release.
    pub released_at: Option<Instant>,
    /// The send time of the last `getChildren` that showed one of our entries as blocked.
    pub blocked_at: Option<Instant>,
    /// Whether `getChildren` must set a watch.
    pub needs_child_watch: bool,
}

impl Lock {
    fn new(name: LockName) -> Self {
        Self {
            name,
            entries: BTreeSet::new(),
            catalog_node_count: 0,
            pending_delete_count: 0,
            parent_exists: false,
            was_parent_create_denied: false,
            first_contender: None,
            predecessor: None,
            is_predecessor_published: false,
            released_at: None,
            blocked_at: None,
            needs_child_watch: false,
        }
    }

    pub fn get_entry_before(&self, id: EntryId) -> Option<EntryId> {
        self.entries.range(..id).next_back().copied()
    }

    pub fn get_entry_after(&self, id: EntryId) -> Option<EntryId> {
        self.entries.range((Bound::Excluded(id), Bound::Unbounded)).next().copied()
    }

    fn is_unused(&self) -> bool {
        self.entries.is_empty() && self.catalog_node_count == 0 && self.pending_delete_count == 0
    }
}

#[derive(Default)]
pub struct LockTable {
    locks: BTreeMap<LockPath, Box<Lock>>,
    /// Exactly the locks with no entry and no pending delete.
    idle_since: BTreeMap<LockPath, Instant>,
    /// Locks whose sequence counter is nearly exhausted. Creates wait until the parent has been deleted.
    exhausted: BTreeSet<LockPath>,
}

impl LockTable {
    pub fn get(&self, path: &str) -> Option<&Lock> {
        self.locks.get(path).map(Box::as_ref)
    }

    pub fn is_empty(&self) -> bool {
        self.locks.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&LockPath, &Lock)> {
        self.locks.iter().map(|(path, lock)| (path, &**lock))
    }

    /// Shares the allocation of `path` if the lock is in the table.
    pub fn intern_path(&self, path: &str) -> LockPath {
        self.locks.get_key_value(path).map_or_else(|| path.into(), |(key, _)| key.clone())
    }

    pub fn get_last_entry(&self, path: &str) -> Option<EntryId> {
        self.get(path)?.entries.last().copied()
    }

    pub fn add_entry(&mut self, path: &LockPath, name: &LockName, id: EntryId) {
        self.activate(path, name).entries.insert(id);
    }

    pub fn remove_entry(&mut self, path: &LockPath, id: EntryId, now: Instant) {
        self.get_mut(path).entries.remove(&id);
        self.mark_idle_if_unused(path, now);
    }

    pub fn add_catalog_node(&mut self, directory: &LockPath, name: &LockName) {
        self.activate(directory, name).catalog_node_count += 1;
    }

    pub fn remove_catalog_node(&mut self, directory: &LockPath, now: Instant) {
        self.get_mut(directory).catalog_node_count -= 1;
        self.mark_idle_if_unused(directory, now);
    }

    /// Keeps the lock in use until [`Self::complete_delete`].
    pub fn begin_delete(&mut self, path: &LockPath) {
        self.get_mut(path).pending_delete_count += 1;
    }

    /// Like [`Self::begin_delete`], for a node whose lock may not be in the table.
    pub fn begin_orphan_delete(&mut self, path: &LockPath, name: &LockName) {
        self.activate(path, name).parent_exists = true;
        self.begin_delete(path);
    }

    pub fn complete_delete(&mut self, path: &LockPath, now: Instant) {
        self.get_mut(path).pending_delete_count -= 1;
        self.mark_idle_if_unused(path, now);
    }

    pub fn remove(&mut self, path: &str) {
        self.idle_since.remove(path);
        self.exhausted.remove(path);
        self.locks.remove(path);
    }

    /// Discards all state that belongs to the expired session. Every entry must have been removed.
    pub fn handle_session_expired(&mut self, now: Instant) {
        for (path, lock) in &mut self.locks {
            assert!(lock.entries.is_empty(), "{path} has an entry of the expired session");
            lock.pending_delete_count = 0;
            lock.predecessor = None;
            lock.blocked_at = None;
            lock.needs_child_watch = false;
            self.idle_since.insert(path.clone(), now);
        }
    }

    pub fn set_parent_exists(&mut self, path: &str, exists: bool) {
        self.get_mut(path).parent_exists = exists;
    }

    /// Returns whether a create of the parent had been denied before.
    pub fn mark_parent_create_denied(&mut self, path: &str) -> bool {
        std::mem::replace(&mut self.get_mut(path).was_parent_create_denied, true)
    }

    pub fn set_first_contender(&mut self, path: &str, contender: Option<String>) {
        self.get_mut(path).first_contender = contender;
    }

    /// Returns the previous predecessor if it differs.
    pub fn replace_predecessor(&mut self, path: &str, predecessor: Option<String>) -> Option<String> {
        let lock = self.get_mut(path);
        lock.is_predecessor_published &= lock.predecessor == predecessor;
        std::mem::replace(&mut lock.predecessor, predecessor)
            .filter(|old| lock.predecessor.as_ref() != Some(old))
    }

    pub fn mark_predecessor_published(&mut self, path: &str) {
        self.get_mut(path).is_predecessor_published = true;
    }

    pub fn mark_released(&mut self, path: &str, now: Instant) {
        self.get_mut(path).released_at = Some(now);
    }

    pub fn mark_blocked(&mut self, path: &str, listing_sent_at: Instant) {
        self.get_mut(path).blocked_at = Some(listing_sent_at);
    }

    pub fn set_needs_child_watch(&mut self, path: &str, is_needed: bool) {
        self.get_mut(path).needs_child_watch = is_needed;
    }

    pub fn is_idle(&self, path: &str) -> bool {
        self.idle_since.contains_key(path)
    }

    /// Each idle lock, with the time at which it became idle.
    pub fn iter_idle(&self) -> impl Iterator<Item = (&LockPath, Instant)> {
        self.idle_since.iter().map(|(path, &since)| (path, since))
    }

    pub fn is_exhausted(&self, path: &str) -> bool {
        self.exhausted.contains(path)
    }

    pub fn iter_exhausted(&self) -> impl Iterator<Item = &LockPath> {
        self.exhausted.iter()
    }

    pub fn mark_exhausted(&mut self, path: &LockPath) {
        self.exhausted.insert(path.clone());
    }

    /// Returns whether the lock was marked as exhausted.
    pub fn clear_exhausted(&mut self, path: &str) -> bool {
        self.exhausted.remove(path)
    }

    /// Whether any lock is idle or exhausted.
    pub fn needs_sweep(&self) -> bool {
        !self.idle_since.is_empty() || !self.exhausted.is_empty()
    }

    fn activate(&mut self, path: &LockPath, name: &LockName) -> &mut Lock {
        self.idle_since.remove(path);
        self.locks.entry(path.clone()).or_insert_with(|| Box::new(Lock::new(name.clone())))
    }

    fn mark_idle_if_unused(&mut self, path: &LockPath, now: Instant) {
        if self[path].is_unused() {
            self.idle_since.insert(path.clone(), now);
        }
    }

    fn get_mut(&mut self, path: &str) -> &mut Lock {
        self.locks.get_mut(path).expect("a lock outlives its entries and pending deletes")
    }

    pub fn check_invariants(&self) {
        let unused = self.iter().filter(|(_, lock)| lock.is_unused()).map(|(path, _)| path);
        assert!(unused.eq(self.idle_since.keys()), "the idle locks differ from the unused locks");
        assert!(
            self.exhausted.iter().all(|path| self.locks.contains_key(path)),
            "an exhausted lock is unknown"
        );
    }
}

impl<Path: AsRef<str> + ?Sized> Index<&Path> for LockTable {
    type Output = Lock;

    fn index(&self, path: &Path) -> &Lock {
        self.get(path.as_ref()).expect("a lock outlives its entries and pending deletes")
    }
}
