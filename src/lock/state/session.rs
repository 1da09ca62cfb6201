//! The ZooKeeper session: its connection state, its liveness, and the backoff after failed requests.

use std::time::{Duration, Instant};

use super::liveness::SessionLiveness;
use crate::{
    lock::errors,
    model::RequestError,
    zookeeper::{Backoff, ErrorKind, ZooKeeperError},
};

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(25);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ConnectionState {
    Connected,
    /// From a disconnect or an unknown outcome until a later heartbeat is acknowledged. That heartbeat is a
    /// barrier: later reads show each earlier write that has been applied.
    Suspended,
}

struct OpenSession {
    connection: ConnectionState,
    liveness: SessionLiveness,
}

/// A series of failed requests. It ends at `expires_at` rather than at the first success, since the server
/// may fail only one type of request.
struct RequestFailure {
    error: ZooKeeperError,
    backoff: Backoff,
    /// No request is sent before this time.
    retry_at: Instant,
    expires_at: Instant,
}

pub struct Session {
    open: Option<OpenSession>,
    /// Half the session timeout: the configured one at first, then the negotiated one.
    max_ttl: Duration,
    /// Why the last attempt to open a session failed. `None` while a session is open.
    open_error: Option<ZooKeeperError>,
    failure: Option<RequestFailure>,
}

impl Session {
    pub fn new(configured_timeout: Duration) -> Self {
        Self { open: None, max_ttl: configured_timeout / 2, open_error: None, failure: None }
    }

    pub fn handle_opened(&mut self, timeout: Duration, requested_at: Instant, now: Instant) {
        let liveness = SessionLiveness::new(timeout, requested_at, now);
        self.open = Some(OpenSession { connection: ConnectionState::Connected, liveness });
        self.max_ttl = timeout / 2;
        self.open_error = None;
    }

    pub fn handle_open_failure(&mut self, error: ZooKeeperError) {
        self.open_error = Some(error);
    }

    pub fn handle_expired(&mut self) {
        self.open = None;
        self.failure = None;
    }

    pub fn handle_heartbeat_response(&mut self, sent_at: Instant, now: Instant) {
        let session = self.open.as_mut().expect("responses arrive only while a session is open");
        session.liveness.handle_heartbeat_response(sent_at, now);
    }

    pub fn mark_suspended(&mut self) {
        self.set_connection_state(ConnectionState::Suspended);
    }

    pub fn mark_connected(&mut self) {
        self.set_connection_state(ConnectionState::Connected);
    }

    fn set_connection_state(&mut self, state: ConnectionState) {
        if let Some(session) = self.open.as_mut().filter(|session| session.connection != state) {
            tracing::debug!(?state, "connection state changed");
            session.connection = state;
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_connected(&self) -> bool {
        self.open.as_ref().is_some_and(|session| session.connection == ConnectionState::Connected)
    }

    /// Whether the session can't expire before `time`. A lease may only be valid until such a time.
    pub fn is_alive_until(&self, time: Instant) -> bool {
        self.open.as_ref().is_some_and(|session| session.liveness.is_alive_until(time))
    }

    /// Whether a lease with the maximum ttl can be granted at `now`.
    pub fn is_ready(&self, now: Instant) -> bool {
        self.is_connected() && self.is_alive_until(now + self.max_ttl) && self.failure.is_none()
    }

    /// Whether the next batch must start with a heartbeat, either on schedule or as a barrier.
    pub fn needs_heartbeat(&self, now: Instant) -> bool {
        self.open.as_ref().is_some_and(|session| {
            session.connection == ConnectionState::Suspended || now >= session.liveness.next_heartbeat_at()
        })
    }

    /// Validates a request's `ttl`, and applies the default.
    pub fn resolve_ttl(&self, requested: Option<Duration>) -> Result<Duration, RequestError> {
        match requested.unwrap_or(self.max_ttl) {
            Duration::ZERO => Err(RequestError::invalid("ttl", "is zero; leave it unset for the maximum")),
            ttl if ttl > self.max_ttl => Err(errors::ttl_too_long(ttl, self.max_ttl)),
            ttl => Ok(ttl),
        }
    }

    /// Whether ZooKeeper rejected the credentials in the last attempt to open a session.
    pub fn is_denied(&self) -> bool {
        self.open_error.as_ref().is_some_and(|error| error.kind == ErrorKind::Denied)
    }

    /// The last error in the current series of failed requests.
    pub fn get_request_failure(&self) -> Option<&ZooKeeperError> {
        self.failure.as_ref().map(|failure| &failure.error)
    }

    /// The error for a caller whose request can't be served because of ZooKeeper.
    pub fn build_error(&self) -> RequestError {
        let error = self.open_error.as_ref().or(self.get_request_failure());
        error.cloned().map_or_else(errors::zookeeper_unavailable, RequestError::from)
    }

    pub fn handle_request_failure(&mut self, error: ZooKeeperError, batch_sent_at: Instant, now: Instant) {
        // At most one heartbeat interval, so that the backoff alone never prevents a renewal.
        let max_delay = MAX_RETRY_DELAY.min(self.max_ttl / 5);
        let (backoff, retry_at) = match self.failure.take() {
            // The requests of one batch count as one attempt.
            Some(failure) if failure.retry_at > batch_sent_at => (failure.backoff, failure.retry_at),
            previous => {
                let mut backoff =
                    previous.map_or(Backoff::new(INITIAL_RETRY_DELAY, max_delay), |failure| failure.backoff);
                let retry_at = now + backoff.take_delay();
                (backoff, retry_at)
            }
        };
        let expires_at = retry_at.max(now) + max_delay;
        self.failure = Some(RequestFailure { error, backoff, retry_at, expires_at });
    }

    /// Returns whether the backoff allows the next batch. No request may be in flight.
    pub fn poll_backoff(&mut self, now: Instant) -> bool {
        self.failure.take_if(|failure| failure.expires_at <= now);
        self.failure.as_ref().is_none_or(|failure| failure.retry_at <= now)
    }

    /// The time of the next retry or heartbeat. No request may be in flight.
    pub fn get_next_deadline(&self, batch_sent_at: Instant) -> Option<Instant> {
        let heartbeat_at = self.open.as_ref()?.liveness.next_heartbeat_at();
        Some(match &self.failure {
            Some(failure) if failure.retry_at > batch_sent_at => failure.retry_at,
            Some(failure) => failure.expires_at.min(heartbeat_at),
            None => heartbeat_at,
        })
    }
}
