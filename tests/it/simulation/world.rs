//! One schedule: the sidecars, the virtual clock, and the loop that runs the earliest step.

use std::{
    fmt,
    time::{Duration, Instant},
};

use lockusher::{
    config::{LockCaching, LockConfig, ZnodePath},
    lock::{Engine, Output, namespace::Namespace},
    zookeeper::Event,
};
use rand::{SeedableRng, rngs::StdRng};

use super::{
    Coverage, CoverageCounts,
    callers::Caller,
    ensemble::{Connection, CreatedNode, Session},
    liveness::Phase,
    plan::{LockSet, Plan, SimRng, TIMEOUT},
    tree::{SessionId, Tree},
};

/// Much higher than the step count of any terminating schedule.
const MAX_STEPS: usize = 10_000;

pub struct Sidecar {
    pub engine: Engine,
    pub connection: Connection,
    pub flush_at: Option<Instant>,
    pub paused_until: Instant,
    pub expired_at: Option<Instant>,
    pub is_draining: bool,
    pub is_caching: bool,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Fault,
    RunCaller(usize),
    AdvanceSession(SessionId),
    ServeRequests(usize),
    RestoreConnection(usize),
    RunSidecar(usize),
}

pub struct World<'a> {
    pub plan: Plan,
    pub rng: SimRng,
    pub start: Instant,
    pub now: Instant,
    pub phase: Phase,
    pub tree: Tree,
    pub sessions: Vec<Session>,
    pub created_nodes: Vec<CreatedNode>,
    /// Locks in which another client has deleted a lock node, which voids most guarantees.
    pub externally_modified: LockSet,
    /// Whether another client has deleted a seller node, which voids the exclusion of sales.
    pub was_seller_deleted: bool,
    pub sidecars: Vec<Sidecar>,
    pub callers: Vec<Caller>,
    /// Sorted in descending order.
    fault_times: Vec<Instant>,
    coverage_counts: &'a mut CoverageCounts,
    is_verbose: bool,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, is_verbose: bool, coverage_counts: &'a mut CoverageCounts) -> Self {
        let (mut rng, now) = (SimRng::new(seed), Instant::now());
        let plan = Plan::new(&mut rng);
        let faults = if plan.faults.is_empty() { 0 } else { 1 + rng.random_index(4) };
        let active_duration = plan.arrival_window + Duration::from_millis(plan.max_hold_ms);
        let mut fault_times: Vec<_> =
            (0..faults).map(|_| now + rng.random_duration(active_duration)).collect();
        fault_times.sort_by(|first, second| second.cmp(first));
        let specs = plan.generate_specs(&mut rng);
        let callers = specs
            .into_iter()
            .map(|spec| Caller::new(spec, now + rng.random_duration(plan.arrival_window)))
            .collect();
        let mut world = Self {
            plan,
            rng,
            start: now,
            now,
            phase: Phase::FaultInjection,
            tree: Tree::default(),
            sessions: Vec::new(),
            created_nodes: Vec::new(),
            externally_modified: LockSet::default(),
            was_seller_deleted: false,
            sidecars: Vec::new(),
            callers,
            fault_times,
            coverage_counts,
            is_verbose,
        };
        world.tree.initial_sequence = world.plan.initial_sequence;
        world.sidecars = (0..world.plan.sidecars).map(|_| world.new_sidecar()).collect();
        world.trace(format_args!("{:?}", world.plan));
        world
    }

    pub fn new_sidecar(&mut self) -> Sidecar {
        let config = LockConfig {
            zk_root: ZnodePath("/locks".into()),
            lock_path: self
                .plan
                .is_mapped
                .then(|| "stock:a=/locks/stock:a".parse().unwrap())
                .into_iter()
                .collect(),
            lock_recipe: Vec::new(),
            lock_caching: self.rng.pick(&self.plan.caching_modes),
            fairness_window: self.plan.fairness_window,
        };
        let namespace = Namespace::new(&ZnodePath::default(), &config);
        let rng = StdRng::seed_from_u64(self.rng.random_seed());
        Sidecar {
            engine: Engine::new(namespace, config.fairness_window, TIMEOUT, rng, self.now),
            connection: Connection::down_until(self.now),
            flush_at: None,
            paused_until: self.start,
            expired_at: None,
            is_draining: false,
            is_caching: config.lock_caching == LockCaching::On,
        }
    }

    /// Returns the schedule's virtual duration.
    pub fn run(mut self) -> Duration {
        for _ in 0..MAX_STEPS {
            let (deadline, step) = self.next_step();
            self.now = self.now.max(deadline);
            match step {
                Step::Fault => {
                    self.fault_times.pop();
                    self.inject_fault();
                }
                Step::RunCaller(caller) => self.run_caller(caller),
                Step::AdvanceSession(session) => self.advance_session(session),
                Step::ServeRequests(sidecar) => self.serve_requests(sidecar),
                Step::RestoreConnection(sidecar) => self.restore_connection(sidecar),
                Step::RunSidecar(sidecar) => {
                    self.run_sidecar(sidecar);
                    if self.fault_times.is_empty() && self.advance_phase() {
                        return self.now - self.start;
                    }
                }
            }
        }
        panic!("progress: {}", self.describe_remaining_state());
    }

    fn next_step(&self) -> (Instant, Step) {
        let mut next: Option<(Instant, Step)> = None;
        let mut consider = |deadline: Option<Instant>, not_before: Instant, step| {
            if let Some(deadline) = deadline
                && next.is_none_or(|(earliest, _)| deadline < earliest && not_before < earliest)
            {
                next = Some((deadline.max(not_before), step));
            }
        };
        consider(self.fault_times.last().copied(), self.start, Step::Fault);
        for (id, caller) in
            self.callers.iter().enumerate().filter(|(_, caller)| caller.next_action_at.is_some())
        {
            let resume_at = caller.spec.sidecar.map_or(self.start, |at| self.sidecars[at].paused_until);
            consider(caller.next_action_at, resume_at, Step::RunCaller(id));
        }
        for (id, session) in self.sessions.iter().enumerate() {
            consider(session.get_next_deadline(), self.start, Step::AdvanceSession(id));
        }
        for (id, sidecar) in self.sidecars.iter().enumerate() {
            consider(sidecar.connection.serve_at, self.start, Step::ServeRequests(id));
            consider(sidecar.connection.restore_at, self.start, Step::RestoreConnection(id));
            consider(sidecar.connection.deliver_at, sidecar.paused_until, Step::RunSidecar(id));
            consider(sidecar.flush_at, sidecar.paused_until, Step::RunSidecar(id));
        }
        next.expect("a sidecar always has a pending heartbeat or connection attempt")
    }

    /// Like the driver: passes the delivered events to the engine, then flushes.
    fn run_sidecar(&mut self, id: usize) {
        for _ in 0..self.count_delivered_events(id) {
            let event = self.sidecars[id].connection.events.pop_front().unwrap().0;
            self.trace(format_args!("sidecar {id} receives {event:?}"));
            let sidecar = &mut self.sidecars[id];
            if event == Event::Expired {
                sidecar.expired_at = Some(self.now);
            }
            sidecar.engine.handle_event(self.now, event);
            self.process_outputs(id);
        }
        self.sidecars[id].engine.flush(self.now);
        self.sidecars[id].engine.check_invariants();
        self.process_outputs(id);
        let sidecar = &mut self.sidecars[id];
        sidecar.flush_at = sidecar.engine.poll_timeout();
        if sidecar.is_draining && sidecar.engine.is_drained() {
            self.record_coverage(Coverage::Drained);
            self.restart(id);
        } else if self.is_quiescent(id) {
            self.check_quiescent_sidecar(id);
        }
    }

    /// Passes one input to an engine. Further inputs at the same instant may precede its flush.
    pub fn send_input<T>(&mut self, id: usize, input: impl FnOnce(&mut Engine, Instant) -> T) -> T {
        let result = input(&mut self.sidecars[id].engine, self.now);
        self.sidecars[id].engine.check_invariants();
        self.sidecars[id].flush_at = Some(self.now);
        self.process_outputs(id);
        result
    }

    fn process_outputs(&mut self, id: usize) {
        while let Some(output) = self.sidecars[id].engine.poll_output() {
            self.trace(format_args!("sidecar {id} outputs {output:?}"));
            match output {
                Output::ZooKeeper(effect) => self.send(id, effect),
                Output::Event(caller, event) => self.handle_caller_event(caller.0 as usize, event),
                Output::CallerRemoved(caller) => self.handle_caller_removed(caller.0 as usize),
                Output::WaitEnded { .. } | Output::LeaseEnded { .. } | Output::LeaseLost(_) => {}
            }
        }
    }

    pub fn record_coverage(&mut self, coverage: Coverage) {
        self.record_coverage_if(true, coverage);
    }

    pub fn record_coverage_if(&mut self, is_covered: bool, coverage: Coverage) {
        self.coverage_counts[coverage as usize] += u64::from(is_covered);
    }

    pub fn trace(&self, message: fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{:>9.3} ms  {message}", (self.now - self.start).as_secs_f64() * 1e3);
        }
    }
}
