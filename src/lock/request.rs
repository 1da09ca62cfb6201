//! A caller's request to the lock engine, and the events that the caller receives.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::model::{Lease, LeaseId, LockName, Mode, Owner, RequestError, limits};

/// Identifies one request, and the lease that results from it, within this sidecar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallerId(pub u64);

/// A request for a lease. The engine validates it.
#[derive(Clone, Debug)]
pub struct LockRequest {
    /// All of these locks are granted together, or none is.
    pub names: Arc<[LockName]>,
    pub mode: Mode,
    /// `None` waits until the request is cancelled. Zero tries once.
    pub wait: Option<Duration>,
    /// The latest time for the response, regardless of `wait`.
    pub response_deadline: Option<Instant>,
    /// `None` selects the maximum.
    pub ttl: Option<Duration>,
    pub owner: Owner,
    /// Re-enters this lease, which must include all of `names`, instead of queueing.
    pub parent: Option<LeaseId>,
}

impl LockRequest {
    /// Validates `names` and `mode`. The limit of `ttl` depends on the session.
    pub(super) fn validate(&self) -> Result<(), RequestError> {
        let (names, count) = (&self.names, self.names.len());
        if !(1..=limits::MAX_LOCKS_PER_LEASE).contains(&count) {
            let problem = format_args!("has {count} locks; expected 1 to {}", limits::MAX_LOCKS_PER_LEASE);
            return Err(RequestError::invalid("names", problem));
        }
        if let Some(index) = (1..count).find(|&index| names[..index].contains(&names[index])) {
            return Err(RequestError::invalid("names", format_args!("has {:?} twice", names[index])));
        }
        match self.mode {
            Mode::Semaphore(permits) if permits.get() > limits::MAX_PERMITS => {
                let problem = format_args!("is {permits}; the maximum is {}", limits::MAX_PERMITS);
                Err(RequestError::invalid("permits", problem))
            }
            Mode::Semaphore(_) if count > 1 => {
                Err(RequestError::invalid("permits", "applies to one lock; set name instead of names"))
            }
            _ => Ok(()),
        }
    }
}

/// How a lease is renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    ByCaller,
    ByEngine,
    /// By the engine, which also sends [`LockEvent::Contended`].
    Cached,
    /// Like `Cached`, for a catalog lease. The engine also sends [`LockEvent::Excluded`].
    Catalog,
}

impl Renewal {
    /// Whether the lease is for stock operations, and not a client's.
    pub fn is_internal(self) -> bool {
        !matches!(self, Self::ByCaller | Self::ByEngine)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockEvent {
    /// The lease was granted, or automatically renewed.
    Held(Lease),
    /// An automatic renewal failed. The lease remains valid until its `valid_until`.
    AtRisk(Lease),
    /// A conflicting contender waits for a cached lease, which should be released. Sent at most once.
    Contended,
    /// Replaces the items that a catalog lease does not cover. The first such event precedes the grant.
    Excluded(ExcludedItems),
    /// The request was rejected, or its lease was lost. This is the last event.
    Ended(RequestError),
}

/// The ids of the items that have an intent, which a catalog lease does not cover.
pub type ExcludedItems = Arc<BTreeSet<String>>;
