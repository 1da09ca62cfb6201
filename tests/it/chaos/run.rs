//! The state that all tasks of a run share. They run on one thread, and read one clock.

use std::{
    cell::{Cell, RefCell, RefMut},
    time::Instant,
};

use rand::{SeedableRng, rngs::StdRng};
use tokio::sync::{Notify, RwLock};
use tokio_util::sync::CancellationToken;

use super::{
    deployment::Deployment,
    history::{History, Timestamp},
};

pub struct ChaosRun {
    pub deployment: Deployment,
    pub is_injecting_faults: Cell<bool>,
    pub shutdown: CancellationToken,
    /// The number of `SetStock` calls on the lossy Redis. Each sale holds the read lock, and each `SetStock`
    /// the write lock, so that a sale belongs to exactly one generation.
    pub lossy_generation: RwLock<usize>,
    pub lossy_redis_restarted: Notify,
    seed: u64,
    started_at: Instant,
    history: RefCell<History>,
}

impl ChaosRun {
    pub async fn start(seed: u64) -> Self {
        Self {
            deployment: Deployment::start().await,
            is_injecting_faults: Cell::new(false),
            shutdown: CancellationToken::new(),
            lossy_generation: RwLock::new(0),
            lossy_redis_restarted: Notify::new(),
            seed,
            started_at: Instant::now(),
            history: RefCell::default(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.started_at.elapsed()
    }

    pub fn borrow_history(&self) -> RefMut<'_, History> {
        self.history.borrow_mut()
    }

    /// Each task has its own `stream`, so that timing does not change the values that the others draw.
    pub fn create_rng(&self, stream: u64) -> StdRng {
        StdRng::seed_from_u64(self.seed.rotate_left(16) ^ stream)
    }

    pub fn count_operation(&self, operation: &'static str) {
        *self.borrow_history().operation_counts.entry(operation).or_default() += 1;
    }

    /// Records a response that is a violation regardless of the rest of the history.
    pub fn record_invalid_response(&self, description: String) {
        let description = format!("at {:.3?}: {description}", self.now());
        self.borrow_history().invalid_responses.push(description);
    }
}
