//! The schedule of the periodic stock tasks. They share its phase, so that an idle sidecar wakes once for all
//! of them, and sends their commands to Redis in one write.

use std::{sync::LazyLock, time::Duration};

use tokio::time::{Instant, Sleep, sleep_until};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Sleeps until the next multiple of `period` since the first call.
pub(super) fn sleep_until_tick(period: Duration) -> Sleep {
    let period_count = ORIGIN.elapsed().div_duration_f64(period) as u32 + 1;
    sleep_until(*ORIGIN + period * period_count)
}
