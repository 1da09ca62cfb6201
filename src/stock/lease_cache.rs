//! Shared leases on items' locks, kept between sales so that a sale costs no ZooKeeper request.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{
    lock::CallerId,
    model::{Lease, limits::MAX_CACHED_LEASES},
};

/// How long a lease stays cached after its last sale.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A full cache evicts one lease in this many at once, so that it is rarely sorted.
const FULL_CACHE_EVICTION_DIVISOR: usize = 16;

/// Withdraws a lock request, or releases its lease, when dropped.
pub(super) type ReleaseOnDrop = Box<dyn Send + Sync>;

/// A lease under which jobs may write. It is released when the cache and the last job have dropped it.
pub(super) struct LeaseGuard {
    caller: CallerId,
    write_deadline: Mutex<Instant>,
    release: Mutex<Option<ReleaseOnDrop>>,
}

impl LeaseGuard {
    pub fn new(caller: CallerId, release: ReleaseOnDrop, lease: &Lease) -> Arc<Self> {
        Arc::new(Self {
            caller,
            write_deadline: Mutex::new(compute_write_deadline(lease)),
            release: Mutex::new(Some(release)),
        })
    }

    /// The instant by which Redis must have applied a write under this lease.
    pub fn get_write_deadline(&self) -> Instant {
        *self.write_deadline.lock().expect("no holder panics")
    }

    pub fn caller(&self) -> CallerId {
        self.caller
    }

    pub fn renew(&self, lease: &Lease) {
        self.set_write_deadline(compute_write_deadline(lease));
    }

    /// Releases the lease although jobs still have it. The write deadline must have passed.
    pub fn release_now(&self) {
        self.release.lock().expect("no holder panics").take();
    }

    pub fn set_write_deadline(&self, deadline: Instant) {
        *self.write_deadline.lock().expect("no holder panics") = deadline;
    }
}

/// Leaves a tenth of the `ttl` as a margin, in case Redis's clock runs slower than ours.
fn compute_write_deadline(lease: &Lease) -> Instant {
    lease.valid_until - lease.ttl() / 10
}

struct CachedLease {
    guard: Arc<LeaseGuard>,
    last_used_at: Instant,
}

/// A key is an item's id, or the empty string if all items share one lock.
#[derive(Default)]
pub(super) struct LeaseCache {
    leases: HashMap<String, CachedLease>,
    keys: HashMap<CallerId, String>,
}

impl LeaseCache {
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// Returns the lease for `key` if it still permits writes, and marks it as used.
    pub fn use_lease(&mut self, key: &str, now: Instant) -> Option<Arc<LeaseGuard>> {
        let cached = self.leases.get_mut(key).filter(|cached| cached.guard.get_write_deadline() > now)?;
        cached.last_used_at = now;
        Some(cached.guard.clone())
    }

    pub fn insert(&mut self, key: String, guard: Arc<LeaseGuard>, now: Instant) {
        if self.leases.len() >= MAX_CACHED_LEASES {
            self.evict_oldest(FULL_CACHE_EVICTION_DIVISOR);
        }
        self.keys.insert(guard.caller, key.clone());
        if let Some(replaced) = self.leases.insert(key, CachedLease { guard, last_used_at: now }) {
            self.keys.remove(&replaced.guard.caller);
        }
    }

    pub fn renew(&mut self, caller: CallerId, lease: &Lease) {
        if let Some(key) = self.keys.get(&caller) {
            self.leases[key].guard.renew(lease);
        }
    }

    /// New jobs no longer get the lease. Jobs that have it continue.
    pub fn evict(&mut self, caller: CallerId) -> Option<Arc<LeaseGuard>> {
        Some(self.leases.remove(&self.keys.remove(&caller)?)?.guard)
    }

    /// For a lost lease: the jobs that have it send no further batch under it.
    pub fn invalidate(&mut self, caller: CallerId, now: Instant) {
        if let Some(guard) = self.evict(caller) {
            guard.set_write_deadline(now);
        }
    }

    /// Evicts the least recently used `1 / divisor` of the leases.
    pub fn evict_oldest(&mut self, divisor: usize) {
        let mut by_age =
            Vec::from_iter(self.leases.values().map(|cached| (cached.last_used_at, cached.guard.caller)));
        by_age.sort_unstable();
        for &(_, caller) in &by_age[..by_age.len().div_ceil(divisor)] {
            self.evict(caller);
        }
    }

    pub fn evict_idle(&mut self, now: Instant) {
        for (_, cached) in self.leases.extract_if(|_, cached| now >= cached.last_used_at + IDLE_TIMEOUT) {
            self.keys.remove(&cached.guard.caller);
        }
    }
}
