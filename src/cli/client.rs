//! The connection flags, timeout and error output of the commands that call a sidecar.

use std::{error::Error, time::Duration};

use anyhow::anyhow;
use tonic::{Response, Status};

use super::output;
use crate::{
    client::{ConnectError, Connection, Connector},
    model::status::{JsonError, get_code_name, parse_request_error},
    telemetry::escape_control_characters,
};

/// Added to a request's `wait`, so that a command does not hang on an unresponsive sidecar.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Client {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    connector: Connector,
}

/// An error in JSON form, which is printed without a prefix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct JsonFormattedError(pub String);

impl Client {
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        self.connector.connect().await.map_err(|error| {
            if self.json { self.build_error(&Status::unavailable(error.to_string())) } else { error.into() }
        })
    }

    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> anyhow::Result<T> {
        call_with_timeout(RESPONSE_TIMEOUT, call).await.map_err(|status| self.build_error(&status))
    }

    pub fn build_error(&self, status: &Status) -> anyhow::Error {
        if self.json {
            JsonFormattedError(output::format_json(&JsonError::from(status))).into()
        } else {
            anyhow!(describe_status(status))
        }
    }
}

pub async fn call_with_timeout<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    match tokio::time::timeout(timeout, call).await {
        Ok(response) => response.map(Response::into_inner),
        Err(_) => Err(Status::deadline_exceeded("the sidecar did not respond before the timeout")),
    }
}

/// Returns a one-line message for `status`, with a hint if the error did not come from a sidecar.
pub fn describe_status(status: &Status) -> String {
    if let Some(error) = parse_request_error(status) {
        return format!("{} ({})", escape_control_characters(&error.message), <&str>::from(error.reason));
    }
    let cause = std::iter::successors(status.source(), |&cause| cause.source()).last();
    if let Some(connect_error) = cause.and_then(|cause| cause.downcast_ref::<ConnectError>()) {
        return connect_error.to_string();
    }
    format!(
        "the call failed: {} ({}). Check that --address is a running sidecar's --listen address, and whether \
         it needs --tls-ca or --client-cert",
        escape_control_characters(&cause.map_or_else(|| status.message().into(), ToString::to_string)),
        get_code_name(status.code())
    )
}
