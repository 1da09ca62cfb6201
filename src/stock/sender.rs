//! Sends one pipeline of batches to a primary, and waits until its replicas have confirmed the writes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis::Value;

use super::{
    batch::Batch,
    redis::{EpochPermission, Node, Redis, RedisError},
    rollback::{Checkpoint, Verifier},
    script::{BATCH, Packer},
};
use crate::{
    config::StockConfig,
    telemetry::{HistogramTimer, METRICS},
};

/// No copy of a batch applies later than this after the first, by Redis's clock. Redis keeps its reply longer.
const MAX_BATCH_AGE: Duration = Duration::from_secs(60);

/// The outcome of sending one copy of a batch.
#[derive(Clone)]
pub(super) enum BatchOutcome {
    /// One reply for each operation. A write batch has a checkpoint.
    Applied {
        replies: Vec<Value>,
        checkpoint: Option<Checkpoint>,
    },
    /// Not applied, because of a transient error.
    Retryable(RedisError),
    /// Not applied, because Redis accepts no writes.
    Rejected(RedisError),
    Unknown(RedisError),
}

pub(super) struct Sender {
    pub redis: Arc<Redis>,
    verifier: Arc<Verifier>,
    /// Distinguishes the batches of this process from all others.
    sidecar_id: String,
    config: StockConfig,
}

impl Sender {
    pub fn new(verifier: Arc<Verifier>, config: &StockConfig) -> Self {
        let sidecar_id = uuid::Uuid::new_v4().simple().to_string();
        Self { redis: verifier.redis.clone(), verifier, sidecar_id, config: config.clone() }
    }

    /// Returns one outcome for each of `batches`.
    pub async fn send(&self, node: &Node, batches: &mut [Batch]) -> Vec<BatchOutcome> {
        let _timer = HistogramTimer::start(&METRICS.redis_latency_seconds);
        let mut outcomes = self.send_pipeline(node, batches.iter_mut().collect()).await;
        self.resend_unverified(node, batches, &mut outcomes).await;

        let has_written =
            |outcome: &BatchOutcome| matches!(outcome, BatchOutcome::Applied { checkpoint: Some(_), .. });
        if outcomes.iter().any(has_written)
            && let Err(error) = self.redis.replicas.wait_for_replicas(node).await
        {
            for outcome in outcomes.iter_mut().filter(|outcome| has_written(outcome)) {
                *outcome = BatchOutcome::Unknown(error.clone());
            }
        }
        for (batch, outcome) in batches.iter().zip(&outcomes) {
            match outcome {
                BatchOutcome::Applied { checkpoint: Some(checkpoint), .. } => {
                    self.verifier.checkpoints.record(batch.slot, *checkpoint);
                }
                BatchOutcome::Applied { .. } => {}
                _ => self.redis.request_refresh(),
            }
        }
        outcomes
    }

    /// On Cluster, the first write to a slot finds it unverified, and must not wait for the retry interval.
    async fn resend_unverified(&self, node: &Node, batches: &mut [Batch], outcomes: &mut [BatchOutcome]) {
        let (batches, outcomes): (Vec<_>, Vec<_>) = (batches.iter_mut().zip(outcomes))
            .filter(|(_, outcome)| matches!(outcome, BatchOutcome::Retryable(RedisError::Unverified { .. })))
            .unzip();
        if batches.is_empty() || node.get_run().permission == EpochPermission::None {
            return;
        }
        let slots = Vec::from_iter(batches.iter().map(|batch| batch.slot));
        if self.verifier.verify_rejected_slots(node, &slots).await.is_ok() {
            for (outcome, resent) in outcomes.into_iter().zip(self.send_pipeline(node, batches).await) {
                *outcome = resent;
            }
        }
    }

