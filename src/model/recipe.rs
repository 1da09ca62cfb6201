//! The znode names of other clients' lock recipes.
//!
//! A recipe only waits for children that have its own marker directly before the sequence number, so no
//! single name is visible to all recipes. lockusher waits for every sequential child.

use std::borrow::Cow;

use crate::model::Mode;

const MUTEX_MARKER: &str = "lock-";
const WRITE_MARKER: &str = "__WRIT__";
const READ_MARKER: &str = "__READ__";
const LATCH_MARKER: &str = "latch-";
const KAZOO_MARKER: &str = "__lock__";
/// Only parsed: kazoo's `Lock` ignores this marker, so our shared nodes can't use it.
const KAZOO_READ_MARKER: &str = "__rlock__";

/// Precedes the marker in the name of a node that may remain briefly after its lease has ended.
const DEFERRED_TAG: &str = "deferred-";
/// The length of the result of [`format_node_prefix`].
pub const NODE_PREFIX_BYTES: usize = "_c_-".len() + uuid::fmt::Hyphenated::LENGTH;

/// Each marker, its recipe, and the mode of a node whose name has no mode tag.
const MARKERS: [(&str, Recipe, Mode); 6] = [
    (MUTEX_MARKER, Recipe::CuratorMutex, Mode::Exclusive),
    (WRITE_MARKER, Recipe::CuratorReadWrite, Mode::Exclusive),
    (READ_MARKER, Recipe::CuratorReadWrite, Mode::Shared),
    (LATCH_MARKER, Recipe::CuratorLatch, Mode::Exclusive),
    (KAZOO_MARKER, Recipe::Kazoo, Mode::Exclusive),
    (KAZOO_READ_MARKER, Recipe::Kazoo, Mode::Shared),
];

/// The recipe that other clients use on a lock's path.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Recipe {
    #[default]
    CuratorMutex,
    CuratorReadWrite,
    CuratorLatch,
    Kazoo,
}

impl Recipe {
    /// The part of a lock node's name between [`format_node_prefix`] and the sequence number.
    pub fn format_node_suffix(self, mode: Mode) -> Cow<'static, str> {
        let marker = match self {
            Self::CuratorMutex => MUTEX_MARKER,
            Self::CuratorReadWrite if mode == Mode::Shared => return READ_MARKER.into(),
            Self::CuratorReadWrite => WRITE_MARKER,
            Self::CuratorLatch => LATCH_MARKER,
            Self::Kazoo => KAZOO_MARKER,
        };
        match mode {
            Mode::Exclusive => marker.into(),
            Mode::Shared => ["shared-", marker].concat().into(),
            Mode::Semaphore(permits) => format!("of{permits}-{marker}").into(),
        }
    }

    /// `LeaderLatch` does not set its predecessor watch again after a data change. It would then miss the
    /// deletion of our node and block the queue.
    pub fn allows_data_changes(self) -> bool {
        self != Self::CuratorLatch
    }

    /// kazoo creates a lock's path once, and fails with `NoNodeError` if it is removed later.
    pub fn requires_persistent_parent(self) -> bool {
        self == Self::Kazoo
    }

    /// The client classes that implement the recipe, for error messages.
    pub fn describe_clients(self) -> &'static str {
        match self {
            Self::CuratorMutex => "Curator's InterProcessMutex",
            Self::CuratorReadWrite => "Curator's InterProcessReadWriteLock",
            Self::CuratorLatch => "Curator's LeaderLatch",
            Self::Kazoo => "kazoo's Lock or Election",
        }
    }
}

/// Replaces [`Recipe::format_node_suffix`] of the default recipe for a node with deferred release.
pub fn format_deferred_suffix(mode: Mode) -> &'static str {
    if mode == Mode::Shared { "shared-deferred-lock-" } else { "deferred-lock-" }
}

/// The start of a lock node's name. It identifies the node after a create with an unknown outcome.
pub fn format_node_prefix(uuid: uuid::Uuid) -> String {
    format!("_c_{uuid}-")
}

/// What a child's name, without its sequence number, says about the client that created it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeType {
    pub mode: Mode,
    /// `None` for an unknown marker.
    pub recipe: Option<Recipe>,
    /// Whether only lockusher writes such a name. Its other names are identical to Curator's.
    pub is_lockusher_only: bool,
    /// Whether the node may remain briefly after its lease has ended, unless it has published a holder.
    pub is_deferred: bool,
}

impl NodeType {
    pub fn parse(name: &str) -> Self {
        let matched = MARKERS
            .iter()
            .find_map(|&(marker, recipe, mode)| Some((name.strip_suffix(marker)?, recipe, mode)));
        let Some((prefix, recipe, untagged_mode)) = matched else {
            return Self {
                mode: Mode::Exclusive,
                recipe: None,
                is_lockusher_only: false,
                is_deferred: false,
            };
        };
        let (prefix, is_deferred) =
            prefix.strip_suffix(DEFERRED_TAG).map_or((prefix, false), |rest| (rest, true));
        let tag = prefix.strip_prefix("_c_").and_then(|rest| rest.get(uuid::fmt::Hyphenated::LENGTH..));
        let tagged_mode = tag.and_then(|tag| match tag {
            "-shared-" => Some(Mode::Shared),
            tag => tag.strip_circumfix("-of", "-")?.parse().ok().map(Mode::Semaphore),
        });
        Self {
            mode: tagged_mode.unwrap_or(untagged_mode),
            recipe: Some(recipe),
            // kazoo's own names have no `_c_` prefix.
            is_lockusher_only: tagged_mode.is_some()
                || is_deferred
                || recipe == Recipe::Kazoo && tag == Some("-"),
            is_deferred,
        }
    }

    /// The recipe, unless it is unknown or the node is certainly lockusher's.
    pub fn get_foreign_recipe(self) -> Option<Recipe> {
        self.recipe.filter(|_| !self.is_lockusher_only)
    }
}
