//! Redis connection settings.

use std::path::PathBuf;

/// Excludes the URL, because `lockusher dev` supplies its own.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Redis")]
pub struct RedisConfig {
    /// The number of replicas that must acknowledge a write [default: 1 where Redis is replicated]
    #[arg(long, env = "LOCKUSHER_REDIS_REPLICAS", value_name = "N")]
    pub redis_replicas: Option<u16>,

    /// A file that contains the Redis password, read for each new connection
    #[arg(long, env = "LOCKUSHER_REDIS_PASSWORD_FILE", value_name = "FILE")]
    pub redis_password_file: Option<PathBuf>,

    /// A file that contains the Sentinel password, read for each new connection
    #[arg(long, env = "LOCKUSHER_REDIS_SENTINEL_PASSWORD_FILE", value_name = "FILE")]
    pub redis_sentinel_password_file: Option<PathBuf>,

    /// With a rediss URL, verify servers against this CA (PEM) instead of the system's CAs
    #[arg(long, env = "LOCKUSHER_REDIS_TLS_CA", value_name = "FILE")]
    pub redis_tls_ca: Option<PathBuf>,

    /// The client certificate for Redis (PEM)
    #[arg(long, env = "LOCKUSHER_REDIS_TLS_CERT", value_name = "FILE", requires = "redis_tls_key")]
    pub redis_tls_cert: Option<PathBuf>,

    /// The private key of --redis-tls-cert (PEM)
    #[arg(long, env = "LOCKUSHER_REDIS_TLS_KEY", value_name = "FILE", requires = "redis_tls_cert")]
    pub redis_tls_key: Option<PathBuf>,
}
