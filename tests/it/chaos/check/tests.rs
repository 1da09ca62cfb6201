//! Each check accepts a valid history, and rejects one with a single mutation.

use std::time::Duration;

use super::all::find_violations;
use crate::chaos::{
    deployment::{BUSY_SIDECAR, IDLE_SIDECAR},
    history::{
        FaultRound, History, ItemState, LeaseInterval, LogEntry, LogOperation, LossyRestart, LossySale,
        LossySaleResult, Mode, Order, OrderKind, OrderLine, Outcome,
    },
    schedule::{FaultKind, InjectedFault},
};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn build_interval(
    lock: &'static str,
    mode: Mode,
    token: i64,
    granted_at: u64,
    ends_at: u64,
) -> LeaseInterval {
    LeaseInterval {
        lock,
        mode,
        token,
        sidecar: 0,
        requested_at: seconds(0),
        granted_at: seconds(granted_at),
        ends_at: seconds(ends_at),
    }
}

fn build_round(kind: FaultKind, started_at: u64) -> FaultRound {
    let faults = vec![InjectedFault { kind, target: 0, delay: seconds(0), duration: seconds(1) }];
    let (lock_recovery, sale_recovery) = (Some(seconds(1)), Some(seconds(1)));
    FaultRound {
        faults,
        started_at: seconds(started_at),
        healed_at: seconds(started_at + 1),
        recovered_at: seconds(started_at + 2),
        lock_recovery,
        sale_recovery,
        lossy_sale_recovery: Some(seconds(1)),
    }
}

/// Updates the log and the counter, as the script would.
fn append_log_entry(history: &mut History, order: usize, operation: LogOperation, change: i64) {
    history.final_items[0].remaining += change;
    history.log.push(LogEntry {
        order,
        item: "tea",
        operation,
        change,
        remaining: history.final_items[0].remaining,
    });
}

/// `remaining` is `None` for `STOCK_ROLLED_BACK`.
fn build_sale(sidecar: usize, generation: usize, sent_at: u64, remaining: Option<i64>) -> LossySale {
    let result =
        remaining.map_or(LossySaleResult::RolledBack, |remaining| LossySaleResult::Sold { remaining });
    LossySale { sidecar, generation, sent_at: seconds(sent_at), completed_at: seconds(sent_at + 1), result }
}

fn build_restart(generation: usize, loses_writes_after: Option<u64>, stopped_at: u64) -> LossyRestart {
    LossyRestart {
        generation,
        loses_writes_after: loses_writes_after.map(seconds),
        stopped_at: seconds(stopped_at),
        restarted_at: seconds(stopped_at + 1),
        unsaved_sidecar: None,
    }
}

/// The busy sidecar exits during a ZooKeeper outage, and the unit of its lost sale is sold again.
fn add_undetectable_loss(history: &mut History) {
    history.rounds.push(build_round(FaultKind::KillQuorum, 52));
    let restart = LossyRestart { unsaved_sidecar: Some(BUSY_SIDECAR), ..build_restart(2, Some(50), 53) };
    history.lossy_restarts.push(restart);
    history.lossy_sales.push(build_sale(BUSY_SIDECAR, 2, 51, Some(5)));
    history.lossy_sales.push(build_sale(IDLE_SIDECAR, 2, 55, Some(5)));
}

