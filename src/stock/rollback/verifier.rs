//! Compares checkpoints with a primary's data, and decides when its slots may take writes again.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::checkpoints::{Candidate, Checkpoint, Checkpoints};
use crate::{
    stock::{
        redis::{EpochPermission, Node, Redis, RedisError, ServerInfo, ServerRun},
        script::VERIFY,
    },
    telemetry::METRICS,
};

/// How long a new server run takes no writes, so that every live sidecar can reconnect (within 0.5 s) or
/// save its checkpoint (within 1 s). Otherwise an idle sidecar would sell before a busy one reports its loss.
const GRACE_PERIOD: Duration = Duration::from_millis(1500);
/// Keeps each pipeline short, so that batches pass in between.
const SLOTS_PER_PIPELINE: usize = 512;

/// How far the verification of one server run has come.
#[derive(Clone, Copy)]
struct Progress {
    replication_id: i64,
    grace_ends_at: Instant,
    stage: Stage,
    permission: EpochPermission,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The saved checkpoints have not been read yet.
    Pending,
    /// They are read again when the grace period ends.
    InGracePeriod,
    Verified,
}

pub struct Verifier {
    pub redis: Arc<Redis>,
    pub checkpoints: Arc<Checkpoints>,
    /// False under `--stock-lock none`, where sales continue while ZooKeeper is unavailable.
    requires_zookeeper: bool,
    /// By the primary's address.
    progress: Mutex<HashMap<Arc<str>, Progress>>,
    /// The rollback id of each slot that is known to be rolled back.
    rollbacks: Mutex<BTreeMap<u16, i64>>,
    rollback_detected: Notify,
}

impl Verifier {
    pub fn new(redis: Arc<Redis>, checkpoints: Checkpoints, requires_zookeeper: bool) -> Self {
        Self {
            redis,
            checkpoints: checkpoints.into(),
            requires_zookeeper,
            progress: Mutex::default(),
            rollbacks: Mutex::default(),
            rollback_detected: Notify::new(),
        }
    }

    /// Advances the verification of the primary that serves `slots`. Fails while its first slot takes no writes.
    pub async fn check_primary(
        &self,
        node: &Node,
        info: &ServerInfo,
        slots: &[RangeInclusive<u16>],
    ) -> Result<(), RedisError> {
        let (replication_id, started_empty) = (info.get_replication_id(), info.has_started_empty());
        let mut progress = self.get_progress(node, replication_id, started_empty);
        let set_run = |permission| node.set_run(ServerRun { replication_id, started_empty, permission });
        set_run(progress.permission);

        let is_grace_over = Instant::now() >= progress.grace_ends_at;
        if progress.stage == Stage::Pending || (progress.stage == Stage::InGracePeriod && is_grace_over) {
            let is_served = |slot: &u16| slots.iter().any(|range| range.contains(slot));
            // Our own checkpoints come first, because ZooKeeper may be slower than the others' grace periods.
            let own_slots = self.checkpoints.list_slots();
            let served_slots = Vec::from_iter(own_slots.iter().copied().filter(is_served));
            self.verify_slots(node, &served_slots, &BTreeMap::new()).await?;

            let saved = self.checkpoints.load_saved().await;
            let saved = saved.inspect_err(|error| tracing::debug!(%error, "can't read saved checkpoints"));
            let (is_loaded, saved) = (saved.is_ok(), saved.unwrap_or_default());
            self.verify_slots(node, &Vec::from_iter(saved.keys().copied().filter(is_served)), &saved).await?;
            let has_history =
                !own_slots.is_empty() || saved.values().flatten().any(|saved| saved.is_own_address);

            if is_loaded {
                progress.stage = if is_grace_over { Stage::Verified } else { Stage::InGracePeriod };
            }
            if is_grace_over && (is_loaded || !self.requires_zookeeper) {
                progress.permission = EpochPermission::All;
            } else if is_loaded && !has_history {
                progress.permission = EpochPermission::NewDatasets;
            }
            set_run(progress.permission);
        }
        lock(&self.progress).insert(node.address.clone(), progress);
        self.verify_own(node, &[*slots[0].start()]).await
    }

    fn get_progress(&self, node: &Node, replication_id: i64, started_empty: bool) -> Progress {
        // The id also changes when a primary gets its first replica. The connection survives that, and no
        // write is lost.
        let is_same_run = |known: &Progress| {
            known.replication_id == replication_id || known.replication_id == node.get_run().replication_id
        };
        let mut progress = lock(&self.progress);
        let known = progress.get(&node.address).copied().filter(is_same_run).unwrap_or_else(|| Progress {
            replication_id,
            grace_ends_at: Instant::now() + if started_empty { Duration::ZERO } else { GRACE_PERIOD },
            stage: Stage::Pending,
            permission: EpochPermission::None,
        });
        let current = Progress { replication_id, ..known };
        progress.insert(node.address.clone(), current);
        current
    }

