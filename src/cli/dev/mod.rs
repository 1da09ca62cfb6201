//! Real ZooKeeper and Redis processes on loopback, for `lockusher dev`, tests and benchmarks.
//!
//! Each server has its own temporary directory and ports. The server is killed and its directory deleted when
//! the value is dropped or this process exits, even by SIGKILL.

mod command;
mod error;
mod poll;
mod port;
mod process;
mod redis;
mod report;
mod sandbox;
mod tls;
mod zookeeper;

pub(super) use command::{Args, run};
pub use error::{LaunchError, Result, STARTUP_TIMEOUT};
pub use poll::poll_until;
pub use port::Port;
pub use process::Process;
pub use report::parse_report_field;
pub use sandbox::Sandbox;
pub use tls::TlsFiles;
pub use zookeeper::{ZooKeeper, ZooKeeperOptions};

pub use self::redis::{Redis, RedisOptions};
