//! Rejects new calls during a drain, except `Release`, which lets the drain finish, and health and reflection.

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use crate::{
    model::RequestError,
    server::call::{Call, CallService, GrpcResponse},
};

pub fn reject_while_draining(
    mut inner: impl CallService<Response = GrpcResponse>,
    draining: &'static CancellationToken,
) -> impl CallService<Response = GrpcResponse> {
    service_fn(move |call: Call| {
        if draining.is_cancelled() && call.method.is_some_and(|method| method.name != "Release") {
            call.reject(RequestError::shutting_down()).left_future()
        } else {
            inner.call(call).right_future()
        }
    })
}
