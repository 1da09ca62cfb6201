//! The errors that a call returns to its client.

use std::fmt::Display;

/// The `reason` of an error's `google.rpc.ErrorInfo`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::EnumString, strum::VariantArray,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    LockBusy,
    LeaseLost,
    PermitsMismatch,
    NoSuchHolder,
    ForeignHolder,
    IncompatibleRecipe,
    TokensExhausted,
    ZookeeperUnavailable,
    ZookeeperDenied,

    InvalidArgument,
    LimitReached,
    ShuttingDown,
    Unauthenticated,

    StockChanged,
    InsufficientStock,
    SaleCancelled,
    UnknownStock,
    StockExists,
    RequestIdReused,
    UnknownReservation,
    UnknownSale,
    QuantityExceeded,
    ReservationConfirmed,
    BuyerLimitReached,
    OpenReservations,
    StockCorrupt,
    StockRolledBack,
    StockDisabled,
    RedisUnavailable,
    OutcomeUnknown,
}

/// A failed call. The message names the cause and the remedy. It quotes a client's text with `{:?}`, which
/// escapes control characters, and never contains a lease id or another secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    pub reason: Reason,
    pub message: String,
    /// Machine-readable values: the `metadata` of the `ErrorInfo`.
    pub details: Vec<(String, String)>,
}

impl RequestError {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), details: Vec::new() }
    }

    /// Adds an entry to `details`.
    pub fn with(mut self, key: impl Into<String>, value: impl Display) -> Self {
        self.details.push((key.into(), value.to_string()));
        self
    }

    /// Returns an `INVALID_ARGUMENT` error whose message is `field` followed by `problem`.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(Reason::InvalidArgument, format!("{field} {problem}")).with("field", field)
    }

    pub fn shutting_down() -> Self {
        Self::new(Reason::ShuttingDown, "the sidecar is shutting down; retry the call after it restarts")
    }
}
