//! Ends a rollback: on an operator's request, or when every surviving item has been recounted.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::verifier::Verifier;
use crate::stock::{
    redis::{Node, RedisError},
    scan::scan_stock_ids,
    script::ACCEPT,
};

const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// The interval between scans is this multiple of the last scan's duration, which bounds the load on Redis.
const SCAN_INTERVAL_FACTOR: u32 = 50;
const SCAN_COUNT: usize = 1_000;
const SLOTS_PER_PIPELINE: usize = 512;

/// Resumes all items at their present counts. Returns whether any slot was rolled back.
pub async fn accept_rollback(verifier: &Verifier) -> Result<bool, RedisError> {
    let slot_map = verifier.redis.get_slot_map();
    let mut was_rolled_back = false;
    for (node, slots) in slot_map.group_slots_by_primary() {
        let slots = Vec::from_iter(slots.into_iter().map(|slot| (slot, None)));
        was_rolled_back |= end_rollbacks(verifier, node, &slots).await?;
    }
    slot_map.primaries.iter().try_for_each(|primary| primary.clone().map(drop))?;
    Ok(was_rolled_back)
}

/// Ends each slot's rollback: only the one with the given id, if there is an id.
async fn end_rollbacks(
    verifier: &Verifier,
    node: &Node,
    slots: &[(u16, Option<i64>)],
) -> Result<bool, RedisError> {
    let keys = &verifier.redis.keys;
    let mut has_ended_any = false;
    for slots in slots.chunks(SLOTS_PER_PIPELINE) {
        let mut pipeline = redis::pipe();
        for &(slot, rollback_id) in slots {
            pipeline
                .add_command(ACCEPT.build_command(&keys.get_internal_prefix(slot), &keys.prefix))
                .arg(rollback_id);
        }
        for (&(slot, _), has_ended) in slots.iter().zip(node.query_all::<Vec<bool>>(&pipeline).await?) {
            if has_ended {
                has_ended_any = true;
                verifier.set_rollback(slot, 0);
            }
        }
    }
    if has_ended_any {
        verifier.redis.replicas.wait_for_replicas(node).await?;
    }
    Ok(has_ended_any)
}

/// Follows the known rollbacks, and ends those in which no item awaits a recount.
pub async fn watch_recounts(verifier: &Verifier) {
    loop {
        verifier.wait_for_rollback().await;
        let (started_at, rollbacks) = (Instant::now(), verifier.get_rollbacks());
        for (node, mut slots) in verifier.redis.get_slot_map().group_slots_by_primary() {
            slots.retain(|slot| rollbacks.contains_key(slot));
            if let Err(error) = end_recounted_rollbacks(verifier, node, &slots).await {
                tracing::debug!(%error, "can't check for recounted items");
            }
        }
        tokio::time::sleep(MIN_SCAN_INTERVAL.max(started_at.elapsed() * SCAN_INTERVAL_FACTOR)).await;
    }
}

async fn end_recounted_rollbacks(verifier: &Verifier, node: &Node, slots: &[u16]) -> Result<(), RedisError> {
    // Another sidecar may have ended them.
    verifier.verify_own(node, slots).await?;
    let mut recounted = verifier.get_rollbacks();
    recounted.retain(|slot, _| slots.binary_search(slot).is_ok());

    let keys = &verifier.redis.keys;
    let mut cursor = 0;
    while !recounted.is_empty() {
        let stock_ids;
        (cursor, stock_ids) = scan_stock_ids(node, keys, "", cursor, SCAN_COUNT).await?;
        let mut ids_by_slot = BTreeMap::<u16, Vec<String>>::new();
        for stock_id in stock_ids {
            ids_by_slot.entry(keys.get_item_slot(&stock_id)).or_default().push(stock_id);
        }
        ids_by_slot.retain(|slot, _| recounted.contains_key(slot));
        let mut pipeline = redis::pipe();
        for (&slot, stock_ids) in &ids_by_slot {
            pipeline
                .cmd("SMISMEMBER")
                .arg(format!("{}recounted:{}", keys.get_internal_prefix(slot), keys.prefix))
                .arg(stock_ids);
        }
        for (slot, are_recounted) in
            ids_by_slot.keys().zip(node.query_all::<Vec<Vec<bool>>>(&pipeline).await?)
        {
            if are_recounted.contains(&false) {
                recounted.remove(slot);
            }
        }
        if cursor == 0 {
            break;
        }
    }
    let slots = Vec::from_iter(recounted.into_iter().map(|(slot, rollback_id)| (slot, Some(rollback_id))));
    end_rollbacks(verifier, node, &slots).await.map(drop)
}
