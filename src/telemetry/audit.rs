//! The audit trail: force-releases and lost leases. No function here takes a lease id.

use std::time::Instant;

use super::{escape::escape_control_characters, rate_limit::LogRateLimiter};
use crate::model::LockName;

/// Separate limiters, so that the loss of many leases can't suppress the record of a force-release.
static FORCE_RELEASE_LIMITER: LogRateLimiter = LogRateLimiter::new(100);
static LOST_LEASE_LIMITER: LogRateLimiter = LogRateLimiter::new(20);

/// The fields that identify a lease in the log.
pub struct AuditedLease<'a> {
    /// Never empty.
    pub names: &'a [LockName],
    pub owner: &'a str,
    pub token: i64,
}

/// `message` tells the sidecar that received the request from the holder's.
pub fn log_force_release(message: &str, lease: &AuditedLease<'_>, requester: &str, reason: &str) {
    let Some(permit) = FORCE_RELEASE_LIMITER.try_acquire(Instant::now()) else { return };
    tracing::warn!(
        lock = escape_control_characters(&lease.names[0]),
        lock_count = lease.get_multi_lock_count(),
        owner = escape_control_characters(lease.owner),
        token = lease.token,
        requester = escape_control_characters(requester),
        reason = escape_control_characters(reason),
        suppressed = permit.suppressed_count,
        "{message}"
    );
}

/// `cause` follows the words "the lease".
pub fn log_lost_lease(lease: &AuditedLease<'_>, cause: &str) {
    let Some(permit) = LOST_LEASE_LIMITER.try_acquire(Instant::now()) else { return };
    tracing::warn!(
        lock = escape_control_characters(&lease.names[0]),
        lock_count = lease.get_multi_lock_count(),
        owner = escape_control_characters(lease.owner),
        token = lease.token,
        cause = escape_control_characters(cause),
        suppressed = permit.suppressed_count,
        "lease lost"
    );
}

impl AuditedLease<'_> {
    fn get_multi_lock_count(&self) -> Option<usize> {
        Some(self.names.len()).filter(|&count| count > 1)
    }
}
