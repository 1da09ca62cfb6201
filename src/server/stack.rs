//! The tower layers that every call on `--listen` passes through.

use std::error::Error;

use bytes::Bytes;
use http::Response;
use tokio_util::sync::CancellationToken;
use tower::ServiceBuilder;

use super::{
    call::CallService,
    credentials::Credentials,
    layers::{
        admission::admit_calls,
        authentication::require_token,
        drain::reject_while_draining,
        json_guard::{HostPolicy, guard_json_requests},
        json_request::transcode_json_requests,
        json_response::transcode_json_responses,
        limits::enforce_limits,
        metrics::count_calls,
        status::finalize_statuses,
        trace::trace_calls,
    },
    method::MethodTable,
    router::Router,
};
use crate::stock::Stock;

/// The state behind the layers. It lives as long as the process, so a call borrows it with no reference count.
pub struct StackState {
    pub methods: MethodTable,
    pub host_policy: HostPolicy,
    pub credentials: Credentials,
    pub draining: CancellationToken,
    pub stock: Option<Stock>,
    pub router: Router,
}

/// Lists the layers from the outermost to the innermost.
pub fn build_stack(
    state: &'static StackState,
) -> impl CallService<
    Response = Response<impl http_body::Body<Data = Bytes, Error = Box<dyn Error + Send + Sync>> + Send>,
> {
    ServiceBuilder::new()
        // Outermost, so that every other layer handles gRPC responses only.
        .layer_fn(transcode_json_responses)
        // Outside all sources of errors, and outside tracing, which logs the untruncated message.
        .layer_fn(finalize_statuses)
        // Outside the layers that reject calls, so that rejected calls are counted and logged.
        .layer_fn(count_calls)
        .layer_fn(trace_calls)
        // Before authentication, so that a web page learns nothing about the token.
        .layer_fn(|inner| guard_json_requests(inner, &state.methods, state.host_policy))
        // Before the drain, so that only an authenticated client sees the sidecar's state.
        .layer_fn(|inner| require_token(inner, &state.credentials))
        .layer_fn(|inner| reject_while_draining(inner, &state.draining))
        // After all checks on headers, so that a rejected call buffers no body.
        .layer_fn(enforce_limits)
        // After the limits, so that the parser's input is bounded.
        .layer_fn(transcode_json_requests)
        // After transcoding, so that it measures protobuf only.
        .layer_fn(|inner| admit_calls(inner, state.stock.as_ref()))
        .service(&state.router)
}
