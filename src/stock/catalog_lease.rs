//! Keeps a [catalog lease](crate::lock::catalog) while the sidecar sells, and replaces it when it is contended.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{
    batch::BATCH_TIMEOUT,
    lease_cache::{LeaseGuard, ReleaseOnDrop},
    lease_provider::LeaseProvider,
};
use crate::{
    lock::{CallerId, ExcludedItems, LockEvent, namespace::ITEM_LOCK_PREFIX},
    model::{Owner, Template},
};

/// How long the lease is kept after its last sale.
pub(super) const CATALOG_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// After this many replacements with no sale, a contended lease is only released. A replacement costs as much
/// as an item's lock, so this bounds the cost that frequent intents add to a sale.
pub(super) const MAX_IDLE_REPLACEMENTS: usize = 8;
/// A seller lists all intents at each change. With more items than this, their own locks cost less.
pub(super) const MAX_EXCLUDED_ITEMS: usize = 1_000;
/// How long sales use item locks after too many intents, or after a rejected request.
pub(super) const SUSPENSION: Duration = Duration::from_secs(5);

/// How long a replaced lease outlives its write deadline, in case Redis's clock runs slower than ours.
pub(super) const RETIREMENT_MARGIN: Duration = Duration::from_millis(200);

pub(super) enum Coverage {
    Covered(Arc<LeaseGuard>),
    /// A requested lease may cover the items.
    Pending,
    /// The items need their own locks.
    Uncovered,
}

struct HeldLease {
    guard: Arc<LeaseGuard>,
    excluded_items: ExcludedItems,
    last_used_at: Instant,
}

struct RequestedLease {
    caller: CallerId,
    release: ReleaseOnDrop,
    excluded_items: ExcludedItems,
}

/// A lease that covers no new job. A stalled batch must not keep it, since it blocks every item's lock.
struct RetiredLease {
    caller: CallerId,
    guard: Weak<LeaseGuard>,
    release_at: Instant,
}

pub(super) struct CatalogLease {
    /// False unless item locks have the default names.
    is_enabled: bool,
    owner: Owner,
    /// Sales continue under a contended lease until its replacement is granted.
    held: Option<HeldLease>,
    requested: Option<RequestedLease>,
    retired: Vec<RetiredLease>,
    idle_replacement_count: usize,
    suspended_until: Option<Instant>,
}

impl CatalogLease {
    pub fn new(lock_template: Option<&Template>, owner: Owner) -> Self {
        let is_enabled =
            lock_template.is_some_and(|template| template.to_string() == format!("{ITEM_LOCK_PREFIX}{{id}}"));
        Self {
            is_enabled,
            owner,
            held: None,
            requested: None,
            retired: Vec::new(),
            idle_replacement_count: 0,
            suspended_until: None,
        }
    }