    async fn send_pipeline(&self, node: &Node, mut batches: Vec<&mut Batch>) -> Vec<BatchOutcome> {
        let (write_error, replication_id) = (node.get_write_error(), node.get_run().replication_id);
        let mut pipeline = redis::pipe();
        for batch in batches.iter_mut().filter(|batch| !batch.has_writes || write_error.is_none()) {
            pipeline.add_command(self.build_command(node, replication_id, batch));
        }
        let mut replies = node.send(&pipeline).await.map(Vec::into_iter);
        let outcomes = batches.iter().map(|batch| match (&write_error, &mut replies) {
            (Some(error), _) if batch.has_writes => BatchOutcome::Rejected(error.clone()),
            (_, Ok(replies)) => {
                self.parse_reply(node, batch, replication_id, replies.next().unwrap_or(Value::Nil))
            }
            (_, Err(error)) => BatchOutcome::Unknown(error.clone()),
        });
        outcomes.collect()
    }

    fn build_command(&self, node: &Node, replication_id: i64, batch: &mut Batch) -> redis::Cmd {
        METRICS.stock_batch_size.observe(batch.jobs.len() as f64);
        let deadline = batch.compute_deadline(Instant::now());
        batch.latest_deadline = batch.latest_deadline.max(deadline);
        let clock = node.get_clock();
        let max_deadline_ms =
            *batch.first_sent_ms.get_or_insert(clock.millis) + MAX_BATCH_AGE.as_millis() as i64;
        let checkpoint = self.verifier.checkpoints.get(batch.slot);

        let mut header = Packer(Vec::with_capacity(128));
        header.write_str(&self.sidecar_id).write_int(batch.id).write_bool(batch.has_writes);
        header.write_int(clock.millis).write_int(clock.get_min_millis_at(deadline).min(max_deadline_ms));
        header.write_int(self.config.request_id_ttl.as_millis() as i64);
        header.write_bool(self.config.stock_log).write_int(self.config.stock_log_limit);
        header.write_int(replication_id).write_int(checkpoint.map_or(0, |checkpoint| checkpoint.sequence));
        let mut command =
            BATCH.build_command(&self.redis.keys.get_internal_prefix(batch.slot), &self.redis.keys.prefix);
        command.arg(&header.0[..]).arg(&batch.packed_operations[..]);
        command
    }

    fn parse_reply(&self, node: &Node, batch: &Batch, replication_id: i64, reply: Value) -> BatchOutcome {
        let address = || node.address.clone();
        let fields = match node.parse_reply(reply) {
            Ok(Value::Array(fields)) => <[Value; 6]>::try_from(fields).ok(),
            Ok(_) => None,
            Err(error) if error.is_transient_rejection() => return BatchOutcome::Retryable(error),
            Err(RedisError::Server { address, code, details }) if code == "NOPERM" => {
                return BatchOutcome::Rejected(RedisError::AccessDenied { address, cause: details });
            }
            Err(error) => return BatchOutcome::Unknown(error),
        };
        let Some(
            [
                Value::BulkString(status),
                Value::Int(now_ms),
                content,
                Value::Int(sequence),
                Value::Int(dataset_id),
                Value::Int(rollback_id),
            ],
        ) = fields
        else {
            return BatchOutcome::Unknown(RedisError::UnexpectedReply { address: address() });
        };
        node.set_clock(now_ms);
        match (&status[..], content) {
            (b"applied", Value::Array(replies)) => {
                if batch.has_writes {
                    self.verifier.set_rollback(batch.slot, rollback_id);
                }
                let checkpoint =
                    batch.has_writes.then_some(Checkpoint { sequence, dataset_id, replication_id });
                BatchOutcome::Applied { replies, checkpoint }
            }
            (b"expired", _) => BatchOutcome::Retryable(RedisError::DeadlineExceeded { address: address() }),
            (b"unverified", _) => BatchOutcome::Retryable(RedisError::Unverified { address: address() }),
            (_, message) => {
                let message: String = redis::from_redis_value(message).unwrap_or_default();
                match RedisError::from_first_write(address(), &message) {
                    error @ RedisError::NotPrimary { .. } => BatchOutcome::Retryable(error),
                    error => BatchOutcome::Rejected(error),
                }
            }
        }
    }
}
