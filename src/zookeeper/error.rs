//! Classifies the client's errors, logs them, and converts them to callers' errors.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use zookeeper_client::Error;

use crate::model::{Reason, RequestError};

/// `EPHEMERALONLOCALSESSION`, for which the client has no variant.
pub(super) const EPHEMERAL_ON_LOCAL_SESSION: Error = Error::UnexpectedErrorCode(-120);
/// The minimum interval between two lines of an [`ErrorLog`].
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No connection could be opened, or it was lost. A write may have applied, or may apply later.
    Connection,
    /// The response was an error that does not show whether a write applied.
    OutcomeUnknown,
    /// The server rejected the request, and applied none of it.
    Rejected,
    /// Like `Rejected`, because of the credentials or an ACL.
    Denied,
}

/// The failure of a whole request, or of an attempt to open a session.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ZooKeeperError {
    pub kind: ErrorKind,
    pub message: String,
}

impl ZooKeeperError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Whether the request is known to have had no effect.
    pub fn is_definite(&self) -> bool {
        matches!(self.kind, ErrorKind::Rejected | ErrorKind::Denied)
    }
}

impl From<Error> for ZooKeeperError {
    fn from(error: Error) -> Self {
        use Error::*;
        let (kind, remedy) = match error {
            // `Custom` wraps I/O errors and the connection timeout.
            ConnectionLoss | Custom(_) | NoHosts | Timeout | ClientClosed => {
                return Self::new(ErrorKind::Connection, error.to_string());
            }
            UnexpectedErrorCode(_) if error == EPHEMERAL_ON_LOCAL_SESSION => {
                let message = "the server returned EphemeralOnLocalSession (-120); locks need ephemeral \
                    znodes, so set localSessionsUpgradingEnabled=true, or localSessionsEnabled=false";
                return Self::new(ErrorKind::Rejected, message);
            }
            NoAuth => (ErrorKind::Denied, "; check the znode's ACL and --zk-credentials-file"),
            AuthFailed => (ErrorKind::Denied, "; check --zk-credentials-file and --zk-auth"),
            Unimplemented => (ErrorKind::Rejected, "; lockusher needs ZooKeeper 3.6 or later"),
            BadArguments(_)
            | BadVersion
            | InvalidAcl
            | NoChildrenForEphemerals
            | NodeExists
            | NoNode
            | NotEmpty
            | NotReadOnly
            | QuotaExceeded
            | Throttled => (ErrorKind::Rejected, ""),
            // A server can return `MarshallingError`, for example, after it has committed the write.
            _ => (ErrorKind::OutcomeUnknown, ""),
        };
        Self::new(kind, format!("the server returned \"{error}\"{remedy}"))
    }
}

impl From<ZooKeeperError> for RequestError {
    fn from(error: ZooKeeperError) -> Self {
        let (reason, summary) = match error.kind {
            ErrorKind::Connection => (Reason::ZookeeperUnavailable, "ZooKeeper is unreachable"),
            ErrorKind::Denied => (Reason::ZookeeperDenied, "ZooKeeper denied access"),
            ErrorKind::OutcomeUnknown | ErrorKind::Rejected => {
                (Reason::ZookeeperUnavailable, "a ZooKeeper request failed")
            }
        };
        Self::new(reason, format!("{summary}: {error}"))
    }
}

/// Logs failed requests, at most one in each [`LOG_INTERVAL`].
#[derive(Default)]
pub(super) struct ErrorLog(Mutex<ErrorLogState>);

#[derive(Default)]
struct ErrorLogState {
    logged_at: Option<Instant>,
    suppressed_count: u64,
}

impl ErrorLog {
    pub fn record_error(&self, request: &str, error: &str) {
        let mut state = self.0.lock().expect("no holder of the mutex panics");
        if state.logged_at.is_some_and(|logged_at| logged_at.elapsed() < LOG_INTERVAL) {
            state.suppressed_count += 1;
        } else {
            let suppressed_count = std::mem::take(&mut state.suppressed_count);
            state.logged_at = Some(Instant::now());
            tracing::warn!(request, error, suppressed_count, "a ZooKeeper request failed");
        }
    }
}
