//! Random durations.

use std::{ops::Range, time::Duration};

use rand::{RngExt, rngs::StdRng};

pub fn random_millis(rng: &mut StdRng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.random_range(range))
}
