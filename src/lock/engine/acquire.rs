//! Admits a request: validates it, and adds its caller to a new or existing queue entry.

use std::time::Instant;

use rand::RngExt;

use super::components::Engine;
use crate::{
    lock::{
        errors,
        request::{CallerId, LockRequest, Renewal},
        state::{
            entry::{EntryKind, QueueEntry, ReleaseMode},
            ids::{EntryId, LockPath},
            lock_node::LockNode,
            timers::{CallerTimer, Timer},
            waiter_table::Waiter,
        },
    },
    model::{LockName, Mode, RequestError, recipe::format_node_prefix},
};

/// A request's locks, sorted by path.
type ResolvedLocks<'a> = [(LockPath, &'a LockName)];

impl Engine {
    pub(super) fn admit_request(
        &mut self,
        caller: CallerId,
        request: LockRequest,
        renewal: Renewal,
    ) -> Result<(), RequestError> {
        if self.is_draining {
            return Err(RequestError::shutting_down());
        }
        request.validate()?;
        let ttl = self.session.resolve_ttl(request.ttl)?;
        match request.parent {
            Some(parent) => self.grant_reentrant_lease(caller, &request, renewal, parent, ttl),
            None => self.enqueue_waiter(caller, request, renewal, self.now),
        }
    }

    pub(super) fn enqueue_waiter(
        &mut self,
        caller: CallerId,
        request: LockRequest,
        renewal: Renewal,
        arrived_at: Instant,
    ) -> Result<(), RequestError> {
        let id = self.select_entry(&request, renewal)?;
        tracing::trace!(?caller, entry = ?id, names = ?request.names, "enqueued a waiter");
        self.entries[id].add_waiter(caller);
        self.detect_reacquisition(id);
        let waiter = Waiter { request, renewal, arrived_at, entry: id };
        if let Some(deadline) = waiter.get_wait_deadline() {
            self.timers.set(Timer::Caller(caller, CallerTimer::Wait), deadline);
        }
        self.waiters.insert(caller, waiter);
        self.advance_entry(id);
        Ok(())
    }

    /// Returns our last entry in the request's locks if the request may join it, or else a new entry.
    fn select_entry(&mut self, request: &LockRequest, renewal: Renewal) -> Result<EntryId, RequestError> {
        if renewal == Renewal::Catalog {
            return self.insert_entry(&[], request, EntryKind::Catalog);
        }
        let mut locks = Vec::with_capacity(request.names.len());
        for name in request.names.iter() {
            locks.push((self.locks.intern_path(&self.namespace.resolve_path(name)?), name));
        }
        locks.sort_unstable();
        self.validate_local_permits(&locks, request.mode)?;

        let id = match renewal {
            Renewal::Cached => self.insert_entry(&locks, request, EntryKind::Cached)?,
            _ => match self.find_joinable_entry(&locks, request) {
                Some(id) => id,
                None => self.insert_entry(&locks, request, EntryKind::Regular)?,
            },
        };
        // An exhausted lock gets no create, and so no listing that would follow one.
        for (path, _) in locks.into_iter().filter(|(path, _)| self.locks.is_exhausted(path)) {
            self.requests.push_listing(path);
        }
        Ok(id)
    }

    /// Compares `permits` with our last entry. A listing would only detect a mismatch after that entry acquires.
    fn validate_local_permits(&self, locks: &ResolvedLocks<'_>, mode: Mode) -> Result<(), RequestError> {
        let Mode::Semaphore(permits) = mode else { return Ok(()) };
        for (path, name) in locks {
            if let Some(last_entry) = self.locks.get_last_entry(path).map(|id| &self.entries[id])
                && !last_entry.is_empty()
                && let Mode::Semaphore(existing_permits) = last_entry.mode()
                && existing_permits != permits
            {
                return Err(errors::permits_mismatch(name, existing_permits));
            }
        }
        Ok(())
    }

    fn find_joinable_entry(&self, locks: &ResolvedLocks<'_>, request: &LockRequest) -> Option<EntryId> {
        let id = self.locks.get_last_entry(&locks[0].0)?;
        let entry = &self.entries[id];
        let is_joinable = entry.can_join(request, self.fairness_window, self.now)
            && entry.nodes().len() == locks.len()
            && locks[1..].iter().all(|(path, _)| self.locks.get_last_entry(path) == Some(id));
        is_joinable.then_some(id)
    }

    fn insert_entry(
        &mut self,
        locks: &ResolvedLocks<'_>,
        request: &LockRequest,
        kind: EntryKind,
    ) -> Result<EntryId, RequestError> {
        let is_deferred = self.can_defer_release(request, kind);
        let nodes = Vec::from_iter(locks.iter().map(|(path, name)| match is_deferred {
            true => LockNode::new_deferred(path.clone(), request.mode),
            false => LockNode::new(path.clone(), self.namespace.get_recipe(name), request.mode),
        }));
        let release_mode = if is_deferred { ReleaseMode::Batched } else { ReleaseMode::Synchronous };
        let (catalog_nodes, prefix) = (self.build_catalog_nodes(request, kind), self.generate_node_prefix());
        let entry = QueueEntry::new(nodes, catalog_nodes, prefix, request, kind, release_mode);
        self.path_budget.reserve(kind, entry.get_total_path_bytes())?;

        let id = self.entries.insert(entry);
        for (path, name) in locks {
            self.locks.add_entry(path, name, id);
            // A retained entry would delay this one.
            if let Some(previous) = self.locks[path].get_entry_before(id) {
                self.delete_entry_if_empty(previous);
            }
        }
        self.register_catalog_nodes(id);
        self.requests.push_create(id);
        Ok(id)
    }

    pub(super) fn generate_node_prefix(&mut self) -> String {
        format_node_prefix(uuid::Builder::from_random_bytes(self.rng.random()).into_uuid())
    }
}
