//! The engine's timers, ordered by deadline.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::ids::EntryId;
use crate::lock::request::CallerId;

/// Timers with equal deadlines fire in this type's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Caller(CallerId, CallerTimer),
    /// Publish the entry's holders in its lock nodes.
    Publish(EntryId),
    /// Delete the entry if it is still empty.
    Retention(EntryId),
    /// Send the deletions that have waited for a create.
    BatchedDeletions,
    /// Remove idle locks, and list those whose sequence is exhausted.
    Sweep,
    /// Read the lock nodes that are polled instead of watched.
    Poll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CallerTimer {
    /// The request's `wait`, its response deadline, or a grace period has elapsed.
    Wait,
    /// The lease expires or needs a renewal.
    Lease,
    /// A pending response can't be delayed any longer.
    Response,
}

/// Holds at most one deadline for each [`Timer`].
#[derive(Default)]
pub struct TimerTable {
    deadlines: BTreeMap<Timer, Instant>,
    by_deadline: BTreeSet<(Instant, Timer)>,
}

impl TimerTable {
    /// Replaces the timer's previous deadline, if any.
    pub fn set(&mut self, timer: Timer, deadline: Instant) {
        if let Some(previous) = self.deadlines.insert(timer, deadline) {
            self.by_deadline.remove(&(previous, timer));
        }
        self.by_deadline.insert((deadline, timer));
    }

    pub fn set_if_unset(&mut self, timer: Timer, deadline: Instant) {
        if !self.is_set(timer) {
            self.set(timer, deadline);
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.by_deadline.remove(&(deadline, timer));
        }
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.deadlines.contains_key(&timer)
    }

    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.by_deadline.first().map(|&(deadline, _)| deadline)
    }

    /// Removes and returns the earliest timer whose deadline is at or before `now`.
    pub fn poll_expired(&mut self, now: Instant) -> Option<Timer> {
        let &(_, timer) = self.by_deadline.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.cancel(timer);
        Some(timer)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Instant, Timer)> {
        self.by_deadline.iter().copied()
    }
}
