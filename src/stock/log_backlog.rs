//! The task that measures the sale log's backlog. Sales do no work for it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{redis::Redis, rollback::Verifier, script::BACKLOG, ticks::sleep_until_tick};
use crate::telemetry::METRICS;

const MEASUREMENT_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster has a log in each slot, and those are measured round-robin.
const MAX_SLOTS_PER_INTERVAL: usize = 100;

/// Publishes the longest backlog. On Cluster, it covers the slots that this sidecar has written to.
pub(super) async fn monitor_log_backlog(verifier: Arc<Verifier>) {
    let (mut pending_slots, mut backlogs) = (Vec::new(), BTreeMap::new());
    loop {
        sleep_until_tick(MEASUREMENT_INTERVAL).await;
        if pending_slots.is_empty() {
            let is_cluster = verifier.redis.keys.is_cluster;
            pending_slots = if is_cluster { verifier.checkpoints.list_slots() } else { vec![0] };
        }
        for slot in pending_slots.split_off(pending_slots.len().saturating_sub(MAX_SLOTS_PER_INTERVAL)) {
            match measure_backlog(&verifier.redis, slot).await {
                Some(0) => _ = backlogs.remove(&slot),
                Some(entry_count) => _ = backlogs.insert(slot, entry_count),
                // The monitor reports the outage, and the slot keeps its previous value.
                None => {}
            }
        }
        METRICS.sale_log_backlog.set(backlogs.values().copied().max().unwrap_or(0));
    }
}

async fn measure_backlog(redis: &Redis, slot: u16) -> Option<i64> {
    let node = redis.get_slot_map().get_primary(slot).ok()?.clone();
    node.query(&BACKLOG.build_command(&redis.keys.get_internal_prefix(slot), &redis.keys.prefix)).await.ok()
}
