//! Parses the fields and headers that several RPCs share.

use std::time::{Duration, Instant};

use humantime::format_duration;
use tonic::metadata::MetadataMap;

use crate::model::{Reason, RequestError, limits};

/// A wait ends this long before the call's deadline, or a tenth of the timeout before it if that is less, so
/// that the response arrives in time.
const DEADLINE_MARGIN: Duration = Duration::from_millis(100);

/// Returns a duration from zero to `max`, or `None` if the field is unset.
pub fn parse_duration(
    field: &str,
    value: Option<prost_types::Duration>,
    max: Duration,
) -> Result<Option<Duration>, RequestError> {
    let Some(value) = value else { return Ok(None) };
    let (Ok(seconds), Ok(nanos)) = (u64::try_from(value.seconds), u32::try_from(value.nanos)) else {
        return Err(RequestError::invalid(field, "is negative; give zero or more"));
    };
    if nanos >= 1_000_000_000 {
        return Err(RequestError::invalid(field, format_args!("has {nanos} nanos; the limit is 999999999")));
    }
    let duration = Duration::new(seconds, nanos);
    if duration > max {
        let limit = format_duration(max);
        let problem = format!("is {}; the limit is {limit}", format_duration(duration));
        return Err(RequestError::invalid(field, problem).with("limit", limit));
    }
    Ok(Some(duration))
}

/// Parses the `wait` of a unary request.
pub fn parse_wait(value: Option<prost_types::Duration>) -> Result<Duration, RequestError> {
    Ok(parse_duration("wait", value, limits::MAX_WAIT)?.unwrap_or(limits::DEFAULT_WAIT))
}

/// Returns the error for a `field` whose value does not have the format of a lease id.
pub fn build_unknown_lease_error(field: &str) -> RequestError {
    RequestError::new(Reason::LeaseLost, format!("{field} names no lease of this sidecar; stop the work"))
}

/// Returns the call's gRPC deadline less [`DEADLINE_MARGIN`], or `None` if it has no deadline.
pub fn get_response_deadline(metadata: &MetadataMap, received_at: Instant) -> Option<Instant> {
    let timeout = parse_grpc_timeout(metadata.get("grpc-timeout")?.to_str().ok()?)?;
    received_at.checked_add(timeout - DEADLINE_MARGIN.min(timeout / 10))
}

fn parse_grpc_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn out_of_range_duration_is_rejected_with_field_name() {
        for (seconds, nanos) in [(-1, 0), (0, -1), (1, -1), (0, i32::MAX), (86_400, 1), (i64::MAX, 0)] {
            let error = parse_wait(Some(prost_types::Duration { seconds, nanos })).unwrap_err();
            assert_eq!(error.reason, Reason::InvalidArgument);
            assert!(error.message.starts_with("wait "), "{error}");
        }
        assert_eq!(parse_wait(None), Ok(limits::DEFAULT_WAIT));
        assert_eq!(parse_wait(Some(Default::default())), Ok(Duration::ZERO));
    }

    #[test]
    fn response_deadline_precedes_grpc_deadline_by_margin() {
        let now = Instant::now();
        let get_remaining_millis = |header: &str| {
            let mut metadata = MetadataMap::new();
            metadata.insert("grpc-timeout", header.parse().unwrap());
            get_response_deadline(&metadata, now).map(|deadline| (deadline - now).as_millis())
        };
        assert_eq!(get_remaining_millis("5S"), Some(4900));
        assert_eq!(get_remaining_millis("200000u"), Some(180));
        assert_eq!(
            [get_remaining_millis(""), get_remaining_millis("S"), get_remaining_millis("5x")],
            [None; 3]
        );
    }
}