fn build_valid_history() -> History {
    let mut history = History {
        lease_intervals: vec![
            build_interval("mutex", Mode::Exclusive, 10, 1, 3),
            build_interval("mutex", Mode::Shared, 30, 3, 6),
            build_interval("mutex", Mode::Shared, 20, 4, 5),
            build_interval("mutex", Mode::Exclusive, 40, 6, 9),
            // It expired before it arrived, so it conflicts with nothing and its low token is valid.
            build_interval("mutex", Mode::Exclusive, 5, 7, 1),
            build_interval("semaphore", Mode::Semaphore(2), 1, 1, 5),
            build_interval("semaphore", Mode::Semaphore(2), 2, 2, 4),
            build_interval("semaphore", Mode::Semaphore(2), 3, 4, 6),
        ],
        final_items: vec![ItemState { item: "tea", remaining: 0, reserved: 1, buyer_limit: Some(3) }],
        recount_conflicts: vec![("tea", seconds(11), seconds(12))],
        rounds: vec![build_round(FaultKind::FailOver, 10), build_round(FaultKind::DelayBatches, 20)],
        memory_samples: (0..600)
            .map(|second| (seconds(second), [Some((10 << 20) + second % 7 * 100_000); 3]))
            .collect(),
        lossy_sales: vec![
            build_sale(BUSY_SIDECAR, 1, 28, Some(9)),
            // The first restart loses this sale.
            build_sale(BUSY_SIDECAR, 1, 31, Some(8)),
            build_sale(IDLE_SIDECAR, 1, 35, None),
            build_sale(IDLE_SIDECAR, 2, 36, Some(7)),
            build_sale(BUSY_SIDECAR, 2, 45, Some(6)),
        ],
        lossy_restarts: vec![build_restart(1, Some(30), 33), build_restart(2, None, 40)],
        ..History::default()
    };
    let (apply, revert) = (LogOperation::Apply, LogOperation::Revert);
    let orders: [(_, _, _, &[_]); 8] = [
        (OrderKind::Adjustment, 10, Outcome::Applied, &[(apply, 10)]),
        (OrderKind::Sale, -2, Outcome::Applied, &[(apply, -2)]),
        (OrderKind::Sale, -3, Outcome::Reverted, &[(apply, -3), (revert, 3)]),
        (OrderKind::Reservation, -2, Outcome::Applied, &[(apply, -2), (LogOperation::Confirm, 0)]),
        (OrderKind::Reservation, -1, Outcome::Reserved, &[(apply, -1)]),
        (OrderKind::Sale, -1, Outcome::Unknown, &[(apply, -1)]),
        (OrderKind::Sale, -1, Outcome::Rejected, &[]),
        (OrderKind::Sale, -1, Outcome::RejectedOrReverted, &[]),
    ];
    for (index, (kind, change, outcome, operations)) in orders.into_iter().enumerate() {
        let lines = vec![OrderLine { item: "tea", change, remaining: None }];
        history.orders.push(Order { kind, lines, buyer: index, created_at: seconds(0), outcome });
        operations
            .iter()
            .for_each(|&(operation, change)| append_log_entry(&mut history, index, operation, change));
    }
    history
}

#[track_caller]
fn assert_violation(expected: &str, mutate: impl FnOnce(&mut History)) {
    let mut history = build_valid_history();
    mutate(&mut history);
    let violations = find_violations(&history);
    assert!(
        violations.iter().any(|violation| violation.contains(expected)),
        "no {expected:?} in {violations:#?}"
    );
}

#[test]
fn accepts_valid_history() {
    assert_eq!(find_violations(&build_valid_history()), [""; 0]);
}

#[test]
fn detects_conflicting_leases() {
    let expected = "valid at once";
    assert_violation(expected, |history| {
        history.lease_intervals.push(build_interval("mutex", Mode::Exclusive, 50, 8, 10))
    });
    assert_violation(expected, |history| history.lease_intervals[0].ends_at = seconds(4));
    assert_violation(expected, |history| history.lease_intervals[1].ends_at = seconds(7));
    assert_violation(expected, |history| history.lease_intervals[6].ends_at = seconds(5));
}

#[test]
fn detects_non_increasing_token() {
    assert_violation("did not increase", |history| history.lease_intervals[3].token = 25);
    assert_violation("did not increase", |history| history.lease_intervals[3].token = 30);
    assert_violation("did not increase", |history| history.lease_intervals[4].requested_at = seconds(2));
}

#[test]
fn detects_unconserved_stock() {
    assert_violation("is not conserved", |history| history.final_items[0].remaining += 1);
    assert_violation("is not conserved", |history| history.final_items.clear());
    // A reservation whose units were never returned.
    assert_violation("is not conserved", |history| history.orders[4].outcome = Outcome::Reverted);
}

#[test]
fn detects_mismatch_of_log_and_counter() {
    assert_violation("has a gap", |history| history.log[2].remaining += 1);
    assert_violation("the log ends at", |history| history.log.truncate(7));
    assert_violation("oversold", |history| append_log_entry(history, 6, LogOperation::Apply, -5));
    assert_violation("no order matches", |history| append_log_entry(history, 99, LogOperation::Apply, -1));
}

#[test]
fn detects_request_applied_twice() {
    assert_violation("applied twice", |history| append_log_entry(history, 1, LogOperation::Apply, -2));
    assert_violation("applied twice", |history| append_log_entry(history, 5, LogOperation::Apply, -1));
    assert_violation("contradicts its response", |history| {
        append_log_entry(history, 2, LogOperation::Revert, 3)
    });
}

