//! Callers that neither wait nor hold, and whose response is delayed until a ZooKeeper request completes.

use std::collections::BTreeMap;

use crate::{lock::request::CallerId, model::LockName};

pub enum PendingResponse {
    /// A `Release`, delayed until its lock nodes are deleted.
    Released,
    /// `LOCK_BUSY` for this lock, delayed until the holder's `owner` has been read.
    Busy(LockName),
}

#[derive(Default)]
pub struct PendingResponses(BTreeMap<CallerId, PendingResponse>);

impl PendingResponses {
    pub fn insert(&mut self, caller: CallerId, response: PendingResponse) {
        self.0.insert(caller, response);
    }

    pub fn remove(&mut self, caller: CallerId) -> Option<PendingResponse> {
        self.0.remove(&caller)
    }

    pub fn contains(&self, caller: CallerId) -> bool {
        self.0.contains_key(&caller)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter_callers(&self) -> impl Iterator<Item = CallerId> {
        self.0.keys().copied()
    }
}
