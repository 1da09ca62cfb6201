//! Mutual exclusion and fencing tokens.

use std::collections::BTreeMap;

use crate::chaos::history::{History, LeaseInterval, Mode};

/// Returns each lock's lease intervals, sorted by `granted_at`.
fn group_by_lock(history: &History) -> impl Iterator<Item = Vec<&LeaseInterval>> {
    let mut locks = BTreeMap::<_, Vec<_>>::new();
    history
        .lease_intervals
        .iter()
        .for_each(|interval| locks.entry(interval.lock).or_default().push(interval));
    locks.into_values().map(|mut lease_intervals| {
        lease_intervals.sort_by_key(|interval| interval.granted_at);
        lease_intervals
    })
}

pub fn check_exclusion(history: &History) -> Vec<String> {
    let mut violations = Vec::new();
    for lease_intervals in group_by_lock(history) {
        let mut holders = Vec::<&LeaseInterval>::new();
        for interval in lease_intervals.into_iter().filter(|interval| interval.was_valid()) {
            holders.retain(|holder| holder.ends_at > interval.granted_at);
            holders.push(interval);
            let max_holders = match interval.mode {
                Mode::Exclusive => 1,
                Mode::Shared => usize::MAX,
                Mode::Semaphore(permits) => permits,
            };
            if holders.len() > max_holders || holders.iter().any(|holder| holder.mode != interval.mode) {
                violations.push(format!("conflicting leases were valid at once: {holders:#?}"));
            }
        }
    }
    violations
}

pub fn check_fencing(history: &History) -> Vec<String> {
    let mut violations = Vec::new();
    for lease_intervals in group_by_lock(history) {
        // For each grant, the one with the highest token among it and all earlier grants.
        let mut highest = Vec::<&LeaseInterval>::new();
        for &interval in &lease_intervals {
            // A grant that had expired on arrival may have been issued at any time after `requested_at`.
            let earlier_count = match interval.was_valid() {
                true => highest.len(),
                false => lease_intervals.partition_point(|other| other.granted_at < interval.requested_at),
            };
            if let Some(previous) = highest[..earlier_count].last()
                && interval.mode == Mode::Exclusive
                && interval.token <= previous.token
            {
                violations.push(format!("the token did not increase from {previous:#?} to {interval:#?}"));
            }
            highest.push(
                highest
                    .last()
                    .copied()
                    .filter(|previous| previous.token > interval.token)
                    .unwrap_or(interval),
            );
        }
    }
    violations
}
