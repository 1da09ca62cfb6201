//! Consistency checks across the engine's components. The simulation runs them after each step of an engine.

use super::components::Engine;
use crate::{
    lock::state::{
        entry::{EntryState, QueueEntry},
        ids::EntryId,
        lock_node::NodeState,
        path_budget::PathBudget,
        timers::{CallerTimer, Timer},
        watch_registry::WatchTarget,
        write_batch::{Deletion, Mutation},
    },
    model::Mode,
    zookeeper::Query,
};

impl Engine {
    /// Panics if the engine's state is inconsistent. It visits every record, so it is meant for tests.
    pub fn check_invariants(&self) {
        self.leases.check_invariants();
        self.locks.check_invariants();
        let (mut waiter_count, mut holder_count) = (0, 0);
        for (id, entry) in self.entries.iter() {
            self.check_entry_state(id, entry);
            self.check_entry_callers(id, entry);
            waiter_count += entry.waiters().len();
            holder_count += entry.holders().len();
        }
        assert_eq!(waiter_count, self.waiters.count(), "a waiter is in no entry");
        assert_eq!(holder_count, self.leases.count(), "a holder is in no entry");
        self.check_locks();
        self.check_path_budget();
        self.check_requests_and_watches();
        self.check_timers();
    }

    fn check_entry_state(&self, id: EntryId, entry: &QueueEntry) {
        let is_creating = matches!(entry.state(), EntryState::Creating { .. });
        let is_retained = self.timers.is_set(Timer::Retention(id));
        assert!(is_creating || is_retained || !entry.is_empty(), "{id:?} is empty but was not removed");
        let requests = self.in_flight.iter_creating_entries().chain(self.requests.iter_recoveries());
        let request_count = requests.filter(|&other| other == id).count();
        assert_eq!(request_count, usize::from(is_creating), "create and recovery requests of {id:?}");
        for node in entry.nodes() {
            assert!(self.locks[&node.lock].entries.contains(&id), "{id:?} is missing from {}", node.lock);
        }
        for node in entry.all_nodes() {
            assert_eq!(node.path.is_some(), entry.is_created(), "{id:?} has node paths only when created");
            assert!(
                entry.is_created() || node.state == NodeState::Unlisted,
                "{id:?} is listed but not created"
            );
        }
        assert!(
            entry.get_grantable_waiter().is_none() || self.entries.is_awaiting_heartbeat(id),
            "{id:?} has a grantable waiter, and nothing will grant it"
        );
    }

    fn check_entry_callers(&self, id: EntryId, entry: &QueueEntry) {
        for &caller in entry.waiters() {
            let waiter = &self.waiters[caller];
            assert_eq!(waiter.entry, id, "the entry of {caller:?}");
            assert!(self.leases.get(caller).is_none(), "{caller:?} both waits and holds");
            let has_timer = self.timers.is_set(Timer::Caller(caller, CallerTimer::Wait));
            assert_eq!(has_timer, waiter.get_wait_deadline().is_some(), "the wait timer of {caller:?}");
        }
        let mut first_token = None;
        for &caller in entry.holders() {
            let holder = &self.leases[caller];
            assert_eq!(holder.entry, id, "the entry of {caller:?}");
            assert!(entry.is_acquired(), "{caller:?} holds a lease, but {id:?} has not acquired its locks");
            assert!(
                self.session.is_alive_until(holder.lease.valid_until),
                "{caller:?} may outlive the session"
            );
            assert!(
                self.timers.is_set(Timer::Caller(caller, CallerTimer::Lease)),
                "{caller:?} has no lease timer"
            );
            let is_same_token = *first_token.get_or_insert(holder.lease.token) == holder.lease.token;
            assert!(is_same_token || entry.mode() == Mode::Shared, "{id:?} has two independent holders");
        }
    }

