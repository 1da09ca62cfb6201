//! Background cleanup for all sidecars of a stock: frees old request records and restores expired reservations.

use std::{
    collections::{BTreeSet, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::{
    handle::Stock,
    job::JobClass,
    operation::{Action, Operation},
    redis::{Node, Redis, RedisError},
    script::{Packer, SCAN, SWEEP},
    ticks::sleep_until_tick,
};
use crate::lock::Locks;

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// Replaces [`SWEEP_INTERVAL`] outside Cluster, while no reservation expires within this time.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum time between two scans of a cluster's slots, across all sidecars.
const SCAN_INTERVAL: Duration = Duration::from_millis(1400);
/// How long an expiry waits for its item's lock. A later sweep retries it.
const EXPIRY_LOCK_TIMEOUT: Duration = Duration::from_secs(60);
/// The most cleanup tasks run, and item ids returned, by one call of the sweep script, so that sales interleave.
const SWEEP_PAGE_SIZE: usize = 500;
/// The slots examined by one call of the scan script, for the same reason.
const SLOTS_PER_SCAN: usize = 512;
/// The most items with a pending expiry operation. The rest of the admission capacity is for callers.
const MAX_EXPIRING_ITEMS: usize = 10_000;

struct SweepPage {
    /// The ids of items with expired reservations.
    due: Vec<String>,
    /// Whether a reservation has expired, or expires within [`IDLE_SWEEP_INTERVAL`].
    is_expiry_near: bool,
}

pub(super) async fn run(stock: Stock, locks: Locks) {
    let redis = &stock.redis;
    let mut tick = pin!(sleep_until_tick(SWEEP_INTERVAL));
    let (mut expiry_tasks, mut expiring_ids) = (JoinSet::<(String, bool)>::new(), HashSet::new());
    // The slots that had more items with expired reservations than one sweep returns.
    let mut backlogged_slots = Vec::new();
    loop {
        let slots = tokio::select! {
            () = &mut tick => {
                tick.set(sleep_until_tick(SWEEP_INTERVAL));
                // A sidecar that cannot acquire locks leaves the cluster scan to one that can.
                let can_scan = !stock.has_locks() || locks.get_status().is_ready;
                if !redis.keys.is_cluster { vec![0] } else if can_scan {
                    Vec::from_iter(BTreeSet::from_iter(scan_cluster(redis).await.into_iter().chain(backlogged_slots.drain(..))))
                } else { continue }
            }
            Some(joined) = expiry_tasks.join_next() => {
                let (stock_id, succeeded) = joined.expect("an expiry task only awaits its response");
                expiring_ids.remove(&stock_id);
                if !succeeded || backlogged_slots.is_empty() || expiring_ids.len() > SWEEP_PAGE_SIZE / 2 {
                    continue;
                }
                std::mem::take(&mut backlogged_slots)
            }
        };
        backlogged_slots.clear();
        for slots in slots.chunks(SLOTS_PER_SCAN) {
            for (&slot, page) in slots
                .iter()
                .zip(join_all(slots.iter().map(|&slot| sweep_slot(redis, slot, &expiring_ids))).await)
            {
                let Ok(SweepPage { due, is_expiry_near }) =
                    page.inspect_err(|cause| tracing::debug!(%cause, "could not sweep"))
                else {
                    continue;
                };
                if !is_expiry_near && !redis.keys.is_cluster {
                    tick.set(sleep_until_tick(IDLE_SWEEP_INTERVAL));
                }
                if due.len() == SWEEP_PAGE_SIZE || expiring_ids.len() + due.len() > MAX_EXPIRING_ITEMS {
                    backlogged_slots.push(slot);
                }
                for stock_id in due {
                    if expiring_ids.len() < MAX_EXPIRING_ITEMS && expiring_ids.insert(stock_id.clone()) {
                        expiry_tasks.spawn(expire_reservations(stock.clone(), stock_id));
                    }
                }
            }
        }
    }
}

async fn expire_reservations(stock: Stock, stock_id: String) -> (String, bool) {
    let operation =
        Operation { wait: EXPIRY_LOCK_TIMEOUT, ..Operation::for_item(Action::Expire, stock_id.clone()) };
    let result = stock.run(operation, JobClass::Expiry, None).await;
    let result =
        result.inspect_err(|error| tracing::debug!(%error, "could not restore expired reservations"));
    (stock_id, result.is_ok())
}

/// Runs a slot's due cleanup tasks, and returns a page of the ids of items with expired reservations. It skips
/// pages that have only `expiring_ids`, so that locked items don't hide the others.
async fn sweep_slot(
    redis: &Redis,
    slot: u16,
    expiring_ids: &HashSet<String>,
) -> Result<SweepPage, RedisError> {
    let node = redis.get_slot_map().get_primary(slot)?.clone();
    let mut offset = 0;
    loop {
        let mut command = SWEEP.build_command(&redis.keys.get_internal_prefix(slot), &redis.keys.prefix);
        command.arg(SWEEP_PAGE_SIZE).arg(offset).arg(IDLE_SWEEP_INTERVAL.as_millis() as u64);
        let (has_more_cleanup, is_expiry_near, due): (bool, bool, Vec<String>) = node.query(&command).await?;
        if due.len() == SWEEP_PAGE_SIZE && due.iter().all(|stock_id| expiring_ids.contains(stock_id)) {
            offset += SWEEP_PAGE_SIZE;
        } else if !has_more_cleanup || !due.is_empty() {
            return Ok(SweepPage { due, is_expiry_near });
        }
    }
}

/// Returns the cluster slots that have due cleanup tasks or expired reservations.
async fn scan_cluster(redis: &Redis) -> Vec<u16> {
    let slot_map = redis.get_slot_map();
    join_all(slot_map.group_slots_by_primary().map(|(node, slots)| scan_primary(redis, node, slots)))
        .await
        .concat()
}

async fn scan_primary(redis: &Redis, node: &Arc<Node>, slots: Vec<u16>) -> Vec<u16> {
    let mut due = Vec::new();
    for slots in slots.chunks(SLOTS_PER_SCAN) {
        let mut bases = Packer::default();
        bases.write_array_len(slots.len());
        for &slot in slots {
            bases.write_str(&redis.keys.get_internal_prefix(slot));
        }
        let mut command = SCAN.build_command(&redis.keys.get_internal_prefix(slots[0]), &redis.keys.prefix);
        match node.query::<Vec<usize>>(command.arg(SCAN_INTERVAL.as_millis() as u64).arg(&bases.0[..])).await
        {
            Ok(indexes) => due.extend(indexes.into_iter().filter_map(|index| slots.get(index))),
            Err(_) if node.is_broken() => break,
            Err(cause) => tracing::debug!(%cause, "could not scan slots"),
        }
    }
    due
}
