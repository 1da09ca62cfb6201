//! All queue entries of this sidecar, by id.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Index, IndexMut},
};

use super::{entry::QueueEntry, ids::EntryId};

#[derive(Default)]
pub struct EntryTable {
    /// Boxed, since ascending keys leave the map's nodes half empty.
    entries: BTreeMap<EntryId, Box<QueueEntry>>,
    next_id: u64,
    /// Acquired entries whose next grant would be valid for longer than the session is known to be alive.
    awaiting_heartbeat: BTreeSet<EntryId>,
}

impl EntryTable {
    pub fn insert(&mut self, entry: QueueEntry) -> EntryId {
        let id = EntryId(self.next_id);
        self.next_id += 1;
        self.entries.insert(id, Box::new(entry));
        id
    }

    pub fn remove(&mut self, id: EntryId) -> QueueEntry {
        self.awaiting_heartbeat.remove(&id);
        *self.entries.remove(&id).expect("an entry is removed once")
    }

    pub fn get(&self, id: EntryId) -> Option<&QueueEntry> {
        self.entries.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: EntryId) -> Option<&mut QueueEntry> {
        self.entries.get_mut(&id).map(Box::as_mut)
    }

    pub fn contains(&self, id: EntryId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (EntryId, &QueueEntry)> {
        self.entries.iter().map(|(&id, entry)| (id, &**entry))
    }

    pub fn list_ids(&self) -> Vec<EntryId> {
        self.entries.keys().copied().collect()
    }

    pub fn mark_awaiting_heartbeat(&mut self, id: EntryId) {
        self.awaiting_heartbeat.insert(id);
    }

    pub fn clear_awaiting_heartbeat(&mut self, id: EntryId) {
        self.awaiting_heartbeat.remove(&id);
    }

    pub fn is_awaiting_heartbeat(&self, id: EntryId) -> bool {
        self.awaiting_heartbeat.contains(&id)
    }

    pub fn take_awaiting_heartbeat(&mut self) -> BTreeSet<EntryId> {
        std::mem::take(&mut self.awaiting_heartbeat)
    }
}

impl Index<EntryId> for EntryTable {
    type Output = QueueEntry;

    fn index(&self, id: EntryId) -> &QueueEntry {
        self.get(id).expect("an entry outlives its callers and its create")
    }
}

impl IndexMut<EntryId> for EntryTable {
    fn index_mut(&mut self, id: EntryId) -> &mut QueueEntry {
        self.get_mut(id).expect("an entry outlives its callers and its create")
    }
}
