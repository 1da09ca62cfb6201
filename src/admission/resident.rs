//! Compares the process's resident size with `--max-memory`, for memory that no reservation covers: freed
//! pages that the allocator retains, and tables that never shrink.

use std::time::Duration;

use tokio::sync::Notify;

use super::BUDGET;

const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

static CHECK_REQUESTED: Notify = Notify::const_new();

/// Load triggers the checks, so that an idle sidecar makes none.
pub fn request_resident_size_check() {
    CHECK_REQUESTED.notify_one();
}

/// Suspends the budget's shared pool while the resident size is within a tenth of the limit.
pub async fn monitor_resident_size() {
    let threshold_bytes = BUDGET.get_limit() / 10 * 9;
    let is_over_threshold = || read_resident_bytes().is_some_and(|size| size > threshold_bytes);
    loop {
        CHECK_REQUESTED.notified().await;
        while is_over_threshold() {
            mimalloc::collect(true);
            if is_over_threshold() {
                BUDGET.set_pool_suspended(true);
                tokio::time::sleep(RECHECK_INTERVAL).await;
            }
        }
        BUDGET.set_pool_suspended(false);
    }
}

/// Returns `None` on a system without procfs.
fn read_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: usize = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
