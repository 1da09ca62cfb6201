//! Locks and sales implemented directly on Redis, with one connection per caller.

use std::{rc::Rc, time::Duration};

use anyhow::Result;
use futures_util::future::try_join_all;
use lockusher::cli::bench::{
    driver::{Caller, RunControl, run_callers},
    expected_stock::{ExpectedStock, INITIAL_STOCK},
    failure::Failure,
    lock_checker::{LockClient, run_lock_clients},
    report::Report,
    workload::WorkloadSpec,
};
use redis::{AsyncConnectionConfig, RedisResult, aio::MultiplexedConnection, cmd, pipe};

use crate::servers::Redis;

/// The same as lockusher's default, so that both can sell one item.
pub const KEY_PREFIX: &str = "stock:";

const UNLOCK: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";
const DECREMENT: &str =
    "if tonumber(redis.call('GET', KEYS[1])) < 1 then return -1 end return redis.call('DECRBY', KEYS[1], 1)";

/// Plain Redis counters and their expected values.
pub struct Counters {
    pub expected_stock: Rc<ExpectedStock>,
    connection: MultiplexedConnection,
}

impl Counters {
    pub async fn create(redis: &Redis, spec: &WorkloadSpec) -> Result<Self> {
        let expected_stock = Rc::new(ExpectedStock::new(spec.generate_names(), INITIAL_STOCK));
        let mut connection = redis.connect().await?;
        let counters: Vec<_> =
            build_keys(&expected_stock).into_iter().map(|key| (key, INITIAL_STOCK)).collect();
        cmd("MSET").arg(counters).exec_async(&mut connection).await?;
        Ok(Self { expected_stock, connection })
    }

    /// Tracks the counters of items that already exist.
    pub async fn open(redis: &Redis, expected_stock: Rc<ExpectedStock>) -> Result<Self> {
        Ok(Self { expected_stock, connection: redis.connect().await? })
    }

    pub async fn verify(mut self, mut report: Report) -> Result<Report> {
        let values: Vec<i64> =
            cmd("MGET").arg(build_keys(&self.expected_stock)).query_async(&mut self.connection).await?;
        report.outcome.record(
            values
                .iter()
                .enumerate()
                .try_for_each(|(item, &remaining)| self.expected_stock.verify(item, remaining)),
        );
        Ok(report)
    }
}

fn build_keys(expected_stock: &ExpectedStock) -> Vec<String> {
    (0..expected_stock.names.count())
        .map(|item| format!("{KEY_PREFIX}{}", expected_stock.names.get_name(item)))
        .collect()
}

async fn open_connections(redis: &Redis, spec: &WorkloadSpec) -> RedisResult<Vec<MultiplexedConnection>> {
    let client = redis::Client::open(redis.url())?;
    // Disable the timeouts, because lockusher's benchmark client has no timer per call either.
    let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    try_join_all((0..spec.callers()).map(|_| client.get_multiplexed_async_connection_with_config(&config)))
        .await
}

/// The mechanism that makes a sale's check and decrement atomic.
#[derive(Clone, Copy)]
pub enum Atomicity {
    Script,
    Watch,
}

pub async fn run_sales(
    redis: &Redis,
    atomicity: Atomicity,
    spec: &WorkloadSpec,
    control: &RunControl,
) -> Result<Report> {
    let counters = Counters::create(redis, spec).await?;
    let script: String = redis.query(&["SCRIPT", "LOAD", DECREMENT]).await?;
    let keys: Rc<[String]> = build_keys(&counters.expected_stock).into();
    let buyers =
        open_connections(redis, spec).await?.into_iter().enumerate().map(|(index, connection)| Buyer {
            connection,
            index,
            atomicity,
            script: script.clone(),
            keys: keys.clone(),
            expected_stock: counters.expected_stock.clone(),
        });
    let report = run_callers(buyers.collect(), control).await;
    counters.verify(report).await
}

struct Buyer {
    connection: MultiplexedConnection,
    index: usize,
    atomicity: Atomicity,
    script: String,
    keys: Rc<[String]>,
    expected_stock: Rc<ExpectedStock>,
}

impl Caller for Buyer {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        let item = self.expected_stock.names.select_index(self.index);
        let (key, redis) = (&self.keys[item], &mut self.connection);
        let sale = async {
            match self.atomicity {
                Atomicity::Script => {
                    cmd("EVALSHA").arg(&self.script).arg(1).arg(key).query_async(redis).await
                }
                Atomicity::Watch => loop {
                    let (remaining,): (i64,) =
                        pipe().cmd("WATCH").arg(key).ignore().get(key).query_async(redis).await?;
                    if remaining < 1 {
                        break Ok(-1);
                    }
                    if let Some((remaining,)) = pipe().atomic().decr(key, 1).query_async(redis).await? {
                        break Ok(remaining);
                    }
                },
            }
        };
        let remaining: i64 =
            self.expected_stock.track_write(&[item], -1, sale).await.map_err(Failure::call)?;
        Failure::ensure(remaining >= 0, "the item sold out").map(|()| 1)
    }
}

pub async fn run_locks(redis: &Redis, spec: &WorkloadSpec, control: &RunControl) -> Result<Report> {
    let script: String = redis.query(&["SCRIPT", "LOAD", UNLOCK]).await?;
    let lock_clients = open_connections(redis, spec).await?.into_iter().map(|connection| SetNxLockClient {
        connection,
        script: script.clone(),
        key: String::new(),
        owner_token: 0,
    });
    Ok(run_lock_clients(lock_clients.collect(), spec.generate_names(), control).await)
}

struct SetNxLockClient {
    connection: MultiplexedConnection,
    script: String,
    key: String,
    owner_token: u64,
}

impl LockClient for SetNxLockClient {
    async fn acquire(&mut self, names: &[String], _: &mut Vec<i64>) -> Result<(), Failure> {
        self.key.clone_from(&names[0]);
        self.owner_token = rand::random();
        let mut set = cmd("SET");
        set.arg(&self.key).arg(self.owner_token).arg("NX").arg("PX").arg(15_000);
        while !set.query_async::<bool>(&mut self.connection).await.map_err(Failure::call)? {
            // A shorter retry interval only slows down the holder.
            tokio::time::sleep(Duration::from_millis(rand::random_range(1..20))).await;
        }
        Ok(())
    }

    async fn release(&mut self) -> Result<(), Failure> {
        let mut unlock = cmd("EVALSHA");
        unlock.arg(&self.script).arg(1).arg(&self.key).arg(self.owner_token);
        let held = unlock.query_async(&mut self.connection).await.map_err(Failure::call)?;
        Failure::ensure(held, "the lock was lost before its release")
    }
}
