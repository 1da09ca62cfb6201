//! Limits the rate of one kind of log line.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

const WINDOW: Duration = Duration::from_secs(10);

/// Admits a fixed number of lines in each [`WINDOW`].
pub struct LogRateLimiter {
    max_line_count: u32,
    state: Mutex<WindowState>,
}

struct WindowState {
    ends_at: Option<Instant>,
    line_count: u32,
    suppressed_count: u64,
}

/// Permission to write one line.
#[derive(Debug, PartialEq, Eq)]
pub struct LogPermit {
    /// The number of lines that were dropped since the previous one. `None` omits the field from the line.
    pub suppressed_count: Option<u64>,
}

impl LogRateLimiter {
    pub const fn new(max_line_count: u32) -> Self {
        Self {
            max_line_count,
            state: Mutex::new(WindowState { ends_at: None, line_count: 0, suppressed_count: 0 }),
        }
    }

    pub fn try_acquire(&self, now: Instant) -> Option<LogPermit> {
        let mut state = self.state.lock().expect("a panic ends the process");
        if state.ends_at.is_none_or(|ends_at| now >= ends_at) {
            (state.ends_at, state.line_count) = (Some(now + WINDOW), 0);
        }
        if state.line_count == self.max_line_count {
            state.suppressed_count += 1;
            return None;
        }
        state.line_count += 1;
        let suppressed_count = std::mem::take(&mut state.suppressed_count);
        Some(LogPermit { suppressed_count: (suppressed_count > 0).then_some(suppressed_count) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_window_reports_suppressed_count() {
        let (limiter, now) = (LogRateLimiter::new(2), Instant::now());
        assert_eq!((0..5).filter_map(|_| limiter.try_acquire(now)).count(), 2);
        assert_eq!(limiter.try_acquire(now + WINDOW), Some(LogPermit { suppressed_count: Some(3) }));
        assert_eq!(limiter.try_acquire(now + WINDOW), Some(LogPermit { suppressed_count: None }));
    }
}
