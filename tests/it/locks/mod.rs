//! Locks on real ZooKeeper.

mod audit;
mod bad_input;
mod caching;
pub mod client;
mod ensemble;
mod error_proxy;
mod exclusion;
mod exclusion_faults;
mod fairness;
mod hold;
mod hold_limits;
mod idempotency;
mod inspection;
mod leases;
mod lifecycle;
mod limits;
mod multi_lock;
mod orphans;
mod peers;
mod recipes;
mod security;
mod semaphores;
mod sequences;
mod server_errors;
