//! One error variant for each reason, and the decoding of gRPC statuses.

use std::{collections::BTreeMap, error::Error as _, fmt};

use tonic::Status;

use super::connector::{ConnectError, find_connect_error};
use crate::model::{
    Reason, RequestError,
    status::{REASON_TRAILER, get_code_name, parse_request_error},
};

/// The content of every [`Error`] variant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorInfo {
    /// The cause and the remedy.
    pub message: String,
    /// Machine-readable values, such as `remaining`. `docs/api.md` lists those of each reason.
    pub details: BTreeMap<String, String>,
    /// The failed write's idempotency key: its `refund_id` or `update_id` if it has one.
    pub request_id: Option<String>,
}

macro_rules! define_error {
    ($($(#[$doc:meta])* $reason:ident,)*) => {
        /// A failed call, after any retries.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Error {
            $($(#[$doc])* $reason(ErrorInfo),)*
            /// A read or a lock request got no response from the sidecar.
            SidecarUnavailable(ErrorInfo),
            /// The sidecar sent a reason that has no variant in this version. The message starts with it.
            Other(ErrorInfo),
        }

        impl Error {
            fn new(reason: Reason, info: ErrorInfo) -> Self {
                match reason {
                    $(Reason::$reason => Self::$reason(info),)*
                }
            }

            /// Returns `None` for [`Error::SidecarUnavailable`] and [`Error::Other`].
            pub fn reason(&self) -> Option<Reason> {
                match self {
                    $(Self::$reason(_) => Some(Reason::$reason),)*
                    Self::SidecarUnavailable(_) | Self::Other(_) => None,
                }
            }

            /// Returns the content of any variant.
            pub fn info(&self) -> &ErrorInfo {
                let ($(Self::$reason(info))|* | Self::SidecarUnavailable(info) | Self::Other(info)) = self;
                info
            }

            pub(super) fn info_mut(&mut self) -> &mut ErrorInfo {
                let ($(Self::$reason(info))|* | Self::SidecarUnavailable(info) | Self::Other(info)) = self;
                info
            }
        }
    };
}

define_error! {
    /// `wait` elapsed.
    LockBusy,
    /// The lease has ended or is about to. Stop the guarded work.
    LeaseLost,
    /// The semaphore is in use with a different `permits`.
    PermitsMismatch,
    /// No holder has the fencing token.
    NoSuchHolder,
    /// The holder is not a lockusher sidecar.
    ForeignHolder,
    /// The lock is in use by a recipe that ignores this sidecar's znodes.
    IncompatibleRecipe,
    /// ZooKeeper's transaction ids no longer fit a fencing token.
    TokensExhausted,
    /// ZooKeeper can't serve the call.
    ZookeeperUnavailable,
    /// ZooKeeper denied the sidecar access.
    ZookeeperDenied,
    /// The detail `field` names the invalid field.
    InvalidArgument,
    /// The sidecar or the sale log is full.
    LimitReached,
    /// The sidecar is draining.
    ShuttingDown,
    /// The bearer token is missing or wrong.
    Unauthenticated,
    /// `expected` did not match.
    StockChanged,
    /// Too few units remain. Nothing was taken.
    InsufficientStock,
    /// The request id was refunded or cancelled, or it expired.
    SaleCancelled,
    /// The item does not exist.
    UnknownStock,
    /// The item exists: give `expected` or `overwrite`.
    StockExists,
    /// The request id belongs to a different request.
    RequestIdReused,
    /// No reservation has the request id.
    UnknownReservation,
    /// A partial refund names no recorded sale.
    UnknownSale,
    /// `items` has more than is reserved or refundable.
    QuantityExceeded,
    /// The reservation is already a sale.
    ReservationConfirmed,
    /// The buyer's limit would be exceeded. Nothing was taken.
    BuyerLimitReached,
    /// Units are reserved, so `basis` is required.
    OpenReservations,
    /// The item's value in Redis is not a valid integer.
    StockCorrupt,
    /// Redis lost acknowledged writes, and the item needs a recount.
    StockRolledBack,
    /// The sidecar has no `--redis`.
    StockDisabled,
    /// Redis can't serve the call.
    RedisUnavailable,
    /// A write may have applied. Repeat it with [`ErrorInfo::request_id`].
    OutcomeUnknown,
}

impl Error {
    pub(super) fn sidecar_unavailable(message: impl Into<String>) -> Self {
        Self::SidecarUnavailable(ErrorInfo { message: message.into(), ..Default::default() })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.info().message)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<RequestError> for Error {
    fn from(RequestError { reason, message, details }: RequestError) -> Self {
        Self::new(reason, ErrorInfo { message, details: BTreeMap::from_iter(details), request_id: None })
    }
}

/// Also decodes the errors of the generated clients.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        if let Some(error) = parse_request_error(&status) {
            return error.into();
        }
        if let Some(reason) = status.metadata().get(REASON_TRAILER) {
            let message = format!("{}: {}", reason.to_str().unwrap_or_default(), status.message());
            return Self::Other(ErrorInfo { message, ..Default::default() });
        }
        Self::sidecar_unavailable(match find_connect_error(&status) {
            // Its own message recommends a command-line flag.
            Some(ConnectError::Unreachable { address, cause }) => {
                format!("no sidecar responds at {address}: {cause}")
            }
            Some(error) => error.to_string(),
            None => {
                let cause = std::iter::successors(status.source(), |&cause| cause.source()).last();
                let cause = cause.map_or_else(|| status.message().into(), ToString::to_string);
                format!("the call to the sidecar failed: {cause} ({})", get_code_name(status.code()))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_without_known_reason_is_classified_by_its_trailer() {
        let mut status = Status::failed_precondition("details");
        assert!(matches!(Error::from(status.clone()), Error::SidecarUnavailable(_)));
        status.metadata_mut().insert(REASON_TRAILER, "NEW_REASON".parse().unwrap());
        assert!(matches!(status.into(), Error::Other(info) if info.message == "NEW_REASON: details"));
    }
}
