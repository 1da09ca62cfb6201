//! Simulated callers: the next action of each, and the events that it has received.

use std::time::{Duration, Instant};

use lockusher::{
    lock::{
        CallerId, LockEvent, LockRequest, Renewal, catalog::build_catalog_request,
        data::MAX_CALLERS_PER_ENTRY,
    },
    model::{Lease, LockName, Mode, Owner, Reason},
    zookeeper::{Response, WriteOp},
};

use super::{
    Coverage,
    faults::Fault,
    plan::{CallerSpec, LockSet, NAMES, PATHS},
    tree::SessionId,
    world::World,
};

/// Bounds the callers that a schedule adds to those of its plan.
const MAX_CALLERS: usize = 14;

/// The session of operators and foreign contenders. It never expires.
pub const EXTERNAL_SESSION: SessionId = SessionId::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    NotStarted,
    Waiting,
    Holding,
    /// The request was rejected, or the lease was reported as lost.
    Ended,
    Removed,
}

#[derive(Debug)]
pub struct Caller {
    pub spec: CallerSpec,
    pub state: State,
    pub next_action_at: Option<Instant>,
    pub requested_at: Instant,
    /// The caller whose lease this one re-enters.
    pub parent: Option<usize>,
    pub lease: Option<Lease>,
    pub was_granted: bool,
    pub granted_at: Instant,
    holds_until: Instant,
    /// The caller has released or cancelled, and no longer uses the lock.
    pub has_released: bool,
    /// The caller no longer reads events, and may still use the lock.
    pub is_unresponsive: bool,
    pub is_contended: bool,
    /// Whether the caller has sent a `Release`, as opposed to a cancel.
    has_sent_release: bool,
    /// When that `Release` responded.
    pub released_at: Option<Instant>,
    /// The locks that a catalog lease's last event excluded.
    pub excluded: Option<LockSet>,
    /// The locks that a catalog lease has covered at any time. A sale of each may be in flight.
    pub covered: LockSet,
    pub is_force_released: bool,
    pub has_reached_max_hold: bool,
    /// The sidecar has had time to read the force-release, or `max_hold` has elapsed, so a renewal must fail.
    pub must_be_revoked: bool,
    /// The path of a foreign contender's node.
    pub znode: Option<String>,
}

impl Caller {
    pub fn new(spec: CallerSpec, at: Instant) -> Self {
        Self {
            spec,
            state: State::NotStarted,
            next_action_at: Some(at),
            requested_at: at,
            parent: None,
            lease: None,
            was_granted: false,
            granted_at: at,
            holds_until: at,
            has_released: false,
            is_unresponsive: false,
            is_contended: false,
            has_sent_release: false,
            released_at: None,
            excluded: None,
            covered: LockSet::default(),
            is_force_released: false,
            has_reached_max_hold: false,
            must_be_revoked: false,
            znode: None,
        }
    }

    /// Whether the caller's engine has a record of it.
    pub fn is_known(&self) -> bool {
        !matches!(self.state, State::NotStarted | State::Removed)
    }

    /// Whether the caller may be using the lock, regardless of its sidecar's state.
    pub fn is_valid(&self, now: Instant) -> bool {
        self.was_granted
            && !self.has_released
            && self.lease.as_ref().is_none_or(|lease| now < lease.valid_until)
    }

    /// Whether the caller relies on the engine for renewals and for notification of a loss.
    pub fn is_subscribed(&self) -> bool {
        self.state == State::Holding
            && self.spec.renewal != Renewal::ByCaller
            && !self.has_released
            && !self.is_unresponsive
    }

    /// The zxid of the caller's queue entry, derived from its fencing token.
    pub fn zxid(&self) -> Option<i64> {
        self.lease.as_ref().map(|lease| lease.token / MAX_CALLERS_PER_ENTRY as i64)
    }
}

