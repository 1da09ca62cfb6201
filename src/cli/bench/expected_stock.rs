//! Tracks the expected value of each item's counter, for comparison with the stored value after a run.

use std::{cell::Cell, ops::RangeInclusive};

use super::{failure::Failure, names::Names};

/// Exceeds the quantity that any run can sell.
pub const INITIAL_STOCK: i64 = 1_000_000_000_000;

pub struct ExpectedStock {
    pub names: Names,
    /// The initial quantity of each item.
    pub initial: i64,
    /// The minimum and maximum possible value of each counter. Writes with an unknown outcome widen the
    /// range.
    bounds: Vec<(Cell<i64>, Cell<i64>)>,
}

impl ExpectedStock {
    pub fn new(names: Names, initial: i64) -> Self {
        let bounds = vec![(Cell::new(initial), Cell::new(initial)); names.count()];
        Self { names, initial, bounds }
    }

    /// Widens the range of `item` for a write of `change` that is about to be sent.
    pub fn record_sent(&self, item: usize, change: i64) {
        let (min, max) = &self.bounds[item];
        (if change < 0 { min } else { max }).update(|bound| bound + change);
    }

    /// Narrows the range of `item` after a sent write is confirmed.
    pub fn record_applied(&self, item: usize, change: i64) {
        let (min, max) = &self.bounds[item];
        (if change < 0 { max } else { min }).update(|bound| bound + change);
    }

    /// Awaits `call`, which adds `change` to each of `items`. If it fails, the write's outcome stays unknown.
    pub async fn track_write<T, E>(
        &self,
        items: &[usize],
        change: i64,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        items.iter().for_each(|&item| self.record_sent(item, change));
        let response = call.await?;
        items.iter().for_each(|&item| self.record_applied(item, change));
        Ok(response)
    }

    /// Checks that `actual` is in the range of `item`. It must have been read with no write in flight.
    pub fn verify(&self, item: usize, actual: i64) -> Result<(), Failure> {
        let (min, max) = &self.bounds[item];
        let expected: RangeInclusive<i64> = min.get()..=max.get();
        if expected.contains(&actual) {
            return Ok(());
        }
        let name = self.names.get_name(item);
        let nearest = actual.clamp(*expected.start(), *expected.end());
        Err(Failure::Check(format!(
            "the stock of {name:?} is inconsistent: it is {actual}, expected {nearest}"
        )))
    }
}
