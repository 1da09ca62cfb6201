//! Records a duration in a histogram.

use std::time::Instant;

use prometheus_client::metrics::histogram::Histogram;

/// Records its lifetime when it is dropped, so that a cancelled call is recorded too.
pub struct HistogramTimer {
    histogram: &'static Histogram,
    started_at: Instant,
}

impl HistogramTimer {
    pub fn start(histogram: &'static Histogram) -> Self {
        Self { histogram, started_at: Instant::now() }
    }
}

impl Drop for HistogramTimer {
    fn drop(&mut self) {
        self.histogram.observe(self.started_at.elapsed().as_secs_f64());
    }
}
