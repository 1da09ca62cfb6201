//! One znode of a queue entry: a lock node, an intent or a seller node.

use std::borrow::Cow;

use super::ids::LockPath;
use crate::model::{
    Mode,
    recipe::{Recipe, format_deferred_suffix},
};

/// What the last `getChildren` showed about a lock node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Unlisted,
    Blocked,
    /// Blocked only by nodes that a live sidecar deletes promptly, unless it has a holder to publish.
    Deferred,
    /// Final, since a new child is always appended to the queue.
    Acquired,
}

pub struct LockNode {
    pub lock: LockPath,
    pub recipe: Recipe,
    /// The part of the name between the entry's prefix and the sequence number.
    pub suffix: Cow<'static, str>,
    /// The full path, once the node is known to exist.
    pub path: Option<String>,
    pub state: NodeState,
    /// The data version. `None` from a `BadVersion` error until the node has been read.
    pub version: Option<i32>,
}

impl LockNode {
    pub fn new(lock: LockPath, recipe: Recipe, mode: Mode) -> Self {
        let suffix = recipe.format_node_suffix(mode);
        Self { lock, recipe, suffix, path: None, state: NodeState::Unlisted, version: Some(0) }
    }

    /// A node whose name tells other sidecars that it may remain briefly after its lease has ended.
    pub fn new_deferred(lock: LockPath, mode: Mode) -> Self {
        Self::with_suffix(lock, format_deferred_suffix(mode).into())
    }

    pub fn with_suffix(lock: LockPath, suffix: Cow<'static, str>) -> Self {
        Self { suffix, ..Self::new(lock, Recipe::default(), Mode::Exclusive) }
    }
}
