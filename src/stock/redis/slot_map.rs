//! Which primary serves which slots, as of the monitor's last check.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{error::RedisError, node::Node};

/// Requests wait for a primary during this first part of an outage, and are rejected at once after it.
const OUTAGE_WAIT: Duration = Duration::from_secs(1);

pub struct SlotMap {
    /// In order of their first slots.
    pub primaries: Vec<Result<Arc<Node>, RedisError>>,
    /// Sorted slot ranges, each with its index in `primaries`.
    ranges: Vec<(RangeInclusive<u16>, usize)>,
    /// When the first of consecutive checks found a primary unusable.
    pub unhealthy_since: Option<Instant>,
}

impl SlotMap {
    pub fn new(
        primaries: Vec<Result<Arc<Node>, RedisError>>,
        ranges: Vec<(RangeInclusive<u16>, usize)>,
        unhealthy_since: Instant,
    ) -> Self {
        let unhealthy_since = primaries.iter().any(Result::is_err).then_some(unhealthy_since);
        Self { primaries, ranges, unhealthy_since }
    }

    pub fn without_primary(error: RedisError, unhealthy_since: Instant) -> Self {
        Self::new(vec![Err(error)], vec![(0..=u16::MAX, 0)], unhealthy_since)
    }

    pub fn get_primary(&self, slot: u16) -> Result<&Arc<Node>, RedisError> {
        let range = self.ranges.get(self.ranges.partition_point(|(slots, _)| *slots.end() < slot));
        let (_, index) =
            range.filter(|(slots, _)| slots.contains(&slot)).ok_or(RedisError::SlotNotServed { slot })?;
        self.primaries[*index].as_ref().map_err(RedisError::clone)
    }

    /// Whether requests for a slot without a primary are rejected instead of queued.
    pub fn is_outage_wait_over(&self, now: Instant) -> bool {
        self.unhealthy_since.is_none_or(|since| now >= since + OUTAGE_WAIT)
    }

    /// Each usable primary with its slots in ascending order.
    pub fn group_slots_by_primary(&self) -> impl Iterator<Item = (&Arc<Node>, Vec<u16>)> {
        self.primaries.iter().enumerate().filter_map(|(index, primary)| {
            let ranges = self.ranges.iter().filter(|(_, owner)| *owner == index);
            Some((primary.as_ref().ok()?, ranges.flat_map(|(slots, _)| slots.clone()).collect()))
        })
    }
}
