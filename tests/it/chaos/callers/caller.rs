//! The state and the error handling that all callers share.

use std::{ops::Range, time::Duration};

use lockusher::model::Reason;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{sleep, timeout};
use tonic::{Code, Response, Status};

use crate::{
    chaos::{deployment::SIDECAR_COUNT, random::random_millis, run::ChaosRun},
    support::{Sidecar, get_reason},
};

/// Exceeds the longest pause, so that a paused sidecar's late responses are received.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Creates one caller for each sidecar.
pub fn create_probe_callers(run: &ChaosRun) -> impl Iterator<Item = Caller<'_>> {
    (0..SIDECAR_COUNT).map(move |home_sidecar| Caller {
        run,
        home_sidecar,
        rng: run.create_rng(10 + home_sidecar as u64),
    })
}

pub struct Caller<'a> {
    pub run: &'a ChaosRun,
    /// The index of the sidecar that it calls first.
    pub home_sidecar: usize,
    pub rng: StdRng,
}

/// The error is the status's reason, or `None` if the call got no response.
pub type CallResult<T> = Result<T, Option<Reason>>;

impl<'a> Caller<'a> {
    pub fn get_sidecar(&self, index: usize) -> &'a Sidecar {
        &self.run.deployment.pods[index].sidecar
    }

    pub fn choose_sidecar(&mut self) -> usize {
        self.rng.random_range(0..SIDECAR_COUNT)
    }

    pub fn sample_one_in(&mut self, denominator: u32) -> bool {
        self.rng.random_ratio(1, denominator)
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).expect("`choices` is not empty")
    }

    pub async fn sleep_random(&mut self, millis: Range<u64>) {
        sleep(random_millis(&mut self.rng, millis)).await;
    }

    pub async fn await_response<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> CallResult<T> {
        self.await_response_within(CALL_TIMEOUT, call).await
    }

    pub async fn await_response_within<T>(
        &self,
        call_timeout: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> CallResult<T> {
        let result = timeout(call_timeout, call)
            .await
            .unwrap_or_else(|_| Err(Status::cancelled("the call timed out")));
        result.map(Response::into_inner).map_err(|status| self.record_failure(&status))
    }

    pub fn record_failure(&self, status: &Status) -> Option<Reason> {
        let reason = get_reason(status);
        if reason.is_some_and(|reason| !is_expected(reason)) || status.code() == Code::Unimplemented {
            self.run.record_invalid_response(format!("a valid request was rejected: {status}"));
        }
        *self
            .run
            .borrow_history()
            .failure_counts
            .entry(reason.map_or("no response", Into::into))
            .or_default() += 1;
        reason
    }
}

/// Whether a retry of the call may succeed.
pub fn is_retryable(reason: Option<Reason>) -> bool {
    use Reason::*;
    matches!(reason, None | Some(LockBusy | ZookeeperUnavailable | RedisUnavailable | ShuttingDown))
}

fn is_expected(reason: Reason) -> bool {
    use Reason::*;
    is_retryable(Some(reason))
        || matches!(reason, LeaseLost | NoSuchHolder | OutcomeUnknown)
        || matches!(reason, InsufficientStock | BuyerLimitReached | SaleCancelled | StockChanged)
}