    /// For slots in which the batch script reported an unverified dataset: a new or moved slot, or a lost write.
    pub async fn verify_rejected_slots(&self, node: &Node, slots: &[u16]) -> Result<(), RedisError> {
        // An outdated id would start an epoch that the next sidecar replaces at once.
        let report: String = node.query(redis::cmd("INFO").arg("replication")).await?;
        if ServerInfo::parse(report).get_replication_id() != node.get_run().replication_id {
            return Err(RedisError::Unverified { address: node.address.clone() });
        }
        self.verify_own(node, slots).await
    }

    /// Verifies this sidecar's checkpoints. Fails if one of `slots` takes no writes yet.
    pub async fn verify_own(&self, node: &Node, slots: &[u16]) -> Result<(), RedisError> {
        let is_open = self.verify_slots(node, slots, &BTreeMap::new()).await?;
        is_open.then_some(()).ok_or_else(|| RedisError::Unverified { address: node.address.clone() })
    }

    /// Returns whether all `slots` take writes, apart from any that is being migrated.
    async fn verify_slots(
        &self,
        node: &Node,
        slots: &[u16],
        saved: &BTreeMap<u16, Vec<Candidate>>,
    ) -> Result<bool, RedisError> {
        let (keys, run) = (&self.redis.keys, node.get_run());
        let mut are_all_open = true;
        for slots in slots.chunks(SLOTS_PER_PIPELINE) {
            let mut pipeline = redis::pipe();
            let candidates = Vec::from_iter(slots.iter().map(|&slot| {
                let own = self
                    .checkpoints
                    .get(slot)
                    .map(|checkpoint| Candidate { checkpoint, is_own_address: true });
                let mut candidates =
                    Vec::from_iter(saved.get(&slot).into_iter().flatten().copied().chain(own));
                // The script's decision about the newest checkpoint covers the older ones.
                candidates.sort_by_key(|candidate| Reverse(candidate.checkpoint.sequence));
                let mut command = VERIFY.build_command(&keys.get_internal_prefix(slot), &keys.prefix);
                command.arg(run.replication_id).arg(run.permission as u8).arg(run.started_empty);
                command.arg(rand::random_range(1..1_i64 << 48));
                for candidate in &candidates {
                    command.arg(&<[i64; 3]>::from(candidate.checkpoint)).arg(candidate.is_own_address);
                }
                pipeline.add_command(command);
                candidates
            }));
            for ((&slot, candidates), reply) in slots.iter().zip(candidates).zip(node.send(&pipeline).await?)
            {
                match node.parse_reply::<(bool, i64, i64)>(reply) {
                    Ok((is_open, dataset_id, rollback_id)) => {
                        are_all_open &= is_open;
                        self.set_rollback(slot, rollback_id);
                        let verified = candidates.iter().filter(|candidate| {
                            candidate.is_own_address || candidate.checkpoint.dataset_id == dataset_id
                        });
                        if let Some(sequence) = verified.map(|candidate| candidate.checkpoint.sequence).max()
                        {
                            let replication_id = run.replication_id;
                            self.checkpoints
                                .record(slot, Checkpoint { sequence, dataset_id, replication_id });
                        }
                    }
                    // The first batch after the migration carries the checkpoint.
                    Err(error) if error.is_redirection() => {
                        for candidate in candidates.iter().filter(|candidate| candidate.is_own_address) {
                            self.checkpoints.record(slot, candidate.checkpoint);
                        }
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(are_all_open)
    }

    /// Records the `rollback_id` that Redis reported for `slot`, where 0 means none.
    pub fn set_rollback(&self, slot: u16, rollback_id: i64) {
        let mut rollbacks = lock(&self.rollbacks);
        if rollback_id == 0 {
            if rollbacks.remove(&slot).is_some() && rollbacks.is_empty() {
                METRICS.stock_rolled_back.set(0);
                tracing::info!("the Redis rollback is resolved; all items are for sale again");
            }
            return;
        }
        let previous = rollbacks.insert(slot, rollback_id);
        // One line for a cluster's thousands of slots.
        if previous != Some(rollback_id) && rollbacks.len() == 1 {
            self.rollback_detected.notify_one();
            METRICS.stock_rolled_back.set(1);
            tracing::error!(
                prefix = self.redis.keys.prefix,
                "Redis lost acknowledged writes, so sales and reservations fail with STOCK_ROLLED_BACK; recount \
                 each item with SetStock, or run `lockusher stock accept-rollback`"
            );
        }
    }

    /// Returns when some slot is known to be rolled back. It supports one caller.
    pub async fn wait_for_rollback(&self) {
        while lock(&self.rollbacks).is_empty() {
            self.rollback_detected.notified().await;
        }
    }

    pub fn get_rollbacks(&self) -> BTreeMap<u16, i64> {
        lock(&self.rollbacks).clone()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
