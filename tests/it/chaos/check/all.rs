//! The list of checks.

use super::{leases, memory, rollback, stock};
use crate::chaos::history::History;

pub fn find_violations(history: &History) -> Vec<String> {
    let checks = [
        |history: &History| history.invalid_responses.clone(),
        check_progress,
        leases::check_exclusion,
        leases::check_fencing,
        stock::check_conservation,
        stock::check_log_replay,
        stock::check_exactly_once,
        stock::check_buyer_limits,
        stock::check_recounts,
        rollback::check_units_sold_once,
        rollback::check_losses_detected,
        rollback::check_no_false_alarms,
        rollback::check_loss_injected,
        check_orphaned_znodes,
        memory::check_memory_growth,
    ];
    checks.iter().flat_map(|check| check(history)).collect()
}

fn check_progress(history: &History) -> Vec<String> {
    let stalled = history.rounds.iter().filter(|round| round.is_stalled());
    stalled.map(|round| format!("no progress after {round}")).collect()
}

fn check_orphaned_znodes(history: &History) -> Vec<String> {
    history.orphaned_znodes.iter().map(|path| format!("orphaned znode {path}")).collect()
}
