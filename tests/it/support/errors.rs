//! Assertions on error responses, as a client decodes them.

use std::{collections::HashMap, fmt::Debug};

use lockusher::model::Reason;
use tonic::{Code, Status};
use tonic_types::StatusExt;

#[derive(Debug)]
pub struct ErrorResponse {
    pub code: Code,
    pub message: String,
    pub details: HashMap<String, String>,
}

impl ErrorResponse {
    #[track_caller]
    pub fn assert_mentions(self, text: &str) -> Self {
        assert!(self.message.contains(text), "{text:?} is not in {:?}", self.message);
        self
    }
}

/// Asserts that a call failed with the reason `expected`.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T, Status>, expected: Reason) -> ErrorResponse {
    let status = match result {
        Ok(response) => panic!("expected {expected:?}, but the call succeeded: {response:?}"),
        Err(status) => status,
    };
    assert_eq!(get_reason(&status), Some(expected), "{status}");
    let details = status.get_details_error_info().unwrap().metadata;
    ErrorResponse { code: status.code(), message: status.message().into(), details }
}

/// Returns `None` for a status with no `ErrorInfo` reason, such as a transport error.
pub fn get_reason(status: &Status) -> Option<Reason> {
    lockusher::model::status::parse_request_error(status).map(|error| error.reason)
}
