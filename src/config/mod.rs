//! Settings, as flags and environment variables.

mod listen;
mod locks;
mod redis;
mod stock;
mod telemetry;
mod values;
mod zookeeper;

pub use listen::{AccessConfig, ListenAddress, ListenConfig};
pub use locks::{LockCaching, LockConfig, LockPathRule, LockRecipeRule, ZnodePath};
pub use redis::RedisConfig;
pub use stock::{StockConfig, StockLock};
pub use telemetry::{LogFormat, TelemetryConfig};
pub use values::{parse_duration, validate_name};
pub use zookeeper::{Ensemble, ZooKeeperAuth, ZooKeeperConfig};

pub use crate::endpoint::*;

/// The settings of a sidecar, except `--zk` and `--redis`.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, mut_args = values::add_path_validation)]
pub struct SidecarConfig {
    #[command(flatten)]
    pub callers: ListenConfig,
    #[command(flatten)]
    pub locks: LockConfig,
    #[command(flatten)]
    pub zookeeper: ZooKeeperConfig,
    #[command(flatten)]
    pub stock: StockConfig,
    #[command(flatten)]
    pub redis: RedisConfig,
    #[command(flatten)]
    pub telemetry: TelemetryConfig,
}
