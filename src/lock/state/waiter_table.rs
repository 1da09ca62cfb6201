//! Callers that wait for a grant.

use std::{collections::BTreeMap, ops::Index, time::Instant};

use super::ids::EntryId;
use crate::lock::request::{CallerId, LockRequest, Renewal};

pub struct Waiter {
    pub request: LockRequest,
    pub renewal: Renewal,
    pub arrived_at: Instant,
    pub entry: EntryId,
}

impl Waiter {
    /// When the request's `wait` elapses or its response is due, whichever is earlier.
    pub fn get_wait_deadline(&self) -> Option<Instant> {
        let wait_deadline = self.request.wait.and_then(|wait| self.arrived_at.checked_add(wait));
        wait_deadline.into_iter().chain(self.request.response_deadline).min()
    }

    /// Limits `deadline` to the request's response deadline.
    pub fn clamp_deadline(&self, deadline: Instant) -> Instant {
        self.request.response_deadline.map_or(deadline, |limit| limit.min(deadline))
    }
}

#[derive(Default)]
pub struct WaiterTable {
    /// Boxed, since ascending keys leave the map's nodes half empty.
    waiters: BTreeMap<CallerId, Box<Waiter>>,
    /// Waiters whose `wait` elapsed, and when, before ZooKeeper has shown whether the lock is free.
    overdue_since: BTreeMap<CallerId, Instant>,
}

impl WaiterTable {
    pub fn insert(&mut self, caller: CallerId, waiter: Waiter) {
        self.waiters.insert(caller, Box::new(waiter));
    }

    pub fn remove(&mut self, caller: CallerId) -> Waiter {
        self.overdue_since.remove(&caller);
        *self.waiters.remove(&caller).expect("the caller is a waiter")
    }

    pub fn contains(&self, caller: CallerId) -> bool {
        self.waiters.contains_key(&caller)
    }

    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    /// Returns the time at which the waiter first became overdue.
    pub fn mark_overdue(&mut self, caller: CallerId, now: Instant) -> Instant {
        *self.overdue_since.entry(caller).or_insert(now)
    }

    pub fn is_overdue(&self, caller: CallerId) -> bool {
        self.overdue_since.contains_key(&caller)
    }

    pub fn list_overdue(&self) -> Vec<CallerId> {
        self.overdue_since.keys().copied().collect()
    }
}

impl Index<CallerId> for WaiterTable {
    type Output = Waiter;

    fn index(&self, caller: CallerId) -> &Waiter {
        &self.waiters[&caller]
    }
}
