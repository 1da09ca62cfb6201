//! Leases, their ids and lock modes.

use std::{
    fmt,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use super::name::LockName;

/// Determines which holders of a lock conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Exclusive,
    Shared,
    /// Holds the number of permits.
    Semaphore(NonZeroU32),
}

/// The secret that renews and releases a lease. It has no `Display`, so that it can't be logged by accident.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub u128);

impl LeaseId {
    /// Returns `None` if `text` does not have the format of a lease id. Callers treat that as an unknown lease.
    pub fn parse(text: &str) -> Option<Self> {
        uuid::Uuid::try_parse(text.trim()).ok().map(|uuid| Self(uuid.as_u128()))
    }

    /// Returns the text form, for the lease's holder only.
    pub fn expose_secret(self) -> String {
        format!("{:032x}", self.0)
    }
}

impl fmt::Debug for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LeaseId(..)")
    }
}

/// A grant or a renewal: no conflicting request is granted these locks before `valid_until`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: LeaseId,
    /// Never empty.
    pub names: Arc<[LockName]>,
    /// The fencing token of each of the locks.
    pub token: i64,
    pub issued_at: Instant,
    pub valid_until: Instant,
}

impl Lease {
    pub fn ttl(&self) -> Duration {
        self.valid_until - self.issued_at
    }
}
