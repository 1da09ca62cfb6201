//! What the engine returns to its driver.

use std::{sync::Arc, time::Duration};

use super::{
    data::ForceRelease,
    request::{CallerId, LockEvent},
};
use crate::{
    model::{LockName, Owner},
    zookeeper::Effect,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    ZooKeeper(Effect),
    Event(CallerId, LockEvent),
    /// The last output for this caller. After a `Release`, it is the signal to respond.
    CallerRemoved(CallerId),
    /// For metrics: the time from a request's arrival to its grant. Not for stock operations' leases.
    WaitEnded {
        duration: Duration,
    },
    /// For metrics: the time from a lease's grant to its end.
    LeaseEnded {
        duration: Duration,
        outcome: LeaseOutcome,
        /// Whether stock operations held it.
        is_internal: bool,
    },
    /// For the audit trail: a caller's lease was revoked, or ended without a release. At most one per lease.
    LeaseLost(Box<LostLease>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostLease {
    pub names: Arc<[LockName]>,
    pub owner: Owner,
    pub token: i64,
    pub cause: String,
    pub force_release: Option<ForceRelease>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseOutcome {
    Released,
    /// The lease expired, or its node or session was lost.
    Lost,
}

/// The lock task's state, for health checks and metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LockStatus {
    /// Whether a lease with the maximum ttl can be granted.
    pub is_ready: bool,
    /// Whether the last session allowed lock caching.
    pub is_caching: bool,
    pub waiter_count: usize,
    pub lease_count: usize,
    pub entry_count: usize,
}
