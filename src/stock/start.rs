//! Validates the stock settings, and starts the stock tasks.

use std::sync::Arc;

use tokio::{
    sync::{mpsc, watch},
    task::{JoinHandle, JoinSet},
};

use super::{
    batcher::Batcher,
    handle::Stock,
    keys::Keys,
    lease_provider::LockTaskProvider,
    log_backlog::monitor_log_backlog,
    monitor::Monitor,
    readiness::ReadinessChecker,
    redis::{
        ConnectionPool, Redis, RedisError, RedisUrl, ReplicaRequirement, SettingsError, Topology, UrlError,
    },
    rollback::{self, Checkpoints, Verifier},
    scheduler::Scheduler,
    sender::Sender,
    sweeper,
};
use crate::{
    config::{RedisConfig, StockConfig},
    lock::Locks,
    model::{
        LockName, Owner,
        limits::{MAX_ID_BYTES, MAX_OWNER_BYTES},
    },
    telemetry::METRICS,
};

/// An invalid setting. No message quotes the URL, which may contain a password.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("--redis {0}")]
    Url(#[from] UrlError),
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error("--stock-key-prefix is among lockusher's own keys; choose another")]
    ReservedPrefix,
    #[error("--stock-lock is too long for a lock name; shorten it")]
    LockNameTooLong,
}

/// Starts the stock task, whether or not Redis is reachable. The task ends after [`Stock::drain`], and
/// otherwise only by a panic.
pub fn start(
    url: &str,
    redis_config: &RedisConfig,
    config: &StockConfig,
    locks: Locks,
    sidecar_owner: &Owner,
) -> Result<(Stock, JoinHandle<()>), StartError> {
    let url: RedisUrl = url.parse()?;
    let keys =
        Keys { prefix: config.stock_key_prefix.clone(), is_cluster: url.topology == Topology::Cluster };
    if keys.is_reserved("") {
        return Err(StartError::ReservedPrefix);
    }
    let lock_template = config.stock_lock.0.clone();
    if lock_template
        .as_ref()
        .is_some_and(|name| LockName::new(&name.fill(&"x".repeat(MAX_ID_BYTES))).is_err())
    {
        return Err(StartError::LockNameTooLong);
    }
    let checkpoints =
        Checkpoints::new(locks.get_store(), &format!("{} {}", url.describe_database(), keys.prefix));
    let redis =
        Arc::new(Redis::new(keys, ReplicaRequirement::new(redis_config.redis_replicas, &url.topology)));
    let pool = ConnectionPool::new(url, redis_config, redis.refresh.clone())?;
    let verifier = Arc::new(Verifier::new(redis.clone(), checkpoints, lock_template.is_some()));

    let stock_lock = lock_template.as_ref().map_or("none".into(), |template| template.fill("{id}"));
    let checker = ReadinessChecker { redis: redis.clone(), verifier: verifier.clone(), stock_lock };
    let (readiness_sender, readiness) = watch::channel(Err(RedisError::NotConnected));
    let (provider, lock_events) = LockTaskProvider::new(locks.clone());
    let scheduler = Scheduler::new(provider, lock_template.clone(), create_sales_owner(sidecar_owner));
    let batcher = Batcher::new(Sender::new(verifier.clone(), config), scheduler);
    let (commands, mut inbox) = mpsc::unbounded_channel();
    let stock = Stock::new(commands, verifier.clone(), readiness, lock_template);

    let mut tasks = JoinSet::new();
    let checkpoints = verifier.checkpoints.clone();
    // `Stock::drain` returns when `inbox` is dropped.
    tasks.spawn(async move {
        batcher.run(&mut inbox, lock_events).await;
        checkpoints.save_all().await;
    });
    tasks.spawn(Monitor::new(redis, pool, checker).run(readiness_sender));
    METRICS.sale_log_limit.set(config.stock_log_limit.into());
    tasks.spawn(monitor_log_backlog(verifier.clone()));
    tasks.spawn(sweeper::run(stock.clone(), locks));
    tasks.spawn(async move {
        tokio::join!(verifier.checkpoints.save_periodically(), rollback::watch_recounts(&verifier));
    });
    let task = tokio::spawn(async move {
        if let Some(Err(error)) = tasks.join_next().await
            && let Ok(panic) = error.try_into_panic()
        {
            std::panic::resume_unwind(panic);
        }
    });
    Ok((stock, task))
}

/// The owner label of the leases that sales hold.
fn create_sales_owner(sidecar_owner: &str) -> Owner {
    let label = format!("sales at {sidecar_owner}");
    Owner::new(&label[..label.floor_char_boundary(MAX_OWNER_BYTES)]).expect("the label is within the limit")
}
