//! The measurements of a run.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::failure::Failure;

/// The result of one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub callers: usize,
    pub seconds: f64,
    pub operations: u64,
    /// Operations per second.
    pub rate: f64,
    /// The median latency of one step, such as an acquire/release pair or a whole batch.
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// The slowest caller's operation count divided by the mean: 1 is fair, and 0 is starvation.
    pub slowest_share: f64,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// The errors of a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub failures: u64,
    pub first_failure: Option<String>,
    /// The first violated guarantee. If it is set, the measurements are invalid.
    pub violation: Option<String>,
    /// The id prefix of items that could not be deleted.
    #[serde(rename = "left_behind")]
    pub undeleted_prefix: Option<String>,
}

impl Outcome {
    pub fn record(&mut self, result: Result<(), Failure>) {
        match result {
            Ok(()) => {}
            Err(Failure::Call(cause)) => {
                self.failures += 1;
                self.first_failure.get_or_insert(cause);
            }
            Err(Failure::Check(cause)) => _ = self.violation.get_or_insert(cause),
        }
    }
}

/// Accumulates measurements during a run.
pub struct Recorder {
    /// The operation count of each caller.
    pub counts: Vec<f64>,
    pub outcome: Outcome,
    latency_nanos: Histogram<u64>,
}

impl Recorder {
    pub fn new(callers: usize) -> Self {
        let latency_nanos =
            Histogram::new_with_max(3_600_000_000_000, 3).expect("an hour and 3 digits are in range");
        Self { counts: vec![0.0; callers], outcome: Outcome::default(), latency_nanos }
    }

    pub fn record_latency(&mut self, latency: Duration) {
        self.latency_nanos.saturating_record(latency.as_nanos() as u64);
    }

    pub fn build_report(&self, elapsed: Duration) -> Report {
        let operations: f64 = self.counts.iter().sum();
        let min_count = self.counts.iter().copied().fold(operations, f64::min);
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let millis = |quantile| self.latency_nanos.value_at_quantile(quantile) as f64 / 1e6;
        Report {
            callers: self.counts.len(),
            seconds: elapsed.as_secs_f64(),
            operations: operations.round() as u64,
            rate: ratio(operations, elapsed.as_secs_f64()),
            p50_ms: millis(0.5),
            p99_ms: millis(0.99),
            slowest_share: ratio(min_count * self.counts.len() as f64, operations),
            outcome: self.outcome.clone(),
        }
    }
}

/// Formats `value` with 1 to 3 decimals below 100, and as an integer with thousands separators from 100.
pub fn format_value(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        size => {
            format!("{}{}", if value < 0.0 { "-" } else { "" }, indicatif::HumanCount(size.round() as u64))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn report_computes_rate_share_and_percentiles() {
        let mut recorder = Recorder::new(2);
        recorder.counts = vec![25.0, 75.0];
        (1..=100).for_each(|millis| recorder.record_latency(Duration::from_millis(millis)));
        let report = recorder.build_report(Duration::from_secs(4));
        assert_eq!((report.rate, report.slowest_share), (25.0, 0.5));
        assert_eq!((report.p50_ms.round(), report.p99_ms.round()), (50.0, 99.0));
    }
}
