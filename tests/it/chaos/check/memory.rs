//! Memory growth of the sidecar that is never restarted.

use std::time::Duration;

use crate::chaos::{deployment::LONG_LIVED_SIDECAR, history::History};

/// In a shorter run, caches and the allocator have not reached a steady state.
pub const MIN_MEMORY_CHECK_DURATION: Duration = Duration::from_secs(5 * 60);

pub fn get_median<T: Ord + Copy>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values = Vec::from_iter(values);
    values.sort();
    values.get(values.len() / 2).copied()
}

/// Returns the median resident bytes in the second and the last quarter of a long run.
pub fn get_memory_trend(history: &History) -> Option<(u64, u64)> {
    let end = history
        .memory_samples
        .last()
        .map(|&(sampled_at, _)| sampled_at)
        .filter(|&end| end >= MIN_MEMORY_CHECK_DURATION)?;
    let get_quarter_median = |index: u32| {
        let range = end * index / 4..=end * (index + 1) / 4;
        let samples = history.memory_samples.iter().filter(|(sampled_at, _)| range.contains(sampled_at));
        get_median(samples.filter_map(|(_, resident)| resident[LONG_LIVED_SIDECAR]))
    };
    get_quarter_median(1).zip(get_quarter_median(3))
}

pub fn check_memory_growth(history: &History) -> Vec<String> {
    // The allocator grows in steps, and retains some of the memory that a fault's backlog needed.
    let grown = get_memory_trend(history).filter(|(early, late)| *late > early + early / 10 + (2 << 20));
    Vec::from_iter(grown.map(|(early, late)| format!("memory grew from {early} to {late} bytes")))
}
