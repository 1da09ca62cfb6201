//! Replicated servers and the fault proxy, for the tests and the benchmarks. The single servers that
//! `lockusher dev` runs are re-exported.

#![allow(dead_code, unused_imports, reason = "the tests and the benchmarks each use a subset")]

mod cluster;
mod ensemble;
mod http;
mod proxy;
mod sentinel;

pub use cluster::RedisCluster;
pub use ensemble::ZooKeeperEnsemble;
pub use lockusher::cli::dev::*;
pub use proxy::{Direction, Fault, MatchCounter, Proxy};
pub use sentinel::RedisSentinel;

pub use self::http::http_get;
