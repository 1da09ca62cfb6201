//! The deadline of a held lock, on the monotonic clock.

use std::{collections::HashMap, fmt, future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use tokio::{sync::watch, time::Instant};

use super::Error;
use crate::{
    model::{Reason, RequestError},
    proto,
};

/// The work has a fifth of the `ttl` to stop in, before the lease can end.
const STOP_MARGIN_DIVISOR: u32 = 5;

/// A handle to the lease of a [`LockGuard`](super::LockGuard). A clone does not keep the lock held.
///
/// The lease is lost when the sidecar reports a loss, when the connection breaks, when the guard is dropped, or
/// when only a fifth of the `ttl` remains, as with a frozen sidecar. A later renewal does not undo a loss.
#[derive(Clone)]
pub struct Lease {
    grant: Arc<proto::Lease>,
    /// Read before the `Hold` request was sent. Every `elapsed` counts from a later time.
    start_time: Instant,
    state: watch::Sender<LeaseState>,
}

enum LeaseState {
    Held { deadline: Instant, stop_margin: Duration },
    Lost { cause: String },
}

impl LeaseState {
    /// The margin never decreases, because an `at_risk` message has only the remainder of a `ttl`.
    fn new(message: &proto::Lease, start_time: Instant, previous_margin: Duration) -> Self {
        let [elapsed, ttl] = [message.elapsed, message.ttl]
            .map(|field| Duration::try_from(field.unwrap_or_default()).unwrap_or_default());
        let stop_margin = previous_margin.max(ttl / STOP_MARGIN_DIVISOR);
        // A sidecar whose clock is faster reports more than has elapsed here.
        let elapsed = elapsed.min(start_time.elapsed());
        let deadline = start_time.checked_add(elapsed.saturating_add(ttl).saturating_sub(stop_margin));
        Self::Held { deadline: deadline.unwrap_or(start_time), stop_margin }
    }

    /// Returns the deadline, or the cause of the loss.
    fn get_deadline(&self) -> Result<Instant, &str> {
        match self {
            Self::Held { deadline, .. } if Instant::now() < *deadline => Ok(*deadline),
            Self::Held { .. } => Err("no renewal arrived before its deadline"),
            Self::Lost { cause } => Err(cause),
        }
    }
}

impl Lease {
    pub(super) fn new(grant: proto::Lease, start_time: Instant) -> Self {
        let state = watch::Sender::new(LeaseState::new(&grant, start_time, Duration::ZERO));
        Self { grant: complete_tokens(grant), start_time, state }
    }

    /// Returns a handle to this lease that has the names and tokens of the re-entry's `grant`.
    pub(super) fn reenter(self, grant: proto::Lease) -> Self {
        Self { grant: complete_tokens(proto::Lease { lease_id: self.lease_id().into(), ..grant }), ..self }
    }

    /// The secret that a stock write takes as its `lease_id`.
    pub fn lease_id(&self) -> &str {
        &self.grant.lease_id
    }

    /// The lock, or the first of several.
    pub fn name(&self) -> &str {
        &self.grant.name
    }

    /// Greater for each exclusive grant of the lock. Send it with each write to the guarded resource.
    pub fn fencing_token(&self) -> i64 {
        self.grant.fencing_token
    }

    /// The fencing token of each of the lease's locks, by name.
    pub fn fencing_tokens(&self) -> &HashMap<String, i64> {
        &self.grant.fencing_tokens
    }

    /// The time until the work must stop, unless a renewal arrives. Zero after a loss.
    pub fn remaining(&self) -> Duration {
        self.get_deadline().map_or(Duration::ZERO, |deadline| deadline - Instant::now())
    }

    /// Fails with [`Error::LeaseLost`] if the work must stop. It reads the clock, so it suits blocking code.
    pub fn check(&self) -> Result<(), Error> {
        self.get_deadline().map(drop)
    }

    /// Waits until the work must stop, and returns the [`Error::LeaseLost`]. It is cancel safe.
    pub async fn lost(&self) -> Error {
        let mut changes = self.state.subscribe();
        loop {
            match self.get_deadline() {
                Ok(deadline) => _ = tokio::time::timeout_at(deadline, changes.changed()).await,
                Err(error) => return error,
            }
        }
    }

    /// Runs `work` while the lease is held. On a loss, it drops `work` and fails with [`Error::LeaseLost`].
    /// It also fails if the lease is lost by the time `work` completes.
    pub async fn run<T>(&self, work: impl IntoFuture<Output = T>) -> Result<T, Error> {
        let (mut work, mut lost) = (pin!(work.into_future()), pin!(self.lost()));
        poll_fn(|context| {
            if let Poll::Ready(error) = lost.as_mut().poll(context) {
                return Poll::Ready(Err(error));
            }
            // After a blocked thread or a paused process, `work` can be woken before the timer of `lost` fires.
            self.check()?;
            work.as_mut().poll(context).map(|output| self.check().map(|()| output))
        })
        .await
    }

    pub(super) fn handle_renewal(&self, message: &proto::Lease) {
        self.state.send_modify(|state| {
            if let LeaseState::Held { stop_margin, .. } = *state
                && state.get_deadline().is_ok()
            {
                *state = LeaseState::new(message, self.start_time, stop_margin);
            }
        });
    }

    /// Keeps the cause of an earlier loss.
    pub(super) fn mark_lost(&self, cause: impl Into<String>) {
        self.state.send_modify(|state| {
            if state.get_deadline().is_ok() {
                *state = LeaseState::Lost { cause: cause.into() };
            }
        });
    }

    fn get_deadline(&self) -> Result<Instant, Error> {
        self.state.borrow().get_deadline().map_err(|cause| {
            let message = format!("lost the lock {:?}: {cause}", self.name());
            RequestError::new(Reason::LeaseLost, message).with("name", self.name()).into()
        })
    }
}

/// The grant of a single lock has no `fencing_tokens`.
fn complete_tokens(mut grant: proto::Lease) -> Arc<proto::Lease> {
    grant.fencing_tokens.entry(grant.name.clone()).or_insert(grant.fencing_token);
    Arc::new(grant)
}

/// Omits the lease id, which is a secret.
impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("fencing_tokens", self.fencing_tokens()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_message(elapsed_seconds: u64, ttl_seconds: u64) -> proto::Lease {
        let [elapsed, ttl] = [elapsed_seconds, ttl_seconds]
            .map(|seconds| Some(proto::to_proto_duration(Duration::from_secs(seconds))));
        proto::Lease { elapsed, ttl, ..Default::default() }
    }

    #[test]
    fn deadline_keeps_the_margin_of_the_longest_ttl() {
        let start_time = Instant::now() - Duration::from_secs(20);
        let lease = Lease::new(build_message(10, 100), start_time);
        assert_eq!(lease.get_deadline(), Ok(start_time + Duration::from_secs(90)));
        lease.handle_renewal(&build_message(20, 50));
        assert_eq!(lease.get_deadline(), Ok(start_time + Duration::from_secs(50)));
    }

    #[test]
    fn renewal_after_the_deadline_does_not_undo_the_loss() {
        let lease = Lease::new(build_message(0, 0), Instant::now());
        lease.handle_renewal(&build_message(0, 100));
        assert!(matches!(lease.check(), Err(Error::LeaseLost(_))));
        assert_eq!(lease.remaining(), Duration::ZERO);
    }

    #[tokio::test]
    async fn run_fails_if_blocking_work_outlasts_the_lease() {
        let lease = Lease::new(build_message(0, 1), Instant::now());
        let result = lease.run(async { std::thread::sleep(lease.remaining()) }).await;
        assert!(matches!(result, Err(Error::LeaseLost(_))));
        lease.run(async { unreachable!("the work was polled after the loss") }).await.unwrap_err();
    }
}
