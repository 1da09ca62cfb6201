//! One connection to one server, with what the sidecar has learned on it. A broken connection is replaced
//! by a new `Node`, so that nothing learned from one server is applied to another.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use redis::{FromRedisValue, Value, aio::MultiplexedConnection};
use tokio_util::sync::CancellationToken;

use super::error::RedisError;

/// A reading of Redis's clock, and an instant by which the clock had reached it.
#[derive(Clone, Copy)]
pub struct ClockSample {
    pub millis: i64,
    received_at: Instant,
}

impl ClockSample {
    /// A lower bound of Redis's clock at `instant`.
    pub fn get_min_millis_at(self, instant: Instant) -> i64 {
        self.millis + instant.saturating_duration_since(self.received_at).as_millis() as i64
    }
}

/// In which slots this sidecar may start an epoch. `verify.lua` compares the numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EpochPermission {
    /// Other sidecars may still report lost writes.
    #[default]
    None = 0,
    /// No write is known that could be lost, so slots without a dataset key may get one.
    NewDatasets = 1,
    All = 2,
}

/// The period between a server's start or promotion and the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServerRun {
    pub replication_id: i64,
    pub started_empty: bool,
    pub permission: EpochPermission,
}

struct State {
    clock: ClockSample,
    run: ServerRun,
    write_error: Option<RedisError>,
}

pub struct Node {
    pub address: Arc<str>,
    connection: MultiplexedConnection,
    broken: CancellationToken,
    state: Mutex<State>,
}

impl Node {
    pub(super) fn new(
        address: Arc<str>,
        connection: MultiplexedConnection,
        broken: CancellationToken,
    ) -> Self {
        // Until the first sample, every deadline is in the past.
        let clock = ClockSample { millis: 0, received_at: Instant::now() };
        let state = Mutex::new(State { clock, run: ServerRun::default(), write_error: None });
        Self { address, connection, broken, state }
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_cancelled()
    }

    pub fn get_clock(&self) -> ClockSample {
        self.lock_state().clock
    }

    pub fn set_clock(&self, millis: i64) {
        self.lock_state().clock = ClockSample { millis, received_at: Instant::now() };
    }

    pub fn get_run(&self) -> ServerRun {
        self.lock_state().run
    }

    pub fn set_run(&self, run: ServerRun) {
        self.lock_state().run = run;
    }

    /// Why the last readiness check could not write, or could not replicate its write.
    pub fn get_write_error(&self) -> Option<RedisError> {
        self.lock_state().write_error.clone()
    }

    pub fn set_write_error(&self, error: Option<RedisError>) {
        self.lock_state().write_error = error;
    }

    /// Returns one reply for each command, error replies included. After an `Err`, any command may have run.
    pub async fn send(&self, pipeline: &redis::Pipeline) -> Result<Vec<Value>, RedisError> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        let replies = self.connection.clone().send_packed_commands(pipeline, 0, pipeline.len()).await;
        replies.map_err(|error| self.mark_broken(&error))
    }

    pub async fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> Result<T, RedisError> {
        let reply = self.connection.clone().send_packed_command(command).await;
        self.parse_reply(reply.map_err(|error| self.mark_broken(&error))?)
    }

    /// Fails if any command of `pipeline` fails.
    pub async fn query_all<T: FromRedisValue>(&self, pipeline: &redis::Pipeline) -> Result<T, RedisError> {
        let replies = self.send(pipeline).await?.into_iter().map(|reply| self.parse_reply(reply));
        self.parse_reply(Value::Array(replies.collect::<Result<_, _>>()?))
    }

    pub fn parse_reply<T: FromRedisValue>(&self, reply: Value) -> Result<T, RedisError> {
        match reply {
            Value::ServerError(error) => Err(RedisError::Server {
                address: self.address.clone(),
                code: error.code().into(),
                details: error.details().unwrap_or("").trim_end_matches(['.', ' ']).into(),
            }),
            reply => redis::from_redis_value(reply)
                .map_err(|_| RedisError::UnexpectedReply { address: self.address.clone() }),
        }
    }

    fn mark_broken(&self, error: &redis::RedisError) -> RedisError {
        self.broken.cancel();
        RedisError::ConnectionLost { address: self.address.clone(), cause: error.to_string() }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
