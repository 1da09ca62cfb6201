//! The total path length of the session's ephemeral nodes, each counted from before its create until after
//! its delete. Closing a session writes all its paths in one transaction, and one over 1 MiB can stop an
//! ensemble.

use super::entry::EntryKind;
use crate::{
    lock::errors,
    model::{RequestError, limits},
};

/// Separate from [`limits::MAX_SESSION_PATH_BYTES`], so that neither kind of entry starves the other.
const MAX_CACHED_PATH_BYTES: usize = 192 << 10;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PathBudget {
    regular_bytes: usize,
    cached_bytes: usize,
}

impl PathBudget {
    pub fn reserve(&mut self, kind: EntryKind, bytes: usize) -> Result<(), RequestError> {
        let (used, limit) = self.select_pool(kind);
        if *used + bytes > limit {
            return Err(errors::path_limit_reached(limit));
        }
        *used += bytes;
        Ok(())
    }

    pub fn release(&mut self, kind: EntryKind, bytes: usize) {
        *self.select_pool(kind).0 -= bytes;
    }

    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the used bytes and their limit.
    fn select_pool(&mut self, kind: EntryKind) -> (&mut usize, usize) {
        match kind {
            EntryKind::Regular => (&mut self.regular_bytes, limits::MAX_SESSION_PATH_BYTES),
            EntryKind::Cached | EntryKind::Catalog => (&mut self.cached_bytes, MAX_CACHED_PATH_BYTES),
        }
    }
}
