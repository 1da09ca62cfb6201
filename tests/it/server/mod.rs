//! The sidecar's ports, on the real binary.

mod access;
mod compression;
mod drain;
mod errors;
mod fields;
mod health;
mod hold;
mod json;
mod listeners;
mod stock_telemetry;
mod telemetry;

use lockusher::proto::{HoldRequest, HoldResponse, lock_service_client::LockServiceClient};
use serde_json::Value;
use tonic::{Streaming, transport::Channel};

use crate::support::{build_program_command, run};

const ACQUIRE: &str = "/lockusher.v1.LockService/Acquire";

/// Returns the HTTP status and the JSON body.
async fn run_curl(args: &[&str]) -> (u16, Value) {
    let mut curl = build_program_command("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*", "--write-out", "%{http_code}"]).args(args);
    let output = run(curl).await.expect_success();
    let (body, status) = output.split_at(output.len() - 3);
    (status.parse().unwrap(), serde_json::from_str(body).unwrap())
}

/// Starts a `Hold`, and does not wait for its grant.
async fn start_hold(channel: Channel, name: &str) -> Streaming<HoldResponse> {
    let request = HoldRequest { name: name.into(), ..Default::default() };
    LockServiceClient::new(channel).hold(request).await.unwrap().into_inner()
}

/// Reads a stream to its end.
async fn read_to_end<T>(mut stream: Streaming<T>) -> Result<(), tonic::Status> {
    crate::support::with_timeout("the stream to end", async {
        while stream.message().await?.is_some() {}
        Ok(())
    })
    .await
}
