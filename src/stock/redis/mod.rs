//! Connections to Redis: which primary serves which slots, and whether it accepts writes.

mod discovery;
mod error;
mod handle;
mod node;
mod pool;
mod replicas;
mod server_info;
mod slot_map;
mod url;

pub use discovery::{Discovery, SlotLayout};
pub use error::{RedisError, SettingsError};
pub use handle::Redis;
pub use node::{EpochPermission, Node, ServerRun};
pub use pool::ConnectionPool;
pub use replicas::ReplicaRequirement;
pub use server_info::ServerInfo;
pub use slot_map::SlotMap;
pub use url::{RedisUrl, Topology, UrlError};
