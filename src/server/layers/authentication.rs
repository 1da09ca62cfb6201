//! Requires a bearer token when `--token-file` is set.

use futures_util::FutureExt;
use tower::service_fn;

use crate::server::{
    call::{Call, CallService, GrpcResponse},
    credentials::Credentials,
};

/// Kubernetes' gRPC probes can't send a token.
const HEALTH_PATH_PREFIX: &str = "/grpc.health.v1.Health/";

pub fn require_token(
    mut inner: impl CallService<Response = GrpcResponse>,
    credentials: &'static Credentials,
) -> impl CallService<Response = GrpcResponse> {
    service_fn(move |call: Call| match credentials.check_token(call.request.headers()) {
        Err(error) if !call.request.uri().path().starts_with(HEALTH_PATH_PREFIX) => {
            call.reject(error).left_future()
        }
        _ => inner.call(call).right_future(),
    })
}
