//! The retry policy, and the timeout of each attempt.

use std::time::Duration;

use tokio::time::Instant;

use super::{Client, Error};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_millis(1_600);

/// Determines what a failed attempt implies, and whether another may follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// A read, or a request whose failure leaves no state.
    None,
    IdempotentWrite,
    /// A repeat could undo another client's change.
    NonIdempotentWrite,
    /// A lock request with `min_hold`. A grant whose response was lost would block the repeat.
    NonIdempotentLock,
}

impl Error {
    /// Whether a write may have applied despite this error.
    fn is_ambiguous(&self) -> bool {
        matches!(self, Self::SidecarUnavailable(_) | Self::RedisUnavailable(_) | Self::OutcomeUnknown(_))
    }

    pub(super) fn is_transient(&self) -> bool {
        self.is_ambiguous()
            || matches!(self, Self::ZookeeperUnavailable(_) | Self::ShuttingDown(_) | Self::LimitReached(_))
    }

    /// Whether this error can precede the lookup of the request id, and so says nothing about an earlier attempt.
    fn is_inconclusive(&self) -> bool {
        self.is_transient()
            || matches!(
                self,
                Self::LockBusy(_)
                    | Self::LeaseLost(_)
                    | Self::Unauthenticated(_)
                    | Self::ZookeeperDenied(_)
                    | Self::IncompatibleRecipe(_)
                    | Self::PermitsMismatch(_)
                    | Self::TokensExhausted(_)
                    | Self::StockDisabled(_)
                    | Self::StockRolledBack(_)
                    | Self::StockCorrupt(_)
                    | Self::Other(_)
            )
    }
}

/// Returns the delay after `attempt_count` failed attempts, with jitter.
pub fn get_backoff(attempt_count: u32) -> Duration {
    let backoff = INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(attempt_count - 1));
    backoff.min(MAX_BACKOFF).mul_f64(rand::random_range(0.75..1.25))
}

pub struct RetryPolicy {
    pub method: &'static str,
    pub effect: Effect,
    pub request_id: Option<String>,
    /// How long the sidecar may queue each attempt. `None`: no limit.
    pub wait: Option<Duration>,
    /// The limit on all attempts and backoffs together.
    pub total_timeout: Duration,
}

impl Client {
    pub(super) async fn run_with_retries<T, Attempt: Future<Output = Result<T, Error>>>(
        &self,
        RetryPolicy { method, effect, request_id, wait, total_timeout }: RetryPolicy,
        start_attempt: impl Fn() -> Attempt,
    ) -> Result<T, Error> {
        let start_time = Instant::now();
        let get_remaining = || total_timeout.saturating_sub(start_time.elapsed());
        let attempt_timeout = wait.map_or(Duration::MAX, |wait| wait.saturating_add(self.timeout));
        let is_write = matches!(effect, Effect::IdempotentWrite | Effect::NonIdempotentWrite);
        let is_idempotent = matches!(effect, Effect::None | Effect::IdempotentWrite);
        let (mut attempt_count, mut may_have_applied) = (0, false);
        let mut error = loop {
            let timeout = attempt_timeout.min(get_remaining());
            let error = match tokio::time::timeout(timeout, start_attempt()).await {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(error)) => error,
                Err(_) if timeout < attempt_timeout => {
                    Error::sidecar_unavailable(format!("no response to {method} within total_timeout"))
                }
                Err(_) => Error::sidecar_unavailable(format!("no response to {method} within {timeout:?}")),
            };
            attempt_count += 1;
            may_have_applied |= is_write && error.is_ambiguous();
            let is_safe = is_idempotent || !error.is_ambiguous();
            let backoff = get_backoff(attempt_count);
            if !(error.is_transient()
                && is_safe
                && attempt_count < self.max_attempts
                && backoff < get_remaining())
            {
                break error;
            }
            tokio::time::sleep(backoff).await;
        };
        if may_have_applied && error.is_inconclusive() {
            let mut info = error.info().clone();
            let id_text = request_id.as_ref().map(|id| format!(" (request id {id:?})")).unwrap_or_default();
            info.message = format!("{method} may have applied{id_text}: {error}");
            error = Error::OutcomeUnknown(info);
        }
        error.info_mut().request_id = request_id;
        Err(error)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::{
        Effect::{IdempotentWrite, NonIdempotentWrite},
        *,
    };
    use crate::{
        client::Connector,
        model::{Reason, Reason::*, RequestError},
    };

    /// Asserts that a call whose attempts fail with `reasons` makes exactly those attempts.
    async fn get_final_reason(effect: Effect, reasons: &[Reason]) -> Reason {
        let client = Client::new(&Connector::new("unix:unused".parse().unwrap())).unwrap();
        let reasons = RefCell::new(reasons.iter());
        let policy = RetryPolicy {
            method: "Test",
            effect,
            request_id: Some("id".into()),
            wait: None,
            total_timeout: Duration::MAX,
        };
        let fail = async || Err::<(), _>(RequestError::new(*reasons.borrow_mut().next().unwrap(), "").into());
        let error = client.with_max_attempts(2).run_with_retries(policy, fail).await.unwrap_err();
        assert_eq!((reasons.borrow().len(), error.info().request_id.as_deref()), (0, Some("id")));
        error.reason().unwrap()
    }

    #[tokio::test]
    async fn outcome_is_unknown_only_if_a_write_may_have_applied() {
        for (effect, reasons, expected) in [
            (IdempotentWrite, &[LockBusy][..], LockBusy),
            (IdempotentWrite, &[LimitReached, LimitReached], LimitReached),
            (IdempotentWrite, &[RedisUnavailable, LockBusy], OutcomeUnknown),
            (IdempotentWrite, &[RedisUnavailable, InsufficientStock], InsufficientStock),
            (NonIdempotentWrite, &[RedisUnavailable], OutcomeUnknown),
            (NonIdempotentWrite, &[ShuttingDown, UnknownStock], UnknownStock),
            (Effect::NonIdempotentLock, &[ZookeeperUnavailable, LockBusy], LockBusy),
            (Effect::None, &[RedisUnavailable, RedisUnavailable], RedisUnavailable),
        ] {
            assert_eq!(get_final_reason(effect, reasons).await, expected, "{effect:?} {reasons:?}");
        }
    }
}
