//! Stock invariants under failures of Redis, ZooKeeper, the network and the sidecar.

mod background_load;
mod credentials;
mod dns;
mod failover;
mod fixture;
mod late_batches;
mod lost_replies;
mod memory;
mod outages;
mod readiness;
mod replicas;
mod rollback;