    fn check_locks(&self) {
        for (path, lock) in self.locks.iter() {
            let mut is_previous_created = true;
            for &id in &lock.entries {
                let entry = &self.entries[id];
                assert!(entry.nodes().iter().any(|node| node.lock == *path), "{id:?} has no node in {path}");
                assert!(
                    is_previous_created
                        || entry.state() == EntryState::Unsent
                        || entry.is_semaphore() && !entry.is_created(),
                    "{id:?} was sent out of order"
                );
                is_previous_created = entry.is_created();
            }
            let catalog_nodes = self.entries.iter().flat_map(|(_, entry)| entry.catalog_nodes());
            let catalog_node_count = catalog_nodes.filter(|node| node.lock == *path).count();
            assert_eq!(catalog_node_count, lock.catalog_node_count, "the catalog nodes in {path}");
            let nodes = self.iter_deletions().flat_map(|deletion| &deletion.nodes);
            let delete_count = nodes.filter(|node| node.lock == *path).count();
            assert_eq!(delete_count, lock.pending_delete_count, "the pending deletes of {path}");
        }
    }

    fn check_path_budget(&self) {
        let entries = self.entries.iter().map(|(_, entry)| (entry.kind(), entry.get_total_path_bytes()));
        let deletions = self
            .iter_deletions()
            .map(|deletion| (deletion.kind, deletion.nodes.iter().map(|node| node.reserved_bytes).sum()));
        let mut expected = PathBudget::default();
        for (kind, bytes) in entries.chain(deletions) {
            expected.reserve(kind, bytes).expect("the session's paths are within their limit");
        }
        assert_eq!(self.path_budget, expected);
    }

    fn check_requests_and_watches(&self) {
        assert!(
            self.session.is_open() || self.in_flight.is_empty(),
            "a request is in flight without a session"
        );
        for id in self.requests.iter_entry_writes() {
            assert!(self.entries.contains(id), "a write is queued for the removed {id:?}");
        }
        for (query, target) in self.watches.iter() {
            match (query, target) {
                (Query::Data(watched), WatchTarget::Predecessor(path)) => {
                    assert_eq!(self.locks[path].predecessor.as_ref(), Some(watched), "a watch is stale");
                }
                (Query::Children(_), WatchTarget::Children(path)) => {
                    assert!(self.locks.get(path).is_some(), "the removed lock {path} is watched");
                }
                (Query::Children(_), WatchTarget::Intents) => {
                    assert!(self.intents.has_entries(), "the intents are watched without a catalog entry");
                }
                // These watches outlive their entries until the node's delete fires them.
                (Query::Data(_), WatchTarget::OwnNode(..) | WatchTarget::Seller) => {}
                _ => panic!("{query:?} is the wrong query for {target:?}"),
            }
        }
    }

    fn check_timers(&self) {
        for (deadline, timer) in self.timers.iter() {
            let is_valid = match timer {
                Timer::Caller(caller, CallerTimer::Wait) => self.waiters.contains(caller),
                Timer::Caller(caller, CallerTimer::Lease) => {
                    self.leases.get(caller).is_some_and(|holder| deadline <= holder.lease.valid_until)
                }
                Timer::Caller(caller, CallerTimer::Response) => self.pending_responses.contains(caller),
                Timer::Publish(id) | Timer::Retention(id) => self.entries.contains(id),
                Timer::BatchedDeletions | Timer::Sweep | Timer::Poll => true,
            };
            assert!(is_valid, "{timer:?} has no owner, or fires after its lease expires");
        }
        for caller in self.pending_responses.iter_callers() {
            assert!(
                self.timers.is_set(Timer::Caller(caller, CallerTimer::Response)),
                "{caller:?} has no timer"
            );
        }
        assert!(!self.locks.needs_sweep() || self.timers.is_set(Timer::Sweep), "no sweep is scheduled");
    }

    /// Queued and in-flight deletions.
    fn iter_deletions(&self) -> impl Iterator<Item = &Deletion> {
        let in_flight = self.in_flight.iter_mutations().filter_map(|mutation| match mutation {
            Mutation::DeleteNodes(deletion) => Some(deletion),
            _ => None,
        });
        self.requests.iter_deletions().chain(in_flight)
    }
}
