//! The log, on standard error.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{EnvFilter, Layer, filter::Targets, fmt, prelude::*};

use crate::config::{LogFormat, TelemetryConfig};

pub fn start_logs(config: &TelemetryConfig) {
    let requested_filter = match config.log_level {
        Some(level) => EnvFilter::default().add_directive(level.into()),
        None => EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy(),
    };
    // Overrides the requested filter, because libraries log headers and passwords below ERROR.
    let secret_filter =
        Targets::new().with_default(LevelFilter::ERROR).with_target("lockusher", LevelFilter::TRACE);
    // A closed standard error must not end the sidecar.
    let formatter = fmt::layer().with_writer(stderr).log_internal_errors(false);
    let formatter = match config.log_format {
        LogFormat::Text => formatter.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
        LogFormat::Json => formatter.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(formatter).with(requested_filter).with(secret_filter).init();
}
