//! The parameters that a seed determines. Each schedule uses a subset of the caller and fault kinds, so
//! that those interact often.

use std::{num::NonZeroU32, time::Duration};

use lockusher::{config::LockCaching, lock::Renewal, model::Mode};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::faults::Fault;

pub const TIMEOUT: Duration = Duration::from_secs(1);
/// The maximum `tickTime` for which the guarantees hold.
pub const TICK: Duration = Duration::from_millis(100);
pub const NAMES: [&str; 3] = ["stock:a", "b", "stock:c"];
pub const PATHS: [&str; 3] = ["/locks/stock:a", "/locks/b", "/locks/stock:c"];
pub const SELLERS_PATH: &str = "/locks/%sellers";
pub const INTENTS_PATH: &str = "/locks/%intents";

pub struct SimRng(Xoshiro256PlusPlus);

impl SimRng {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn random_seed(&mut self) -> u64 {
        self.0.random()
    }

    pub fn random_index(&mut self, bound: usize) -> usize {
        self.0.random_range(..bound)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.random_index(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random_index(choices.len())]
    }

    pub fn random_duration(&mut self, max: Duration) -> Duration {
        Duration::from_micros(1 + self.random_index(max.as_micros() as usize) as u64)
    }

    /// A duration up to a randomly chosen bound, so that short and long durations are both common.
    pub fn random_millis(&mut self, bounds: &[u64]) -> Duration {
        let max = self.pick(bounds);
        self.random_duration(Duration::from_millis(max))
    }

    /// The subset is never empty.
    fn pick_subset<T: Copy>(&mut self, choices: &[T]) -> Vec<T> {
        let required_index = self.random_index(choices.len());
        (0..choices.len())
            .filter(|&index| index == required_index || self.one_in(3))
            .map(|index| choices[index])
            .collect()
    }
}

/// A set of indexes into [`NAMES`] and [`PATHS`].
#[derive(Clone, Copy, Debug, Default)]
pub struct LockSet(u8);

impl LockSet {
    pub fn one(lock: usize) -> Self {
        Self(1 << lock)
    }

    pub fn insert(&mut self, lock: usize) {
        self.0 |= Self::one(lock).0;
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..NAMES.len()).filter(move |&lock| self.intersects(Self::one(lock)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CallerSpec {
    /// `None` for a client such as Curator, which connects to ZooKeeper directly.
    pub sidecar: Option<usize>,
    pub locks: LockSet,
    pub mode: Mode,
    pub renewal: Renewal,
    pub wait: Option<Duration>,
    pub ttl: Option<Duration>,
}

impl CallerSpec {
    pub fn new_exclusive(sidecar: Option<usize>, locks: LockSet) -> Self {
        Self { sidecar, locks, mode: Mode::Exclusive, renewal: Renewal::ByCaller, wait: None, ttl: None }
    }
}

#[derive(Clone, Copy)]
enum CallerKind {
    Exclusive,
    Shared,
    Semaphore,
    Cached,
    Catalog,
    Foreign,
}

#[derive(Debug)]
pub struct Plan {
    pub sidecars: usize,
    pub locks: usize,
    pub fairness_window: Duration,
    /// Each start of a sidecar picks its `--lock-caching` from these.
    pub caching_modes: Vec<LockCaching>,
    /// The first lock has a `--lock-path` rule, so its parent is never deleted.
    pub is_mapped: bool,
    /// The initial sequence counter of the first parent.
    pub initial_sequence: i32,
    /// All requests arrive within this duration.
    pub arrival_window: Duration,
    /// The maximum time for which a caller holds a lock.
    pub max_hold_ms: u64,
    /// The server's `zookeeper.multiRead.maxOps`.
    pub multi_read_max_ops: usize,
    /// The kinds of fault that may be injected.
    pub faults: Vec<Fault>,
}

impl Plan {
    pub fn new(rng: &mut SimRng) -> Self {
        let mut faults = if rng.one_in(6) { Vec::new() } else { rng.pick_subset(Fault::WITHIN_ASSUMPTIONS) };
        faults.extend(rng.one_in(8).then_some(Fault::ExternalDelete));
        Self {
            sidecars: rng.pick(&[1, 2, 2, 2, 3]),
            locks: rng.pick(&[1, 1, 2, 3]),
            fairness_window: Duration::from_millis(rng.pick(&[0, 10])),
            caching_modes: rng.pick_subset(&[
                LockCaching::On,
                LockCaching::On,
                LockCaching::Auto,
                LockCaching::Off,
            ]),
            is_mapped: rng.one_in(8),
            initial_sequence: if rng.one_in(8) {
                rng.pick(&[2_000_000_000, i32::MAX]) - rng.pick(&[1, 3])
            } else {
                0
            },
            arrival_window: Duration::from_millis(rng.pick(&[10, 40, 200, 600])),
            max_hold_ms: rng.pick(&[5, 30, 300, 300, 1500]),
            multi_read_max_ops: rng.pick(&[1, 2, 1_000]),
            faults,
        }
    }

    /// Whether an entry may be requeued, or have a sequence number that does not reflect its creation order.
    pub fn can_reorder_queue(&self) -> bool {
        self.faults.contains(&Fault::ExternalDelete) || self.initial_sequence > 2_100_000_000
    }

    pub fn generate_specs(&self, rng: &mut SimRng) -> Vec<CallerSpec> {
        use CallerKind::*;
        let mut kinds = rng.pick_subset(&[Exclusive, Exclusive, Shared, Semaphore, Cached, Foreign]);
        kinds.extend((self.caching_modes.contains(&LockCaching::On) && rng.one_in(2)).then_some(Catalog));
        let permits = rng.pick(&[1, 2, 2, 3]);
        let spec = |rng: &mut SimRng| {
            let base = CallerSpec::new_exclusive(
                Some(rng.random_index(self.sidecars)),
                LockSet::one(rng.random_index(self.locks)),
            );
            let several_locks = if rng.one_in(3) {
                LockSet(1 + rng.random_index((1 << self.locks) - 1) as u8)
            } else {
                base.locks
            };
            let waits = [None, None, None, Some(Duration::ZERO), Some(rng.random_millis(&[5, 300]))];
            let base = CallerSpec { wait: rng.pick(&waits), ..base };
            let base = if rng.one_in(3) {
                CallerSpec { renewal: Renewal::ByEngine, ..base }
            } else {
                CallerSpec { ttl: rng.one_in(2).then(|| rng.random_millis(&[20, 500])), ..base }
            };
            match rng.pick(&kinds) {
                Exclusive => CallerSpec { locks: several_locks, ..base },
                Shared => CallerSpec { locks: several_locks, mode: Mode::Shared, ..base },
                Semaphore => {
                    let permits = NonZeroU32::new(permits + u32::from(rng.one_in(12))).unwrap();
                    CallerSpec { mode: Mode::Semaphore(permits), ..base }
                }
                Cached => CallerSpec { mode: Mode::Shared, renewal: Renewal::Cached, ttl: None, ..base },
                Catalog => CallerSpec {
                    mode: Mode::Shared,
                    renewal: Renewal::Catalog,
                    ..CallerSpec::new_exclusive(base.sidecar, LockSet::default())
                },
                Foreign => CallerSpec::new_exclusive(None, base.locks),
            }
        };
        (0..3 + rng.random_index(7)).map(|_| spec(rng)).collect()
    }
}
