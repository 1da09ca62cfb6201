//! Runs real lock engines against a model of ZooKeeper, on seeded schedules of requests and faults.
//!
//! `SIMULATION_COUNT` sets the number of schedules and `SIMULATION_SEED` the first seed. A run of one
//! schedule prints each step.

mod callers;
mod catalog;
mod conformance;
mod ensemble;
mod faults;
mod liveness;
mod names;
mod plan;
mod queue_order;
mod round_trips;
mod safety;
mod server_errors;
mod timeouts;
mod tree;
mod world;

use std::{
    env,
    panic::{AssertUnwindSafe, catch_unwind},
};

use proptest::test_runner::{Config, RngSeed};
use strum::{EnumCount, IntoEnumIterator};

use self::world::World;

const DEFAULT_SCHEDULE_COUNT: u64 = 5_000;
const MAX_FAILURES: usize = 10;

/// Situations that the schedules must cover, so that a passing run is meaningful.
#[derive(Clone, Copy, Debug, strum::EnumCount, strum::EnumIter)]
enum Coverage {
    LostCreateResponse,
    LateWriteApplied,
    CreateAfterBarrier,
    GrantFromRecoveredEntry,
    GrantFromRecoveredPermitBatch,
    StaleRead,
    ReadFromPartitionedFollower,
    FailedBatch,
    ParentMissing,
    ContainerDeleted,
    StaleVersion,
    SessionExpired,
    SessionOutlivedItsClient,
    GrantAfterExpiry,
    SeveralGrantsFromEntry,
    SeveralLocksGranted,
    ConcurrentSharedHolders,
    AllPermitsTaken,
    PermitsMismatch,
    ReentrantGrant,
    Busy,
    Unavailable,
    RenewalRejected,
    HoldAtRisk,
    HoldLost,
    CachedLeaseContended,
    ForceReleased,
    MaxHoldReached,
    GrantAfterForeignHolder,
    CrashDuringLease,
    Drained,
    ExhaustedSequence,
    OverflowedSequence,
    HolderDeleted,
    MultiReadSplit,
    ServerError,
    CatalogLeaseContended,
    ItemExcluded,
    ExclusionEnded,
    GrantAfterSeller,
    SellerDeleted,
    ReleaseBeforeDelete,
    GrantFromRetainedEntry,
    TryOnceAfterDeferredRelease,
}

type CoverageCounts = [u64; Coverage::COUNT];

fn read_env_number(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.trim().parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Generates the same cases on every run.
fn build_proptest_config() -> Config {
    Config { cases: 1_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[test]
fn every_schedule_satisfies_guarantees() {
    let first = read_env_number("SIMULATION_SEED").unwrap_or(0);
    let count = read_env_number("SIMULATION_COUNT").unwrap_or(DEFAULT_SCHEDULE_COUNT);
    let mut coverage_counts = [0; Coverage::COUNT];
    let fails = |&seed: &u64| {
        catch_unwind(AssertUnwindSafe(|| World::new(seed, count == 1, &mut coverage_counts).run())).is_err()
    };
    let failed: Vec<u64> = (first..first + count).filter(fails).take(MAX_FAILURES).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed. Replay one with:\n\
         SIMULATION_SEED={} SIMULATION_COUNT=1 cargo test --test it every_schedule",
        failed[0]
    );
    for coverage in Coverage::iter().filter(|_| count >= DEFAULT_SCHEDULE_COUNT) {
        println!("{coverage:?}: {}", coverage_counts[coverage as usize]);
        assert!(coverage_counts[coverage as usize] > 0, "no schedule covered {coverage:?}");
    }
}

#[test]
fn same_seed_produces_same_schedule() {
    let run = |seed| {
        let mut coverage_counts = [0; Coverage::COUNT];
        (World::new(seed, false, &mut coverage_counts).run(), coverage_counts)
    };
    (0..50).for_each(|seed| assert_eq!(run(seed), run(seed), "seed {seed}"));
}
