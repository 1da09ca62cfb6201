//! Metrics, logs and traces.

pub mod audit;
mod call;
mod escape;
mod logs;
mod metrics;
mod rate_limit;
mod slow_call;
mod timer;
pub mod traces;

pub use call::CallRecord;
pub use escape::escape_control_characters;
pub use logs::start_logs;
pub use metrics::{METRICS, Metrics};
pub use slow_call::{SLOW_CALL_THRESHOLD, SlowCall, log_slow_call};
pub use timer::HistogramTimer;
