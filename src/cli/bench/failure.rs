//! The error type of a benchmark step.

use std::fmt::Display;

use tonic::Status;

/// The reason that a step is not counted as an operation.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A call failed. The failure is counted and the run continues.
    #[error("{0}")]
    Call(String),
    /// A response violates a guarantee. The run stops.
    #[error("{0}")]
    Check(String),
}

impl Failure {
    pub fn call(cause: impl Display) -> Self {
        Self::Call(cause.to_string())
    }

    /// Returns [`Failure::Check`] with `message` if `condition` is false.
    pub fn ensure(condition: bool, message: impl Display) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(Self::Check(message.to_string())) }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Call(format!("{:?}: {}", status.code(), status.message()))
    }
}
