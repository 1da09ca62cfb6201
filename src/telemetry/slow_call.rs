//! The log of slow stock operations.

use std::time::{Duration, Instant};

use super::{escape::escape_control_characters, rate_limit::LogRateLimiter};
use crate::model::Reason;

/// Hundreds of times a normal sale's latency.
pub const SLOW_CALL_THRESHOLD: Duration = Duration::from_millis(500);

static LIMITER: LogRateLimiter = LogRateLimiter::new(10);

pub struct SlowCall<'a> {
    pub operation: &'static str,
    pub stock_id: &'a str,
    pub lock_wait: Duration,
    /// Includes the queue for Redis, resends and replication.
    pub redis_time: Duration,
    pub error_reason: Option<Reason>,
}

#[cold]
pub fn log_slow_call(call: &SlowCall<'_>) {
    let Some(permit) = LIMITER.try_acquire(Instant::now()) else { return };
    tracing::info!(
        operation = call.operation,
        stock_id = escape_control_characters(call.stock_id),
        lock_wait_ms = call.lock_wait.as_millis() as u64,
        redis_ms = call.redis_time.as_millis() as u64,
        reason = call.error_reason.map(<&str>::from),
        suppressed = permit.suppressed_count,
        "slow call"
    );
}
