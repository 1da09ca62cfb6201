//! Tests of `StockService` on real ZooKeeper and Redis servers.

mod administration;
mod bad_input;
mod batches;
mod buyers;
mod carts;
mod catalog_lease;
pub mod client;
mod cluster;
mod fast_path;
mod isolation;
mod locking;
mod log;
mod model;
mod prefixes;
mod property;
mod recounts;
mod refunds;
mod reservations;
mod returns;
mod sales;
mod updates;
