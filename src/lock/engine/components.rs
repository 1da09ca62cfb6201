//! The engine's fields.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use rand::rngs::StdRng;

use crate::lock::{
    catalog::{INTENTS_DIRECTORY, SELLERS_DIRECTORY},
    namespace::Namespace,
    output::Output,
    state::{
        entry_table::EntryTable, ids::LockPath, in_flight::InFlightRequests, intent_table::IntentTable,
        lease_table::LeaseTable, lock_table::LockTable, path_budget::PathBudget,
        pending_responses::PendingResponses, request_queue::RequestQueue, seller_table::SellerTable,
        session::Session, timers::TimerTable, waiter_table::WaiterTable, watch_registry::WatchRegistry,
    },
};

/// The lock protocol. Pass inputs to the `handle_*` methods, call [`Engine::flush`], and then read
/// [`Engine::poll_output`] and [`Engine::poll_timeout`].
///
/// All components use ordered collections, so that a simulation is reproducible from its seed.
pub struct Engine {
    pub(super) namespace: Namespace,
    pub(super) fairness_window: Duration,
    pub(super) rng: StdRng,
    /// The time of the current input.
    pub(super) now: Instant,
    pub(super) is_draining: bool,
    /// Whether the last session allowed lock caching. `None` before the first session.
    pub(super) is_caching: Option<bool>,

    // A caller is in at most one of these three.
    pub(super) waiters: WaiterTable,
    pub(super) leases: LeaseTable,
    pub(super) pending_responses: PendingResponses,

    pub(super) entries: EntryTable,
    pub(super) locks: LockTable,

    pub(super) intents_path: LockPath,
    pub(super) sellers_path: LockPath,
    pub(super) intents: IntentTable,
    pub(super) sellers: SellerTable,

    pub(super) session: Session,
    pub(super) path_budget: PathBudget,
    pub(super) watches: WatchRegistry,
    pub(super) requests: RequestQueue,
    pub(super) in_flight: InFlightRequests,

    pub(super) timers: TimerTable,
    pub(super) outputs: VecDeque<Output>,
}

impl Engine {
    /// `rng` generates lease ids, so outside tests its seed must be secret.
    pub fn new(
        namespace: Namespace,
        fairness_window: Duration,
        session_timeout: Duration,
        rng: StdRng,
        now: Instant,
    ) -> Self {
        Self {
            intents_path: format!("{}/{INTENTS_DIRECTORY}", namespace.root()).into(),
            sellers_path: format!("{}/{SELLERS_DIRECTORY}", namespace.root()).into(),
            intents: IntentTable::default(),
            sellers: SellerTable::default(),
            is_caching: None,
            namespace,
            fairness_window,
            rng,
            now,
            is_draining: false,
            waiters: WaiterTable::default(),
            leases: LeaseTable::default(),
            pending_responses: PendingResponses::default(),
            entries: EntryTable::default(),
            locks: LockTable::default(),
            session: Session::new(session_timeout),
            path_budget: PathBudget::default(),
            watches: WatchRegistry::default(),
            requests: RequestQueue::default(),
            in_flight: InFlightRequests::new(now),
            timers: TimerTable::default(),
            outputs: VecDeque::new(),
        }
    }

    pub(super) fn emit(&mut self, output: Output) {
        self.outputs.push_back(output);
    }
}
