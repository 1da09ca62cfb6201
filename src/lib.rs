//! Fair ZooKeeper locks and Redis stock behind gRPC.
//!
//! The public API is [`proto`], [`client`] and [`Reason`]. The hidden modules serve the binary, the tests and
//! the benchmarks, and change in any release.
//!
//! The default feature, `server`, is the sidecar itself. A program that only calls a sidecar sets
//! `default-features = false`.

pub mod client;
pub mod proto;

pub use model::Reason;

#[cfg(feature = "server")]
#[doc(hidden)]
pub mod admission;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod endpoint;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod lock;
#[doc(hidden)]
pub mod model;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod server;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod stock;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod telemetry;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod zookeeper;
