//! Conversions between [`RequestError`], gRPC statuses and the JSON form of an error.

use std::collections::HashMap;

use tonic::{Code, Status, metadata::MetadataValue};
use tonic_types::{ErrorDetails, StatusExt};

use super::error::{Reason, RequestError};

/// The `domain` of every `google.rpc.ErrorInfo`.
const ERROR_DOMAIN: &str = "lockusher";

/// Repeats an error's reason as plain text, for clients that can't decode `google.rpc.ErrorInfo`.
pub const REASON_TRAILER: &str = "lockusher-reason";

pub fn get_status_code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        LockBusy | LeaseLost | StockChanged => Code::Aborted,
        PermitsMismatch | ForeignHolder | InsufficientStock | SaleCancelled => Code::FailedPrecondition,
        ReservationConfirmed | BuyerLimitReached | StockDisabled => Code::FailedPrecondition,
        IncompatibleRecipe | OpenReservations | QuantityExceeded => Code::FailedPrecondition,
        NoSuchHolder | UnknownStock | UnknownReservation | UnknownSale => Code::NotFound,
        StockExists | RequestIdReused => Code::AlreadyExists,
        InvalidArgument => Code::InvalidArgument,
        LimitReached | TokensExhausted => Code::ResourceExhausted,
        StockCorrupt | StockRolledBack => Code::DataLoss,
        ZookeeperUnavailable | RedisUnavailable | ShuttingDown => Code::Unavailable,
        ZookeeperDenied => Code::PermissionDenied,
        Unauthenticated => Code::Unauthenticated,
        OutcomeUnknown => Code::Unknown,
    }
}

/// Returns the name that the gRPC specification gives `code`.
pub fn get_code_name(code: Code) -> &'static str {
    #[rustfmt::skip]
    const NAMES: [&str; 17] = [
        "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
        "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE",
        "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
    ];
    NAMES[code as usize]
}

impl From<RequestError> for Status {
    fn from(RequestError { reason, message, details }: RequestError) -> Self {
        let reason_name: &str = reason.into();
        let info = ErrorDetails::with_error_info(reason_name, ERROR_DOMAIN, HashMap::from_iter(details));
        let mut status = Self::with_error_details(get_status_code(reason), message, info);
        status.metadata_mut().insert(REASON_TRAILER, MetadataValue::from_static(reason_name));
        status
    }
}

/// Returns the sidecar's error in `status`, with its details sorted by key. Returns `None` for any other
/// failure, such as a broken connection.
pub fn parse_request_error(status: &Status) -> Option<RequestError> {
    let info = status.get_details_error_info().filter(|info| info.domain == ERROR_DOMAIN)?;
    let mut details = Vec::from_iter(info.metadata);
    details.sort();
    Some(RequestError { reason: info.reason.parse().ok()?, message: status.message().into(), details })
}

/// The JSON form of a failed call, in HTTP responses and in the output of `--json`.
#[cfg(feature = "server")]
#[derive(serde::Serialize)]
pub struct JsonError<'a> {
    code: &'a str,
    reason: &'a str,
    message: &'a str,
    metadata: std::collections::BTreeMap<String, String>,
}

#[cfg(feature = "server")]
impl<'a> From<&'a Status> for JsonError<'a> {
    fn from(status: &'a Status) -> Self {
        let (code, error) = (get_code_name(status.code()), parse_request_error(status));
        let reason = error.as_ref().map_or(code, |error| error.reason.into());
        let metadata = error.into_iter().flat_map(|error| error.details).collect();
        Self { code, reason, message: status.message(), metadata }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_error_round_trips_through_status() {
        let error =
            RequestError::new(Reason::InsufficientStock, "too few").with("quantity", 3).with("remaining", 0);
        let status = Status::from(error.clone());
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert_eq!(parse_request_error(&status), Some(error));
        assert_eq!(parse_request_error(&Status::unavailable("connection reset")), None);
    }
}
