//! Granted leases, indexed by caller and by lease id.

use std::{
    collections::BTreeMap,
    ops::Index,
    time::{Duration, Instant},
};

use super::ids::EntryId;
use crate::{
    lock::{
        errors,
        request::{CallerId, Renewal},
    },
    model::{Lease, LeaseId, Owner, RequestError},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseState {
    Active,
    /// An automatic renewal failed, and the caller has been notified.
    AtRisk,
    /// The caller is unresponsive, so the engine no longer renews the lease.
    Abandoned,
    /// The lease can't be renewed. It keeps the lock until it expires, since the caller may still use it.
    Revoked,
}

pub struct Holder {
    pub lease: Lease,
    pub owner: Owner,
    /// The default for a renewal that has no `ttl`.
    pub ttl: Duration,
    pub renewal: Renewal,
    pub granted_at: Instant,
    pub entry: EntryId,
    pub state: LeaseState,
}

impl Holder {
    /// Whether the engine renews the lease and sends its events to the caller.
    pub fn is_auto_renewed(&self) -> bool {
        self.renewal != Renewal::ByCaller && matches!(self.state, LeaseState::Active | LeaseState::AtRisk)
    }

    pub fn is_revoked(&self) -> bool {
        self.state == LeaseState::Revoked
    }
}

#[derive(Default)]
pub struct LeaseTable {
    /// Boxed, since ascending keys leave the map's nodes half empty.
    holders: BTreeMap<CallerId, Box<Holder>>,
    callers_by_lease: BTreeMap<LeaseId, CallerId>,
}

impl LeaseTable {
    pub fn insert(&mut self, caller: CallerId, holder: Holder) {
        self.callers_by_lease.insert(holder.lease.id, caller);
        self.holders.insert(caller, Box::new(holder));
    }

    pub fn remove(&mut self, caller: CallerId) -> Holder {
        let holder = self.holders.remove(&caller).expect("the caller holds a lease");
        self.callers_by_lease.remove(&holder.lease.id);
        *holder
    }

    pub fn get(&self, caller: CallerId) -> Option<&Holder> {
        self.holders.get(&caller).map(Box::as_ref)
    }

    pub fn find_caller(&self, lease: LeaseId) -> Option<CallerId> {
        self.callers_by_lease.get(&lease).copied()
    }

    /// Fails with `LEASE_LOST` if the lease is unknown or revoked.
    pub fn find_renewable(&self, lease: LeaseId) -> Result<CallerId, RequestError> {
        match self.find_caller(lease) {
            None => Err(errors::lease_lost("has expired, was released, or was granted by another sidecar")),
            Some(caller) if self[caller].is_revoked() => {
                Err(errors::lease_lost("was force-released, lost a znode, or could not be renewed in time"))
            }
            Some(caller) => Ok(caller),
        }
    }

    pub fn count(&self) -> usize {
        self.holders.len()
    }

    pub fn list_callers(&self) -> Vec<CallerId> {
        self.holders.keys().copied().collect()
    }

    pub fn get_last_expiry(&self) -> Option<Instant> {
        self.holders.values().map(|holder| holder.lease.valid_until).max()
    }

    /// Makes the lease valid for at least `ttl` from `now`. It is never shortened.
    pub fn extend(&mut self, caller: CallerId, ttl: Duration, now: Instant) -> Lease {
        let holder = self.get_mut(caller);
        if holder.renewal == Renewal::ByCaller {
            holder.ttl = ttl;
        }
        holder.lease.issued_at = now;
        holder.lease.valid_until = holder.lease.valid_until.max(now + ttl);
        holder.lease.clone()
    }

    /// Returns the previous state. [`LeaseState::Revoked`] is final, so it is never replaced.
    pub fn set_state(&mut self, caller: CallerId, state: LeaseState) -> LeaseState {
        let holder = self.get_mut(caller);
        let previous = holder.state;
        if previous != LeaseState::Revoked && previous != state {
            tracing::debug!(?caller, ?previous, ?state, "lease state changed");
            holder.state = state;
        }
        previous
    }

    fn get_mut(&mut self, caller: CallerId) -> &mut Holder {
        self.holders.get_mut(&caller).expect("the caller holds a lease")
    }

    pub fn check_invariants(&self) {
        assert_eq!(self.holders.len(), self.callers_by_lease.len(), "the lease index has the wrong size");
        for (lease, &caller) in &self.callers_by_lease {
            assert!(self[caller].lease.id == *lease, "{caller:?} is indexed by another lease's id");
        }
    }
}

impl Index<CallerId> for LeaseTable {
    type Output = Holder;

    fn index(&self, caller: CallerId) -> &Holder {
        &self.holders[&caller]
    }
}
