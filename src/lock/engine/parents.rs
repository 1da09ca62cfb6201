//! Deletes a lock's parent znode when the lock is idle, or to reset an exhausted sequence counter.

use std::time::Duration;

use super::components::Engine;
use crate::{
    lock::{
        queue::{Contender, Queue},
        state::{
            ids::{LockPath, split_node_path},
            timers::Timer,
        },
    },
    zookeeper::Query,
};

/// How long an idle lock keeps its parent, so that the next request need not create it. Also the sweep interval.
const IDLE_TIMEOUT: Duration = Duration::from_millis(250);

impl Engine {
    /// Call this after a lock may have become idle or exhausted.
    pub(super) fn schedule_sweep(&mut self) {
        if self.locks.needs_sweep() {
            self.timers.set_if_unset(Timer::Sweep, self.now + IDLE_TIMEOUT);
        }
    }

    pub(super) fn sweep_locks(&mut self) {
        self.timers.cancel(Timer::Sweep);
        let expired =
            self.locks.iter_idle().filter(|&(_, since)| self.is_draining || self.now >= since + IDLE_TIMEOUT);
        for path in Vec::from_iter(expired.map(|(path, _)| path.clone())) {
            let lock = &self.locks[&path];
            if lock.parent_exists && self.namespace.is_parent_removable(&lock.name) {
                self.requests.push_parent_delete(path);
            } else {
                self.remove_lock(&path);
            }
        }
        // A drain sweeps before every batch, and has no waiter that needs these listings.
        if !self.is_draining {
            self.locks.iter_exhausted().for_each(|path| self.requests.push_listing(path.clone()));
        }
        self.schedule_sweep();
    }

    pub(super) fn handle_parent_deleted(&mut self, path: &LockPath) {
        if self.locks.is_idle(path) {
            self.remove_lock(path);
        } else if self.locks.get(path).is_some() {
            self.locks.set_parent_exists(path, false);
            self.handle_sequence_reset(path);
        }
    }

    /// The delete is not retried: usually another client has created a child.
    pub(super) fn handle_parent_delete_error(&mut self, path: &LockPath) {
        if self.locks.is_idle(path) {
            self.remove_lock(path);
        }
    }

    /// Whether the lock is exhausted, and a listing sent after all its waiters arrived showed a contender.
    pub(super) fn is_exhausted_and_in_use(&self, path: &LockPath) -> bool {
        self.locks.is_exhausted(path)
            && self.locks[path].first_contender.is_some()
            && !self.is_exhausted_behind_deferred(path)
            && self.in_flight.is_empty()
            && !self.requests.has_listing(path)
    }

    /// Whether the lock is exhausted, and its first contender may have been released already.
    pub(super) fn is_exhausted_behind_deferred(&self, path: &LockPath) -> bool {
        let first = self.locks[path].first_contender.as_deref().filter(|_| self.locks.is_exhausted(path));
        first
            .and_then(|first| Contender::parse(split_node_path(first).1))
            .is_some_and(|first| first.node_type.is_deferred)
    }

    /// Deletes an exhausted lock's parent once it is empty, or detects that another client has recreated it.
    pub(super) fn handle_exhausted_lock_listing(&mut self, path: &LockPath, queue: &Queue<'_>) {
        if !self.locks.is_exhausted(path) {
            return;
        }
        let lock = &self.locks[path];
        let has_created_entry = lock.entries.first().is_some_and(|&id| self.entries[id].is_created());
        let contenders = queue.contenders();
        if contenders.is_empty() && lock.parent_exists {
            self.requests.push_parent_delete(path.clone());
        } else if !has_created_entry && !contenders.iter().any(|other| other.sequence.is_exhausted()) {
            self.handle_sequence_reset(path);
        }
    }

    fn handle_sequence_reset(&mut self, path: &LockPath) {
        if self.locks.clear_exhausted(path) {
            tracing::debug!(lock = %path, "the lock's sequence was reset");
            if let Some(&id) = self.locks[path].entries.iter().find(|&&id| !self.entries[id].is_created()) {
                self.requests.push_create(id);
            }
        }
    }

    fn remove_lock(&mut self, path: &LockPath) {
        self.set_predecessor(path, None);
        // The watch on the intents belongs to our catalog entries.
        if *path != self.intents_path {
            self.watches.cancel(Query::Children(path.to_string()));
        }
        self.locks.remove(path);
    }
}
