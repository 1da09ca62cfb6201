//! The session's watches, and the entries that poll their nodes instead.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

use super::ids::{EntryId, LockPath};
use crate::zookeeper::{Query, WatchPriority};

/// With this many watches, further holders poll their nodes in a few large reads, which costs less.
pub const MAX_OWN_NODE_WATCHES: usize = 500;

#[derive(Clone, Debug)]
pub enum WatchTarget {
    Children(LockPath),
    Predecessor(LockPath),
    /// The entry's node in this lock, watched for a force-release or a delete by another client.
    OwnNode(EntryId, LockPath),
    /// The children of `%intents`, or its creation.
    Intents,
    /// A seller node: our own, or one that an intent waits for.
    Seller,
}

impl WatchTarget {
    pub fn get_priority(&self) -> WatchPriority {
        match self {
            Self::Children(_) | Self::Predecessor(_) | Self::Intents | Self::Seller => WatchPriority::High,
            Self::OwnNode(..) => WatchPriority::Low,
        }
    }
}

#[derive(Default)]
pub struct WatchRegistry {
    /// Includes watches whose request is in flight.
    watches: BTreeMap<Query, WatchTarget>,
    /// Watches to remove from the client with the next batch.
    cancelled: Vec<Query>,
    /// Entries to read at the next poll. An entry may have been removed since it was added.
    polled_entries: BTreeSet<EntryId>,
}

impl WatchRegistry {
    pub fn contains(&self, query: &Query) -> bool {
        self.watches.contains_key(query)
    }

    pub fn is_empty(&self) -> bool {
        self.watches.is_empty()
    }

    pub fn can_watch_own_nodes(&self) -> bool {
        self.watches.len() < MAX_OWN_NODE_WATCHES
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Query, &WatchTarget)> {
        self.watches.iter()
    }

    /// Returns false, and changes nothing, if `query` is already watched.
    pub fn register(&mut self, query: &Query, target: &WatchTarget) -> bool {
        !self.contains(query) && self.watches.insert(query.clone(), target.clone()).is_none()
    }

    /// Removes a watch that has fired, or that ZooKeeper did not set.
    pub fn remove(&mut self, query: &Query) -> Option<WatchTarget> {
        self.watches.remove(query)
    }

    /// Removes a watch that is no longer needed, and that the client may still have.
    pub fn cancel(&mut self, query: Query) {
        if self.watches.remove(&query).is_some() {
            self.cancelled.push(query);
        }
    }

    pub fn take_cancelled(&mut self) -> Vec<Query> {
        take(&mut self.cancelled)
    }

    pub fn add_polled_entry(&mut self, id: EntryId) {
        self.polled_entries.insert(id);
    }

    pub fn take_polled_entries(&mut self) -> BTreeSet<EntryId> {
        take(&mut self.polled_entries)
    }

    pub fn handle_session_expired(&mut self) {
        self.watches.clear();
        self.cancelled.clear();
    }
}
