//! Checks one primary: its configuration, its scripts, its data, and a real, replicated write.

use std::{ops::RangeInclusive, sync::Arc};

use super::{
    redis::{Node, Redis, RedisError, ServerInfo},
    rollback::Verifier,
    script::{READINESS, SCRIPTS},
};

/// A primary that serves reads.
pub(super) struct PrimaryCheck {
    pub node: Arc<Node>,
    /// Whether it accepts writes too.
    pub readiness: Result<(), RedisError>,
    pub online_replica_count: usize,
    /// The `--stock-lock` of another live sidecar, if it differs from ours.
    pub conflicting_stock_lock: Option<String>,
}

pub(super) struct ReadinessChecker {
    pub redis: Arc<Redis>,
    pub verifier: Arc<Verifier>,
    /// The value of `--stock-lock`.
    pub stock_lock: String,
}

impl ReadinessChecker {
    /// `slots` are the ranges that `node` serves. Fails if `node` can't serve reads.
    pub async fn check_primary(
        &self,
        node: Arc<Node>,
        slots: &[RangeInclusive<u16>],
    ) -> Result<PrimaryCheck, RedisError> {
        let info = self.prepare_node(&node).await?;
        let online_replica_count = info.online_replica_count;
        if online_replica_count > 0 && self.redis.replicas.set_learned_count(1) {
            let address = &*node.address;
            tracing::info!(address, "the Redis primary has a replica; writes now wait for one to confirm");
        }
        let first_slot = *slots[0].start();
        let (verified, written) = tokio::join!(
            self.verifier.check_primary(&node, &info, slots),
            self.check_write(&node, first_slot)
        );
        let conflicting_stock_lock = written.clone().unwrap_or_default();
        let writable = match written {
            Ok(_) => self.check_replication(&node, online_replica_count).await,
            Err(error) => Err(error),
        };
        if let Err(error @ (RedisError::ConnectionLost { .. } | RedisError::NotPrimary { .. })) = writable {
            return Err(error);
        }
        // After a transient rejection, batches are resent instead of being rejected.
        node.set_write_error(writable.clone().err().filter(|error| !error.is_transient_rejection()));
        let readiness = writable.and(verified);
        Ok(PrimaryCheck { node, readiness, online_replica_count, conflicting_stock_lock })
    }

    /// Validates the server, samples its clock, and loads the scripts that it lacks.
    async fn prepare_node(&self, node: &Node) -> Result<ServerInfo, RedisError> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("INFO");
        pipeline.cmd("SCRIPT").arg("EXISTS").arg(&SCRIPTS.map(|script| &script.digest));
        pipeline.cmd("TIME");
        let (report, loaded, (seconds, micros)): (String, Vec<bool>, (i64, i64)) =
            node.query_all(&pipeline).await?;
        node.set_clock(seconds * 1000 + micros / 1000);
        let info = ServerInfo::parse(report);
        info.validate(&node.address, self.redis.keys.is_cluster)?;
        for (script, _) in SCRIPTS.iter().zip(loaded).filter(|(_, is_loaded)| !is_loaded) {
            node.query::<String>(redis::cmd("SCRIPT").arg("LOAD").arg(script.source)).await?;
        }
        Ok(info)
    }

    /// Records our `--stock-lock` in `slot`, and returns a different one that was recorded recently.
    async fn check_write(&self, node: &Node, slot: u16) -> Result<Option<String>, RedisError> {
        let keys = &self.redis.keys;
        let mut command = READINESS.build_command(&keys.get_internal_prefix(slot), &keys.prefix);
        command.arg(&self.stock_lock).arg(keys.find_counter_key(slot));
        match node.query::<(Option<String>, Option<String>)>(&command).await {
            Ok((Some(message), _)) => Err(RedisError::from_first_write(node.address.clone(), &message)),
            Ok((None, conflicting_stock_lock)) => Ok(conflicting_stock_lock),
            // A migration of this slot must not stop writes to the others.
            Err(error) if error.is_redirection() => Ok(None),
            Err(RedisError::Server { address, code, details }) if code == "NOPERM" => {
                Err(RedisError::AccessDenied { address, cause: details })
            }
            Err(error) => Err(error),
        }
    }

    async fn check_replication(&self, node: &Node, online: usize) -> Result<(), RedisError> {
        let required = self.redis.replicas.get_count();
        if online < required.into() {
            return Err(RedisError::TooFewReplicas { address: node.address.clone(), online, required });
        }
        self.redis.replicas.wait_for_replicas(node).await
    }
}
