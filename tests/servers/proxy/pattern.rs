//! Matches byte patterns in a stream.

use tokio::sync::watch;

use super::fault::{Direction, Fault};
use crate::servers::{LaunchError, Result, STARTUP_TIMEOUT};

/// A match can span reads, so each connection retains this number of bytes.
pub(super) const MAX_PATTERN_BYTES: usize = 256;

pub(super) struct Pattern {
    direction: Direction,
    bytes: Vec<u8>,
    fault: Option<Fault>,
    count: watch::Sender<usize>,
}

impl Pattern {
    pub fn new(direction: Direction, bytes: &[u8], fault: Option<Fault>) -> (Self, MatchCounter) {
        assert!(
            (1..=MAX_PATTERN_BYTES).contains(&bytes.len()),
            "a pattern has 1 to {MAX_PATTERN_BYTES} bytes"
        );
        let (count, counter) = watch::channel(0);
        (Self { direction, bytes: bytes.into(), fault, count }, MatchCounter(counter))
    }

    /// Counts the matches that end in the last `read_count` bytes of `recent`. Only the first match returns
    /// the fault.
    pub fn scan(&mut self, direction: Direction, recent: &[u8], read_count: usize) -> Option<Fault> {
        if direction != self.direction {
            return None;
        }
        let start = recent.len().saturating_sub(read_count + self.bytes.len() - 1);
        let match_count =
            recent[start..].windows(self.bytes.len()).filter(|window| *window == self.bytes).count();
        if match_count == 0 {
            return None;
        }
        self.count.send_modify(|count| *count += match_count);
        self.fault.take()
    }
}

/// The number of matches of a pattern, including overlapping matches.
pub struct MatchCounter(watch::Receiver<usize>);

impl MatchCounter {
    pub fn count(&self) -> usize {
        *self.0.borrow()
    }

    /// Waits for the first match.
    pub async fn wait_for_match(&self) -> Result<()> {
        let mut count = self.0.clone();
        match tokio::time::timeout(STARTUP_TIMEOUT, count.wait_for(|&count| count > 0)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(LaunchError::TimedOut("a pattern to reach the proxy".into())),
        }
    }
}
