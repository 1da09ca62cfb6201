//! A seller's view of the intents: which items they exclude, and which of them may wait for its node.

use std::collections::BTreeMap;

use super::ids::EntryId;
use crate::lock::{catalog::parse_intent, request::ExcludedItems};

/// Listings are numbered, so that an intent's age can be compared without reading its `czxid`.
#[derive(Default)]
pub struct IntentTable {
    listing_count: u64,
    /// Each intent in the last listing, and the number of the first listing that had it.
    intents: BTreeMap<String, u64>,
    /// Our catalog entries, and the number of the last listing before each one's create.
    entries: BTreeMap<EntryId, u64>,
}

impl IntentTable {
    /// Call this whenever the entry's create is sent.
    pub fn insert_entry(&mut self, id: EntryId) {
        self.entries.insert(id, self.listing_count);
    }

    pub fn remove_entry(&mut self, id: EntryId) {
        self.entries.remove(&id);
        if self.entries.is_empty() {
            self.intents.clear();
        }
    }

    pub fn list_entries(&self) -> Vec<EntryId> {
        self.entries.keys().copied().collect()
    }

    pub fn has_entries(&self) -> bool {
        !self.entries.is_empty()
    }

    pub fn handle_listing(&mut self, children: Vec<String>) -> ExcludedItems {
        self.listing_count += 1;
        let intents = children.into_iter().map(|child| {
            let first_listing = self.intents.get(&child).copied().unwrap_or(self.listing_count);
            (child, first_listing)
        });
        self.intents = intents.collect();
        ExcludedItems::new(self.intents.keys().filter_map(|child| parse_intent(child)).collect())
    }

    /// Whether an intent may be newer than the entry's node, and so may wait for its delete.
    pub fn has_newer_intent(&self, id: EntryId) -> bool {
        self.intents.values().any(|&first_listing| first_listing > self.entries[&id])
    }
}
