//! The callers' responses, the sale log and the counters of the durable Redis must agree.

use std::collections::HashMap;

use crate::chaos::history::{History, Item, LogEntry, LogOperation, Order, OrderKind, OrderLine, Outcome};

/// Returns each line of each order, with the order's index and the log entries for that line.
fn list_order_lines(history: &History) -> impl Iterator<Item = (usize, &Order, &OrderLine, Vec<&LogEntry>)> {
    let mut by_order = Vec::from_iter(&history.log);
    by_order.sort_by_key(|entry| entry.order);
    let orders = history.orders.iter().enumerate();
    let lines = orders.flat_map(|(index, order)| order.lines.iter().map(move |line| (index, order, line)));
    lines.map(move |(index, order, line)| {
        let from_first = &by_order[by_order.partition_point(|entry| entry.order < index)..];
        let entries = from_first.iter().copied().take_while(|entry| entry.order == index);
        (index, order, line, entries.filter(|entry| entry.item == line.item).collect())
    })
}

/// Checks that added = remaining + reserved + sold. The log decides only the orders with an unknown outcome.
pub fn check_conservation(history: &History) -> Vec<String> {
    let mut totals = HashMap::<Item, [i64; 3]>::new();
    for (index, order, line, entries) in list_order_lines(history) {
        let [added, reserved, sold] = totals.entry(line.item).or_default();
        let is_applied =
            order.outcome == Outcome::Applied || order.outcome == Outcome::Unknown && !entries.is_empty();
        match order.kind {
            OrderKind::Adjustment if is_applied => *added += line.change,
            _ if is_applied => {
                let changes = history.order_changes.get(&(index, line.item)).into_iter().flatten();
                *sold -= line.change + changes.map(|(_, change)| change).sum::<i64>();
            }
            _ if order.outcome == Outcome::Reserved => *reserved -= line.change,
            _ => {}
        }
    }
    let unbalanced = totals.into_iter().filter_map(|(item, [added, reserved, sold])| {
        let state = history.final_items.iter().find(|state| state.item == item);
        let balanced = state.is_some_and(|state| {
            added == state.remaining + state.reserved + sold && state.reserved == reserved
        });
        (!balanced).then(|| {
            format!("{item} is not conserved: {added} added, {sold} sold, {reserved} reserved, {state:?}")
        })
    });
    unbalanced.collect()
}

/// Checks that the log's changes sum to each `remaining`, never below zero, and finally to the counter.
pub fn check_log_replay(history: &History) -> Vec<String> {
    let (mut counts, mut violations) = (HashMap::<Item, i64>::new(), Vec::new());
    for entry in &history.log {
        let before = counts.insert(entry.item, entry.remaining).unwrap_or(0);
        if before + entry.change != entry.remaining {
            violations.push(format!("the log has a gap: {entry:?} follows a count of {before}"));
        }
        if entry.remaining < 0 {
            violations.push(format!("oversold: {entry:?}"));
        }
    }
    for state in history.final_items.iter().filter(|state| counts.get(state.item) != Some(&state.remaining)) {
        violations.push(format!("the log ends at {:?}, not at {state:?}", counts.get(state.item)));
    }
    violations
}

/// Checks that each order's log entries match the responses to its caller.
pub fn check_exactly_once(history: &History) -> Vec<String> {
    let mut violations = Vec::new();
    for (index, order, line, entries) in list_order_lines(history) {
        let operations = Vec::from_iter(entries.iter().map(|entry| (entry.operation, entry.change)));
        let (apply, revert) = ((LogOperation::Apply, line.change), (LogOperation::Revert, -line.change));
        let matches_response = match (order.outcome, order.kind) {
            _ if let Some(changes) = history.order_changes.get(&(index, line.item)) => {
                operations.iter().eq((line.change != 0).then_some(&apply).into_iter().chain(changes))
            }
            (Outcome::Applied, OrderKind::Reservation) => operations == [apply, (LogOperation::Confirm, 0)],
            (Outcome::Applied | Outcome::Reserved, _) => operations == [apply],
            (Outcome::Reverted, _) => operations == [apply, revert],
            (Outcome::Rejected, _) => operations.is_empty(),
            (Outcome::RejectedOrReverted, _) => operations.is_empty() || operations == [apply, revert],
            (Outcome::Unknown, _) => operations.is_empty() || operations == [apply],
        };
        let problem = match entries.first() {
            _ if operations.iter().filter(|(operation, _)| *operation == LogOperation::Apply).count() > 1 => {
                "was applied twice"
            }
            None if !matches_response => "was acknowledged, but is missing",
            Some(_) if !matches_response => "contradicts its response",
            Some(first) if line.remaining.is_some_and(|returned| returned != first.remaining) => {
                "returned a wrong `remaining`"
            }
            _ => continue,
        };
        violations.push(format!("order {index} {problem}: {order:?}; in the log: {entries:?}"));
    }
    let was_ordered = |entry: &LogEntry| {
        history
            .orders
            .get(entry.order)
            .is_some_and(|order| order.lines.iter().any(|line| line.item == entry.item))
    };
    let unmatched = history.log.iter().filter(|entry| !was_ordered(entry));
    violations.extend(unmatched.map(|entry| format!("no order matches {entry:?}")));
    violations
}

pub fn check_buyer_limits(history: &History) -> Vec<String> {
    let mut violations = Vec::new();
    for (item, limit) in history.final_items.iter().filter_map(|state| Some((state.item, state.buyer_limit?)))
    {
        let mut quantities = HashMap::<usize, i64>::new();
        for entry in history.log.iter().filter(|entry| entry.item == item) {
            let purchase =
                history.orders.get(entry.order).filter(|order| order.kind != OrderKind::Adjustment);
            let Some(Order { buyer, .. }) = purchase else { continue };
            let quantity = quantities.entry(*buyer).or_default();
            *quantity -= entry.change;
            if *quantity > limit {
                violations.push(format!(
                    "buyer {buyer} has {quantity}, over the limit of {limit}, after {entry:?}"
                ));
            }
        }
    }
    violations
}

/// Checks that no item changes under another caller's exclusive lease, unless a failover drops an
/// unacknowledged write that the holder had read.
pub fn check_recounts(history: &History) -> Vec<String> {
    let unexplained = history.recount_conflicts.iter().filter(|&&(_, starts_at, ends_at)| {
        let mut overlapping = history
            .rounds
            .iter()
            .filter(|round| round.started_at <= ends_at && starts_at <= round.recovered_at);
        !overlapping.any(|round| round.faults.iter().any(|fault| fault.kind.may_change_primary()))
    });
    unexplained
        .map(|(item, starts_at, ends_at)| {
            format!("{item} changed under a lease, from {starts_at:?} to {ends_at:?}")
        })
        .collect()
}
