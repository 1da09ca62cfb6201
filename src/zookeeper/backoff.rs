//! Exponential backoff. It reads no clock, so the lock engine can use it.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Backoff {
    next_delay: Duration,
    max_delay: Duration,
}

impl Backoff {
    pub const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self { next_delay: initial_delay, max_delay }
    }

    /// Returns the delay before the next attempt, and doubles the one after it.
    pub fn take_delay(&mut self) -> Duration {
        let delay = self.next_delay.min(self.max_delay);
        self.next_delay = 2 * delay;
        delay
    }
}
