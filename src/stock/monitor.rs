//! The task that follows failovers and slot moves, replaces connections, and decides readiness.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{sleep, sleep_until},
};

use super::{
    readiness::{PrimaryCheck, ReadinessChecker},
    redis::{ConnectionPool, Discovery, Redis, RedisError, SlotLayout, SlotMap},
    ticks::sleep_until_tick,
};
use crate::{config::HostPort, telemetry::METRICS};

/// While Redis is unhealthy, the interval between checks grows from the minimum to the maximum.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(25);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a primary has no replica before a learned replica requirement ends.
const LEARNED_REPLICA_TIMEOUT: Duration = Duration::from_secs(30);

/// `Ok` while every primary accepts writes.
pub(super) type Readiness = Result<(), RedisError>;

pub(super) struct Monitor {
    redis: Arc<Redis>,
    pool: ConnectionPool,
    discovery: Discovery,
    checker: ReadinessChecker,
    /// The last layout, which stays in use while discovery fails.
    layout: SlotLayout,
    replica_missing_since: Option<Instant>,
    conflicting_stock_lock: Option<String>,
}

impl Monitor {
    pub fn new(redis: Arc<Redis>, pool: ConnectionPool, checker: ReadinessChecker) -> Self {
        let (layout, replica_missing_since, conflicting_stock_lock) = Default::default();
        let discovery = Discovery::new(&pool);
        Self { redis, pool, discovery, checker, layout, replica_missing_since, conflicting_stock_lock }
    }

    pub async fn run(mut self, readiness: watch::Sender<Readiness>) {
        let (mut logged_cause, mut interval) = (None, MIN_RETRY_INTERVAL);
        loop {
            let result = self.check_primaries().await;
            let cause = result.as_ref().err().map(RedisError::to_string);
            _ = readiness.send_replace(result);
            match &cause {
                _ if cause == logged_cause => {}
                Some(cause) => tracing::warn!(cause, "stock is unavailable"),
                None => tracing::info!("stock is available"),
            }
            if cause.is_some() {
                interval = MAX_RETRY_INTERVAL.min(interval * 9 / 8);
                sleep(interval).await;
                self.discovery.rotate_seed_nodes();
            } else {
                interval = MIN_RETRY_INTERVAL;
                self.wait_for_next_check().await;
            }
            logged_cause = cause;
        }
    }

    /// While Redis is healthy: waits for the next tick, or for a requested refresh.
    async fn wait_for_next_check(&mut self) {
        let checked_at = Instant::now();
        tokio::select! {
            () = sleep_until_tick(CHECK_INTERVAL) => {}
            () = self.redis.refresh.notified() => {
                sleep_until((checked_at + MIN_RETRY_INTERVAL).into()).await;
                self.discovery.rotate_seed_nodes();
            }
        }
    }

    /// Publishes a new slot map. Fails with the first reason for which a write would be rejected.
    async fn check_primaries(&mut self) -> Readiness {
        let unhealthy_since = self.redis.get_slot_map().unhealthy_since;
        match self.discovery.fetch_layout(&self.pool).await {
            Ok(layout) => self.layout = layout,
            Err(error) if self.layout.is_empty() => {
                let since = unhealthy_since.unwrap_or_else(Instant::now);
                self.redis.set_slot_map(SlotMap::without_primary(error.clone(), since));
                return Err(error);
            }
            Err(_) => self.redis.request_refresh(),
        }
        let (mut addresses, mut ranges) = (Vec::new(), Vec::new());
        for (slots, address) in &self.layout {
            let index = addresses.iter().position(|&known| known == address);
            ranges.push((slots.clone(), index.unwrap_or(addresses.len())));
            addresses.extend(index.is_none().then_some(address));
        }
        // A partitioned primary has no replicas either, so only a freshly resolved one ends the requirement.
        let is_replica_overdue =
            self.replica_missing_since.is_some_and(|since| since.elapsed() >= LEARNED_REPLICA_TIMEOUT);
        self.pool.retain_nodes(|address| {
            !is_replica_overdue
                && (addresses.contains(&address)
                    || self.discovery.is_queried(address, &self.pool.url.topology))
        });

        let checks = join_all(addresses.iter().map(|address| self.check_primary(address))).await;
        let readiness = checks.iter().try_for_each(|check| match check {
            Ok(check) => check.readiness.clone(),
            Err(error) => Err(error.clone()),
        });
        self.track_learned_replica(checks[0].as_ref().ok(), is_replica_overdue);
        self.report_stock_lock(
            checks.iter().flatten().find_map(|check| check.conflicting_stock_lock.clone()),
        );
        let primaries = checks.into_iter().map(|check| Ok(check?.node)).collect();
        self.redis.set_slot_map(SlotMap::new(
            primaries,
            ranges,
            unhealthy_since.unwrap_or_else(Instant::now),
        ));
        readiness
    }

    async fn check_primary(&self, address: &HostPort) -> Result<PrimaryCheck, RedisError> {
        let ranges = self.layout.iter().filter(|(_, primary)| primary == address);
        let slots = Vec::from_iter(ranges.map(|(slots, _)| slots.clone()));
        let check = self.checker.check_primary(self.pool.get_node(address).await?, &slots).await;
        // The host name may now resolve to another server, and the password may have changed.
        check.inspect_err(|_| self.pool.retain_nodes(|other| other != address))
    }

    fn track_learned_replica(&mut self, check: Option<&PrimaryCheck>, is_replica_overdue: bool) {
        let replicas = &self.redis.replicas;
        let Some(check) = check.filter(|_| replicas.is_learned()) else { return };
        if check.online_replica_count > 0 || replicas.get_count() == 0 {
            self.replica_missing_since = None;
        } else if is_replica_overdue {
            replicas.set_learned_count(0);
            self.replica_missing_since = None;
            tracing::warn!(
                address = &*check.node.address,
                "the Redis primary has had no replica for {LEARNED_REPLICA_TIMEOUT:?}; writes no longer wait \
                 for one. --redis-replicas 1 keeps the requirement"
            );
        } else {
            self.replica_missing_since.get_or_insert_with(Instant::now);
        }
    }

    fn report_stock_lock(&mut self, conflicting: Option<String>) {
        METRICS.stock_lock_mismatch.set(conflicting.is_some().into());
        match &conflicting {
            _ if conflicting == self.conflicting_stock_lock => {}
            Some(other) => tracing::error!(
                ours = self.checker.stock_lock,
                other,
                "another live sidecar of this stock has a different --stock-lock, so an exclusive lease on an \
                 item does not stop all its sales; set the same value on every sidecar"
            ),
            None => tracing::info!("all live sidecars of this stock have the same --stock-lock"),
        }
        self.conflicting_stock_lock = conflicting;
    }
}
