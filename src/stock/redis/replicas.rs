//! How many replicas must confirm a write, and the `WAIT` that enforces it.

use std::{
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use super::{error::RedisError, node::Node, url::Topology};

/// The timeout of `WAIT`, after which the batch is resent.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ReplicaRequirement {
    count: AtomicU16,
    is_learned: bool,
}

impl ReplicaRequirement {
    /// `configured` is `--redis-replicas`.
    pub fn new(configured: Option<u16>, topology: &Topology) -> Self {
        let is_plain = *topology == Topology::Plain;
        let count = configured.unwrap_or((!is_plain).into());
        Self { count: count.into(), is_learned: is_plain && configured.is_none() }
    }

    pub fn get_count(&self) -> u16 {
        self.count.load(Ordering::Relaxed)
    }

    /// Whether the count follows the replicas that the primary reports.
    pub fn is_learned(&self) -> bool {
        self.is_learned
    }

    /// Returns whether the count changed.
    pub fn set_learned_count(&self, count: u16) -> bool {
        self.is_learned && self.count.swap(count, Ordering::Relaxed) != count
    }

    /// Waits until enough replicas have every earlier write of this connection.
    pub async fn wait_for_replicas(&self, node: &Node) -> Result<(), RedisError> {
        let required = self.get_count();
        if required == 0 {
            return Ok(());
        }
        let timeout_ms = REPLICATION_TIMEOUT.as_millis() as u64;
        match node.query(redis::cmd("WAIT").arg(required).arg(timeout_ms)).await {
            Ok(confirmed) if confirmed < required => {
                Err(RedisError::ReplicationTimeout { address: node.address.clone(), confirmed, required })
            }
            Ok(_) => Ok(()),
            Err(RedisError::Server { address, details, .. }) if details.contains("replica instances") => {
                Err(RedisError::NotPrimary { address })
            }
            Err(RedisError::Server { address, code, details }) if code == "ERR" || code == "NOPERM" => {
                Err(RedisError::WaitRejected { address, cause: format!("{code} {details}") })
            }
            Err(error) => Err(error),
        }
    }
}
