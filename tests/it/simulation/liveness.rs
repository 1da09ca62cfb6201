//! Liveness properties: a quiescent sidecar has missed no change, and a schedule leaks no state.

use std::time::Duration;

use lockusher::{lock::Renewal, model::Mode};

use super::{
    callers::{Caller, State},
    ensemble::ConnectionState,
    plan::{CallerSpec, INTENTS_PATH, LockSet, PATHS, SELLERS_PATH},
    safety::{is_conflict, is_sequence_exhausted, parse_mode},
    world::World,
};

/// A lease older than this watches its nodes.
const PUBLISH_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    FaultInjection,
    /// Faults have ended. A request acquires a free lock, and one with `wait == 0` is sent as soon as the
    /// first one's release responds.
    FirstTry,
    SecondTry,
}

impl World<'_> {
    pub fn is_injecting_faults(&self) -> bool {
        self.phase == Phase::FaultInjection
    }

    /// Whether the sidecar is connected and ready, with no request or event in flight.
    pub fn is_quiescent(&self, id: usize) -> bool {
        let sidecar = &self.sidecars[id];
        matches!(sidecar.connection.state, ConnectionState::Up)
            && sidecar.connection.session.is_none_or(|session| !self.sessions[session].is_moved)
            && sidecar.connection.requests.is_empty()
            && sidecar.connection.events.is_empty()
            && sidecar.connection.deliver_at.is_none()
            && sidecar.paused_until <= self.now
            && sidecar.flush_at > Some(self.now)
            && sidecar.engine.get_status().is_ready
    }

    fn are_all_quiescent(&self) -> bool {
        (0..self.sidecars.len()).all(|id| self.is_quiescent(id))
    }

    pub fn check_quiescent_sidecar(&mut self, sidecar: usize) {
        for id in 0..self.callers.len() {
            let caller = &self.callers[id];
            if caller.spec.sidecar != Some(sidecar) {
                continue;
            }
            let is_externally_modified = caller.spec.locks.intersects(self.externally_modified);
            if caller.state == State::Waiting && !is_externally_modified {
                // A waiter for an exhausted lock polls until the lock is empty.
                let is_blocked = |lock| self.plan.initial_sequence > 0 || self.is_blocked(id, sidecar, lock);
                assert!(
                    caller.spec.locks.iter().any(is_blocked) || self.is_behind_seller(id, sidecar),
                    "progress: caller {id} waits for a free lock"
                );
            } else if caller.is_subscribed() && caller.spec.renewal == Renewal::Catalog {
                self.check_quiescent_catalog_lease(id);
            } else if caller.is_subscribed() {
                assert!(!caller.is_force_released, "force-release: caller {id} was not notified");
                let is_watched = self.now > caller.granted_at + PUBLISH_DELAY && !caller.is_contended;
                assert!(
                    !is_watched || self.has_znodes(caller, caller.spec.locks),
                    "loss: caller {id} was not notified of its node's deletion"
                );
                if caller.spec.renewal == Renewal::Cached && caller.parent.is_none() && !caller.is_contended {
                    let mut queue = caller.spec.locks.iter().flat_map(|lock| self.tree.children(PATHS[lock]));
                    let is_uncontended = queue.all(|child| {
                        parse_mode(&child.name) == Mode::Shared && !is_sequence_exhausted(&child.name)
                    });
                    assert!(is_uncontended, "progress: caller {id}'s cached lease did not receive Contended");
                }
            }
            self.callers[id].must_be_revoked |= self.callers[id].is_force_released;
        }
    }

    fn is_blocked(&self, id: usize, sidecar: usize, lock: usize) -> bool {
        let (waiter, session) = (&self.callers[id], self.sidecars[sidecar].connection.session);
        let queue = self.tree.children(PATHS[lock]);
        let Some(last) = queue.iter().rposition(|child| Some(child.session) == session) else { return false };
        let others = queue[..last].iter().filter(|child| Some(child.session) != session);
        let locals = (0..self.callers.len()).filter(|&other| {
            let (caller, root) = (&self.callers[other], &self.callers[self.find_root_caller(other)]);
            (other != id && caller.is_known() && caller.spec.sidecar == Some(sidecar))
                && root.spec.locks.intersects(LockSet::one(lock))
                && root.requested_at <= waiter.requested_at
        });
        let locals = locals.map(|other| self.callers[self.find_root_caller(other)].spec.mode);
        let predecessors: Vec<Mode> = others.map(|child| parse_mode(&child.name)).chain(locals).collect();
        let is_full = match waiter.spec.mode {
            Mode::Semaphore(permits) if self.plan.faults.is_empty() && self.are_all_quiescent() => {
                predecessors.len() >= permits.get() as usize
            }
            // A free permit propagates through the queue, so a fault at another sidecar can delay it.
            Mode::Semaphore(_) => !predecessors.is_empty(),
            _ => false,
        };
        is_full || predecessors.iter().any(|&mode| is_conflict(mode, waiter.spec.mode))
    }

    /// Starts the next phase once all faults have ended. Returns whether the schedule is complete.
    pub fn advance_phase(&mut self) -> bool {
        if self.callers.iter().any(|caller| caller.state != State::Removed)
            || self.tree.has_children()
            || !self.are_all_quiescent()
            || self.sessions.iter().any(|session| session.late_writes.is_some())
        {
            return false;
        }
        if self.phase == Phase::FaultInjection {
            self.add_try_once_caller(Phase::FirstTry);
            return false;
        }
        if !self.sidecars.iter().all(|sidecar| sidecar.engine.is_idle()) {
            return false;
        }
        for sidecar in &self.sidecars {
            assert!(
                sidecar.connection.watches.is_empty(),
                "leak: the watches {:?} remain",
                sidecar.connection.watches
            );
        }
        // In other schedules, an empty parent may remain until ZooKeeper deletes the container.
        if self.plan.faults.is_empty() && self.callers.iter().all(|caller| caller.spec.sidecar.is_some()) {
            let remaining = PATHS[self.plan.is_mapped.into()..]
                .iter()
                .chain(&[SELLERS_PATH, INTENTS_PATH])
                .find(|path| self.tree.has_parent(path));
            assert!(remaining.is_none(), "leak: the parent {remaining:?} remains");
        }
        true
    }

    pub fn start_second_try(&mut self) {
        if self.phase == Phase::FirstTry {
            self.add_try_once_caller(Phase::SecondTry);
        }
    }

    fn add_try_once_caller(&mut self, phase: Phase) {
        self.phase = phase;
        let spec =
            CallerSpec::new_exclusive(Some(self.rng.random_index(self.sidecars.len())), LockSet::one(0));
        // Only a request that may wait gets a deferred release.
        let wait = (phase == Phase::SecondTry || self.rng.one_in(2)).then_some(Duration::ZERO);
        self.callers.push(Caller::new(CallerSpec { wait, ..spec }, self.now));
    }

    pub fn describe_remaining_state(&self) -> String {
        let callers = self.callers.iter().enumerate().filter(|(_, caller)| caller.state != State::Removed);
        let callers: Vec<_> = callers.map(|(id, caller)| (id, caller.state)).collect();
        let znodes: Vec<_> = PATHS
            .iter()
            .chain(&[SELLERS_PATH, INTENTS_PATH])
            .flat_map(|path| self.tree.children(path))
            .map(|child| &child.name)
            .collect();
        let idle: Vec<_> = self.sidecars.iter().map(|sidecar| sidecar.engine.is_idle()).collect();
        format!(
            "the schedule does not terminate. Callers: {callers:?}. Znodes: {znodes:?}. Idle engines: {idle:?}"
        )
    }
}
