//! The names and znodes of the catalog lease: one shared lease on the locks of all items.
//!
//! A seller, which is a sidecar that holds a catalog lease, has a node under `%sellers`. An exclusive or
//! semaphore entry has an intent under `%intents` for each item that it locks. Each side creates its node and
//! then lists the other directory, so at least one of the two sees the other. A seller's lease excludes the
//! items that have an intent, and an entry waits for every seller that is older than its intent.

use super::{
    namespace::{escape_name, unescape_segment},
    request::LockRequest,
};
use crate::model::{LockName, Mode, Owner, recipe::NODE_PREFIX_BYTES};

/// A child of the root that no lock name maps to.
pub const SELLERS_DIRECTORY: &str = "%sellers";
/// A child of the root that no lock name maps to.
pub const INTENTS_DIRECTORY: &str = "%intents";
/// Separates an intent's item from its sequence number. No escaped name contains it.
const INTENT_DELIMITER: &str = "%-";

/// The request that goes with [`super::Renewal::Catalog`].
pub fn build_catalog_request(owner: Owner) -> LockRequest {
    LockRequest {
        names: [build_directory_name(SELLERS_DIRECTORY)].into(),
        mode: Mode::Shared,
        wait: None,
        response_deadline: None,
        ttl: None,
        owner,
        parent: None,
    }
}

/// The name under which the lock table has `directory`.
pub(super) fn build_directory_name(directory: &str) -> LockName {
    LockName::new(directory).expect("a directory's name is short and not empty")
}

/// The part of an intent's name between the entry's prefix and the sequence number.
pub(super) fn format_intent_suffix(item_id: &str) -> String {
    escape_name(item_id) + INTENT_DELIMITER
}

/// Returns the item id in the name of an intent.
pub(super) fn parse_intent(child: &str) -> Option<String> {
    unescape_segment(child.get(NODE_PREFIX_BYTES..)?.split_once(INTENT_DELIMITER)?.0)
}
