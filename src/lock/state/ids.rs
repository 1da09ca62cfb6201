//! The keys by which components refer to each other's records.

use std::sync::Arc;

/// The path of a lock's parent znode.
pub type LockPath = Arc<str>;

/// Identifies a queue entry. Ids increase in creation order, which is also the order in each lock's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId(pub u64);

/// Splits a lock node's path into the parent path and the child name.
pub fn split_node_path(path: &str) -> (&str, &str) {
    path.rsplit_once('/').expect("znode paths are absolute")
}