    /// Requests a lease if there is none that could cover `stock_ids`.
    pub fn use_lease<'a>(
        &mut self,
        provider: &impl LeaseProvider,
        mut stock_ids: impl Iterator<Item = &'a str> + Clone,
        now: Instant,
    ) -> Coverage {
        if !self.is_enabled || !stock_ids.clone().all(|id| provider.is_catalog_item(id)) {
            return Coverage::Uncovered;
        }
        if let Some(held) = self.held.as_mut().filter(|held| held.guard.get_write_deadline() > now) {
            if stock_ids.any(|id| held.excluded_items.contains(id)) {
                return Coverage::Uncovered;
            }
            (held.last_used_at, self.idle_replacement_count) = (now, 0);
            return Coverage::Covered(held.guard.clone());
        }
        if self.suspended_until.is_none_or(|until| now >= until) && provider.is_caching() {
            self.request_lease(provider, now);
        }
        if self.is_requested() { Coverage::Pending } else { Coverage::Uncovered }
    }

    pub fn is_requested(&self) -> bool {
        self.requested.is_some()
    }

    /// When the held lease is released, unless it is used again.
    pub fn get_idle_deadline(&self) -> Option<Instant> {
        self.held.as_ref().map(|held| held.last_used_at + CATALOG_IDLE_TIMEOUT)
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Does nothing unless `caller` is a retired lease, whose jobs then send no further batch under it.
    pub fn invalidate_retired(&self, caller: CallerId, now: Instant) {
        let retired = self.retired.iter().find(|retired| retired.caller == caller);
        retired.and_then(|retired| retired.guard.upgrade()).inspect(|guard| guard.set_write_deadline(now));
    }

    /// Whether `caller` is the held or the requested lease.
    pub fn has_caller(&self, caller: CallerId) -> bool {
        self.held.as_ref().is_some_and(|held| held.guard.caller() == caller)
            || self.requested.as_ref().is_some_and(|requested| requested.caller == caller)
    }

    /// [`Self::has_caller`] must be true for `caller`.
    pub fn handle_event(
        &mut self,
        provider: &impl LeaseProvider,
        caller: CallerId,
        event: LockEvent,
        now: Instant,
    ) {
        let requested = self.requested.take_if(|requested| requested.caller == caller);
        let previous = self.held.as_ref().map(|held| held.guard.clone());
        match (event, requested, &mut self.held) {
            (LockEvent::Excluded(items), ..) if items.len() > MAX_EXCLUDED_ITEMS => self.suspend(now),
            (LockEvent::Excluded(excluded_items), Some(requested), _) => {
                self.requested = Some(RequestedLease { excluded_items, ..requested });
            }
            (LockEvent::Held(lease), Some(RequestedLease { release, excluded_items, .. }), held) => {
                let last_used_at = held.as_ref().map_or(now, |held| held.last_used_at);
                *held = Some(HeldLease {
                    guard: LeaseGuard::new(caller, release, &lease),
                    excluded_items,
                    last_used_at,
                });
            }
            (LockEvent::Ended(_), Some(_), _) => self.suspend(now),
            (LockEvent::Excluded(items), None, Some(held)) => held.excluded_items = items,
            (LockEvent::Held(lease), None, Some(held)) => held.guard.renew(&lease),
            (LockEvent::Contended, None, held) if self.idle_replacement_count >= MAX_IDLE_REPLACEMENTS => {
                *held = None
            }
            (LockEvent::Contended, None, _) => {
                self.idle_replacement_count += 1;
                self.request_lease(provider, now);
            }
            (LockEvent::Ended(_), None, held) => {
                held.take().inspect(|held| held.guard.set_write_deadline(now));
            }
            (_, requested @ Some(_), _) => self.requested = requested,
            (_, None, _) => {}
        }
        if let Some(previous) = previous.filter(|guard| !self.has_caller(guard.caller())) {
            self.retire_lease(&previous, now);
        }
    }

    /// Jobs that are still queued at the new write deadline are scheduled again.
    fn retire_lease(&mut self, guard: &Arc<LeaseGuard>, now: Instant) {
        let write_deadline = now + BATCH_TIMEOUT;
        guard.set_write_deadline(guard.get_write_deadline().min(write_deadline));
        let release_at = write_deadline + RETIREMENT_MARGIN;
        self.retired.push(RetiredLease { caller: guard.caller(), guard: Arc::downgrade(guard), release_at });
    }

    /// Releases an idle lease, and the retired leases under which no batch can apply any more.
    pub fn handle_tick(&mut self, now: Instant) {
        for retired in self
            .retired
            .extract_if(.., |retired| now >= retired.release_at || retired.guard.strong_count() == 0)
        {
            retired.guard.upgrade().inspect(|guard| guard.release_now());
        }
        if self.get_idle_deadline().is_some_and(|deadline| now >= deadline) {
            self.held = None;
        }
    }

    /// Retires the lease, and requests no other.
    pub fn disable(&mut self, now: Instant) {
        (self.is_enabled, self.requested) = (false, None);
        if let Some(held) = self.held.take() {
            self.retire_lease(&held.guard, now);
        }
    }

    fn request_lease(&mut self, provider: &impl LeaseProvider, now: Instant) {
        if self.is_requested() {
            return;
        }
        match provider.request_catalog_lease(self.owner.clone()) {
            Ok((caller, release)) => {
                self.requested =
                    Some(RequestedLease { caller, release, excluded_items: ExcludedItems::default() });
            }
            Err(_) => self.suspend(now),
        }
    }

    fn suspend(&mut self, now: Instant) {
        tracing::debug!(duration = ?SUSPENSION, "suspended the catalog lease; sales use item locks");
        (self.held, self.requested, self.suspended_until) = (None, None, Some(now + SUSPENSION));
    }
}