impl World<'_> {
    pub fn run_caller(&mut self, id: usize) {
        let caller = &mut self.callers[id];
        caller.next_action_at = None;
        let Some(sidecar) = caller.spec.sidecar else { return self.run_foreign_caller(id) };
        match caller.state {
            State::NotStarted => self.send_acquire(id, sidecar),
            State::Holding if self.now < caller.holds_until => self.use_lock(id, sidecar),
            State::Waiting | State::Holding => self.stop_caller(id, sidecar),
            // The end of the stream drops its guard, but a `Hold` caller may use the lock until the ttl ends.
            State::Ended => {
                caller.has_released |= matches!(caller.spec.renewal, Renewal::Cached | Renewal::Catalog);
                self.send_input(sidecar, |engine, now| engine.handle_cancel(now, CallerId(id as u64)));
            }
            State::Removed => {}
        }
    }

    fn send_acquire(&mut self, id: usize, sidecar: usize) {
        let cancels_early = self.is_injecting_faults() && self.rng.one_in(5);
        let parent = self.callers[id].parent.map(|parent| self.callers[parent].lease.as_ref().unwrap().id);
        let caller = &mut self.callers[id];
        (caller.state, caller.requested_at) = (State::Waiting, self.now);
        caller.next_action_at = cancels_early.then(|| self.now + self.rng.random_millis(&[1, 5, 200]));
        let CallerSpec { locks, mode, renewal, wait, ttl, .. } = caller.spec;
        let names = locks.iter().rev().map(|lock| LockName::new(NAMES[lock]).unwrap()).collect();
        let request = LockRequest {
            names,
            mode,
            wait,
            response_deadline: None,
            ttl,
            owner: Owner::new("caller").unwrap(),
            parent,
        };
        let request =
            if renewal == Renewal::Catalog { build_catalog_request(request.owner) } else { request };
        self.trace(format_args!("caller {id} sends sidecar {sidecar} {request:?}, {renewal:?}"));
        self.send_input(sidecar, |engine, now| {
            engine.handle_acquire(now, CallerId(id as u64), request, renewal)
        });
    }

    fn use_lock(&mut self, id: usize, sidecar: usize) {
        self.schedule_next_use(id);
        let Caller { spec, must_be_revoked, ref lease, .. } = self.callers[id];
        let lease = lease.as_ref().unwrap().id;
        if self.should_inject(Fault::ForceRelease) {
            self.force_release();
        } else if matches!(spec.renewal, Renewal::ByCaller | Renewal::ByEngine)
            && self.callers.len() < MAX_CALLERS
            && self.rng.one_in(5)
        {
            let locks = self.rng.pick(&[spec.locks, LockSet::one(spec.locks.iter().next().unwrap())]);
            let mode =
                if spec.mode == Mode::Exclusive && self.rng.one_in(3) { Mode::Shared } else { spec.mode };
            let renewal = self.rng.pick(&[Renewal::ByCaller, Renewal::Cached]);
            let spec = CallerSpec { locks, mode, renewal, ttl: None, ..spec };
            self.callers.push(Caller { parent: Some(id), ..Caller::new(spec, self.now) });
        } else if spec.renewal == Renewal::ByEngine && self.is_injecting_faults() && self.rng.one_in(40) {
            self.trace(format_args!("caller {id} reaches its max_hold"));
            for other in 0..self.callers.len() {
                let is_revoked = self.find_root_caller(other) == id;
                self.callers[other].has_reached_max_hold |= is_revoked;
            }
            self.send_input(sidecar, |engine, now| {
                engine.handle_revoke(now, CallerId(id as u64), "reached its max_hold")
            });
            self.callers[id].must_be_revoked = true;
        } else if spec.renewal == Renewal::ByCaller || self.rng.one_in(8) {
            let ttl = self.rng.one_in(4).then(|| self.rng.random_millis(&[500]));
            let result = self.send_input(sidecar, |engine, now| engine.handle_renew(now, lease, ttl));
            self.trace(format_args!("caller {id} renews: {result:?}"));
            match result {
                Ok(lease) => self.handle_renewal(id, lease),
                Err(error) => {
                    self.record_coverage_if(
                        error.reason == Reason::ZookeeperUnavailable,
                        Coverage::RenewalRejected,
                    );
                    self.record_coverage_if(must_be_revoked, Coverage::ForceReleased);
                }
            }
        }
    }

    fn schedule_next_use(&mut self, id: usize) {
        let caller = &mut self.callers[id];
        caller.next_action_at =
            Some(caller.holds_until.min(self.now + self.rng.random_millis(&[10, 300, 300])));
    }

    fn stop_caller(&mut self, id: usize, sidecar: usize) {
        let choice = if self.is_injecting_faults() { self.rng.random_index(8) } else { 7 };
        let (caller, caller_id) = (&mut self.callers[id], CallerId(id as u64));
        let lease = caller.lease.as_ref().map(|lease| lease.id);
        caller.is_unresponsive = choice == 0;
        caller.has_released = !caller.is_unresponsive;
        self.trace(format_args!(
            "caller {id} {}",
            if choice == 0 { "becomes unresponsive" } else { "releases" }
        ));
        match (choice, lease) {
            (0, _) => self.send_input(sidecar, |engine, now| engine.handle_abandon(now, caller_id)),
            (1 | 2, _) | (_, None) => {
                self.send_input(sidecar, |engine, now| engine.handle_cancel(now, caller_id))
            }
            (_, Some(lease)) => {
                self.callers[id].has_sent_release = true;
                self.send_input(sidecar, |engine, now| engine.handle_release(now, lease));
            }
        }
    }

    pub fn handle_caller_event(&mut self, id: usize, event: LockEvent) {
        match (self.callers[id].state, event) {
            (State::Waiting, LockEvent::Held(lease)) => {
                self.callers[id].lease = Some(lease);
                self.handle_grant(id);
            }
            (State::Holding, LockEvent::Held(lease)) => self.handle_renewal(id, lease),
            (State::Holding, LockEvent::AtRisk(_)) => self.record_coverage(Coverage::HoldAtRisk),
            (State::Holding, LockEvent::Contended) => {
                let spec = self.callers[id].spec;
                if spec.renewal == Renewal::Catalog {
                    self.record_coverage(Coverage::CatalogLeaseContended);
                    self.callers
                        .extend((self.callers.len() < MAX_CALLERS).then(|| Caller::new(spec, self.now)));
                } else {
                    self.record_coverage(Coverage::CachedLeaseContended);
                }
                let caller = &mut self.callers[id];
                assert!(
                    !std::mem::replace(&mut caller.is_contended, true),
                    "caller {id} received Contended twice"
                );
                caller.holds_until = self.now + self.rng.random_millis(&[5]);
                caller.next_action_at = caller.next_action_at.map(|_| caller.holds_until);
            }
            (State::Waiting | State::Holding, LockEvent::Excluded(items)) => {
                self.handle_excluded_items(id, &items)
            }
            (State::Waiting | State::Holding, LockEvent::Ended(error)) => {
                self.check_error(id, &error);
                (self.callers[id].state, self.callers[id].next_action_at) = (State::Ended, Some(self.now));
            }
            (state, event) => panic!("caller {id} received {event:?} in state {state:?}"),
        }
    }

    fn handle_grant(&mut self, id: usize) {
        if self.callers[id].spec.renewal != Renewal::Catalog {
            self.check_grant(id);
        }
        let hold_duration = if self.is_injecting_faults() {
            self.rng.random_millis(&[2, self.plan.max_hold_ms])
        } else {
            Duration::ZERO
        };
        let caller = &mut self.callers[id];
        (caller.state, caller.was_granted) = (State::Holding, true);
        (caller.granted_at, caller.holds_until) = (self.now, self.now + hold_duration);
        if !caller.has_released && !caller.is_unresponsive {
            self.schedule_next_use(id);
        }
        self.update_covered_items(id);
    }

    fn handle_renewal(&mut self, id: usize, lease: Lease) {
        self.check_renewal(id, &lease);
        self.callers[id].lease = Some(lease);
        if self.callers[id].spec.renewal == Renewal::Catalog {
            self.check_catalog_leases()
        } else {
            self.check_lease(id)
        }
    }

    pub fn handle_caller_removed(&mut self, id: usize) {
        let caller = &mut self.callers[id];
        assert!(caller.is_known(), "caller {id} was removed twice");
        assert!(!caller.is_subscribed(), "loss: caller {id} was not notified that its lease ended");
        let has_stopped = caller.has_released || caller.is_unresponsive;
        assert!(caller.state != State::Waiting || has_stopped, "caller {id} received no response");
        (caller.state, caller.next_action_at) = (State::Removed, None);
        if caller.has_sent_release {
            caller.released_at = Some(self.now);
            self.handle_release_response(id);
        }
        self.start_second_try();
    }

    /// Often starts a request for the same locks at once: a reacquisition, or a try-once through any sidecar.
    fn handle_release_response(&mut self, id: usize) {
        let Caller { spec, parent, .. } = self.callers[id];
        if parent.is_some() || spec.renewal == Renewal::Catalog {
            return;
        }
        self.record_coverage_if(
            self.has_znodes(&self.callers[id], spec.locks),
            Coverage::ReleaseBeforeDelete,
        );
        if !self.is_injecting_faults() || self.callers.len() >= MAX_CALLERS {
            return;
        }
        let try_once = CallerSpec {
            wait: Some(Duration::ZERO),
            ..CallerSpec::new_exclusive(Some(self.rng.random_index(self.sidecars.len())), spec.locks)
        };
        if let Some(spec) = self.rng.pick(&[Some(spec), Some(try_once), None]) {
            self.callers.push(Caller::new(spec, self.now + self.rng.random_millis(&[1, 3]) / 4));
        }
    }

    /// Creates a node, and deletes it at the next step. In between, it acquires if its node becomes the oldest.
    fn run_foreign_caller(&mut self, id: usize) {
        let caller = &mut self.callers[id];
        if let Some(znode) = caller.znode.take() {
            (caller.state, caller.has_released) = (State::Removed, true);
            self.commit(EXTERNAL_SESSION, &[WriteOp::Delete(znode)]);
            return;
        }
        (caller.state, caller.next_action_at) =
            (State::Waiting, Some(self.now + self.rng.random_millis(&[20, 1000])));
        let path = PATHS[caller.spec.locks.iter().next().unwrap()];
        let prefix = format!("{path}/_c_{id:036}-{}", self.rng.pick(&["lock-", "unknown-"]));
        let ops = [
            WriteOp::CreateParent { path: path.into(), persistent: false },
            WriteOp::CreateLockNode { prefix, data: b"10.0.0.1".into() },
        ];
        let Response::Written { mut paths, .. } =
            self.commit(EXTERNAL_SESSION, &ops[self.tree.has_parent(path).into()..])
        else {
            unreachable!("the parent exists");
        };
        self.callers[id].znode = paths.pop();
        self.grant_foreign_callers();
    }

    pub fn grant_foreign_callers(&mut self) {
        for id in 0..self.callers.len() {
            let caller = &self.callers[id];
            let Some(znode) = caller.znode.as_ref().filter(|_| caller.state == State::Waiting) else {
                continue;
            };
            let oldest = caller.spec.locks.iter().find_map(|lock| self.tree.children(PATHS[lock]).first());
            if oldest.is_some_and(|oldest| znode.ends_with(&*oldest.name)) {
                self.handle_grant(id);
            }
        }
    }
}
