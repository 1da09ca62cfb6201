//! The scheduler's interface to the lock task, which its tests replace.

use tokio::sync::mpsc;

use super::lease_cache::ReleaseOnDrop;
use crate::{
    lock::{CallerId, LockEvent, LockRequest, Locks},
    model::{Owner, RequestError},
};

pub(super) type LockEvents = mpsc::UnboundedReceiver<(CallerId, LockEvent)>;

pub(super) trait LeaseProvider: Send {
    /// The outcome arrives as a [`LockEvent`] for the returned id.
    fn request_lease(&self, request: LockRequest) -> Result<(CallerId, ReleaseOnDrop), RequestError>;

    /// Like [`Self::request_lease`], for a catalog lease.
    fn request_catalog_lease(&self, owner: Owner) -> Result<(CallerId, ReleaseOnDrop), RequestError>;

    /// Whether lock caching is on.
    fn is_caching(&self) -> bool;

    /// Whether a catalog lease can cover the item's lock.
    fn is_catalog_item(&self, stock_id: &str) -> bool;

    /// Why ZooKeeper can grant no lease now, if it can't.
    fn get_unready_cause(&self) -> Option<RequestError>;
}

pub(super) struct LockTaskProvider {
    locks: Locks,
    events: mpsc::UnboundedSender<(CallerId, LockEvent)>,
}

impl LockTaskProvider {
    pub fn new(locks: Locks) -> (Self, LockEvents) {
        let (events, receiver) = mpsc::unbounded_channel();
        (Self { locks, events }, receiver)
    }
}

impl LeaseProvider for LockTaskProvider {
    fn request_lease(&self, request: LockRequest) -> Result<(CallerId, ReleaseOnDrop), RequestError> {
        let guard = self.locks.hold_cached(request, self.events.clone())?;
        Ok((guard.caller_id(), Box::new(guard)))
    }

    fn request_catalog_lease(&self, owner: Owner) -> Result<(CallerId, ReleaseOnDrop), RequestError> {
        let guard = self.locks.hold_catalog(owner, self.events.clone())?;
        Ok((guard.caller_id(), Box::new(guard)))
    }

    fn is_caching(&self) -> bool {
        self.locks.get_status().is_caching
    }

    fn is_catalog_item(&self, stock_id: &str) -> bool {
        self.locks.namespace().is_catalog_item(stock_id)
    }

    fn get_unready_cause(&self) -> Option<RequestError> {
        self.locks.get_unready_cause()
    }
}