#[test]
fn detects_missing_sale() {
    assert_violation("is missing", |history| history.orders[6].outcome = Outcome::Applied);
    // A partially applied cart.
    assert_violation("is missing", |history| {
        history.orders[1].lines.push(OrderLine { item: "jam", change: -1, remaining: None })
    });
}

#[test]
fn detects_mismatch_of_log_and_response() {
    assert_violation("contradicts its response", |history| {
        append_log_entry(history, 6, LogOperation::Apply, -1)
    });
    assert_violation("contradicts its response", |history| {
        append_log_entry(history, 7, LogOperation::Apply, -1)
    });
    // Both the confirmation and the expiry applied.
    assert_violation("contradicts its response", |history| {
        append_log_entry(history, 3, LogOperation::Revert, 2)
    });
    assert_violation("wrong `remaining`", |history| history.orders[1].lines[0].remaining = Some(7));
}

#[test]
fn detects_exceeded_buyer_limit() {
    assert_violation("over the limit", |history| history.orders[3].buyer = 1);
}

#[test]
fn detects_write_under_another_callers_lease() {
    assert_violation("changed under a lease", |history| {
        history.recount_conflicts.push(("tea", seconds(20), seconds(21)))
    });
}

#[test]
fn detects_stall_orphaned_znode_and_invalid_response() {
    assert_violation("no progress", |history| history.rounds[0].lock_recovery = None);
    assert_violation("no progress", |history| history.rounds[1].sale_recovery = None);
    assert_violation("no progress", |history| history.rounds[1].lossy_sale_recovery = None);
    assert_violation("orphaned znode", |history| history.orphaned_znodes.push("/lockusher/mutex".into()));
    assert_violation("no such sale", |history| history.invalid_responses.push("no such sale".into()));
}

#[test]
fn detects_memory_growth() {
    assert_violation("memory grew", |history| {
        for (sampled_at, resident) in &mut history.memory_samples {
            resident[0] = Some((10 << 20) + sampled_at.as_secs() * 15_000);
        }
    });
}

#[test]
fn detects_unit_sold_twice() {
    assert_violation("sold twice", |history| {
        history.lossy_sales.push(build_sale(IDLE_SIDECAR, 2, 46, Some(7)))
    });
}

#[test]
fn detects_loss_without_alarm() {
    assert_violation("raised no alarm", |history| history.lossy_sales.retain(LossySale::is_sold));
    // The alarm is late, and `remaining` is no duplicate.
    assert_violation("before the recount", |history| {
        history.lossy_sales.push(build_sale(IDLE_SIDECAR, 1, 34, Some(3)))
    });
}

#[test]
fn detects_false_alarm() {
    // After a lossless restart, before the loss, and after the recount.
    for (generation, sent_at) in [(2, 42), (1, 20), (2, 37)] {
        assert_violation("false alarm", |history| {
            history.lossy_sales.push(build_sale(BUSY_SIDECAR, generation, sent_at, None))
        });
    }
}

#[test]
fn detects_run_without_lost_sale() {
    assert_violation("lost no acknowledged sale", |history| {
        history.lossy_restarts[0].loses_writes_after = Some(seconds(32))
    });
}

#[test]
fn accepts_only_the_documented_undetected_loss() {
    let mut history = build_valid_history();
    add_undetectable_loss(&mut history);
    assert_eq!(find_violations(&history), [""; 0]);

    let mutations: [fn(&mut History); 3] = [
        |history| history.lossy_restarts[2].unsaved_sidecar = None,
        |history| history.rounds[2] = build_round(FaultKind::KillPrimary, 52),
        // A running sidecar has a lost write too.
        |history| history.lossy_sales.push(build_sale(IDLE_SIDECAR, 2, 52, Some(4))),
    ];
    for mutate in mutations {
        for expected in ["sold twice", "raised no alarm"] {
            assert_violation(expected, |history| {
                add_undetectable_loss(history);
                mutate(history);
            });
        }
    }
    // The exception covers no later sale.
    assert_violation("sold twice", |history| {
        add_undetectable_loss(history);
        history.lossy_sales.push(build_sale(BUSY_SIDECAR, 2, 57, Some(5)));
    });
}
