//! Logs and traces.

use tracing::level_filters::LevelFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Telemetry")]
pub struct TelemetryConfig {
    /// off, error, warn, info, or debug for a line on each call [default: RUST_LOG, or info]
    #[arg(long, env = "LOCKUSHER_LOG_LEVEL", value_name = "LEVEL",
          value_parser = |text: &str| text.trim().parse::<LevelFilter>())]
    pub log_level: Option<LevelFilter>,

    /// The format of the log, which goes to standard error
    #[arg(
        long,
        env = "LOCKUSHER_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,

    /// Send a span for each call to this OTLP/gRPC collector, such as http://127.0.0.1:4317
    #[arg(long, env = "LOCKUSHER_OTLP_ENDPOINT", value_name = "URL", value_parser = parse_otlp_endpoint)]
    pub otlp_endpoint: Option<String>,
}

fn parse_otlp_endpoint(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http");
    url.map(String::from).ok_or("expected http://HOST:PORT; for TLS, forward through a local collector")
}
