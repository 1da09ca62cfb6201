//! Rollback detection on the lossy Redis. An alarm is a sale that fails with `STOCK_ROLLED_BACK`.

use std::collections::HashMap;

use crate::chaos::{
    history::{History, LossyRestart, LossySale, LossySaleResult},
    schedule::FaultGroup,
};

/// Returns the acknowledged sales that `restart` has certainly lost.
fn list_lost_sales<'a>(history: &'a History, restart: &LossyRestart) -> Vec<&'a LossySale> {
    let Some(cutoff) = restart.loses_writes_after else { return Vec::new() };
    let sales = history.lossy_sales.iter().filter(|sale| sale.is_sold());
    sales.filter(|sale| cutoff <= sale.sent_at && sale.completed_at <= restart.restarted_at).collect()
}

/// The only case under "What can go undetected" in docs/redis.md that the faults can produce: every sidecar
/// with a lost write exited before it had saved its checkpoint, while ZooKeeper was unavailable.
fn may_go_undetected(history: &History, restart: &LossyRestart) -> bool {
    let Some(unsaved_sidecar) = restart.unsaved_sidecar else { return false };
    let rounds = history.rounds.iter();
    let has_zookeeper_fault = rounds
        .filter(|round| (round.started_at..=round.healed_at).contains(&restart.stopped_at))
        .flat_map(|round| &round.faults)
        .any(|fault| fault.kind.get_group() == FaultGroup::ZooKeeper);
    has_zookeeper_fault
        && list_lost_sales(history, restart).iter().all(|sale| sale.sidecar == unsaved_sidecar)
}

/// Only `SetStock` adds units, so two sales of one generation with the same `remaining` sold the same unit.
pub fn check_units_sold_once(history: &History) -> Vec<String> {
    let restarts = history.lossy_restarts.iter();
    let undetectable = Vec::from_iter(restarts.filter(|restart| may_go_undetected(history, restart)));
    let (mut sales_by_unit, mut violations) = (HashMap::new(), Vec::new());
    for sale in &history.lossy_sales {
        let LossySaleResult::Sold { remaining } = sale.result else { continue };
        let undetectable_count =
            undetectable.iter().filter(|restart| restart.restarted_at < sale.completed_at).count();
        if let Some(earlier) = sales_by_unit.insert((sale.generation, undetectable_count, remaining), sale) {
            violations.push(format!("a unit was sold twice: {earlier:?} and {sale:?}"));
        }
    }
    violations
}

/// After a loss, an alarm must follow, and no sale may succeed before the recount.
pub fn check_losses_detected(history: &History) -> Vec<String> {
    let mut violations = Vec::new();
    for restart in &history.lossy_restarts {
        if restart.loses_writes_after.is_none() || may_go_undetected(history, restart) {
            continue;
        }
        let sales = || history.lossy_sales.iter().filter(|sale| sale.generation == restart.generation);
        if !sales().any(|sale| !sale.is_sold() && sale.completed_at > restart.stopped_at) {
            violations.push(format!("a loss raised no alarm: {restart:?}"));
        }
        if let Some(sale) = sales().find(|sale| sale.is_sold() && sale.sent_at > restart.stopped_at) {
            violations.push(format!("{sale:?} succeeded before the recount for {restart:?}"));
        }
    }
    violations
}

/// Each alarm needs an earlier loss that no recount has covered.
pub fn check_no_false_alarms(history: &History) -> Vec<String> {
    let follows_loss = |sale: &LossySale| {
        history.lossy_restarts.iter().any(|restart| {
            restart.loses_writes_after.is_some()
                && restart.generation == sale.generation
                && restart.stopped_at < sale.completed_at
        })
    };
    let false_alarms = history.lossy_sales.iter().filter(|sale| !sale.is_sold() && !follows_loss(sale));
    false_alarms.map(|sale| format!("false alarm: {sale:?}")).collect()
}

/// Without a lost sale, the other checks would pass vacuously.
pub fn check_loss_injected(history: &History) -> Vec<String> {
    let has_loss = history.lossy_restarts.iter().any(|restart| !list_lost_sales(history, restart).is_empty());
    Vec::from_iter((!has_loss).then(|| "the run lost no acknowledged sale".into()))
}
