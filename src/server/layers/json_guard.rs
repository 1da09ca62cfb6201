//! Rejects a non-gRPC request unless it is a JSON call of a unary RPC that no web page could have sent.
//!
//! A page needs a CORS preflight to send `application/json`, and the preflight fails. DNS rebinding avoids the
//! preflight, but leaves the page's own name in `Host`.

use std::net::IpAddr;

use futures_util::FutureExt;
use http::{Method, StatusCode, header, uri::Authority};
use tonic::Status;
use tower::service_fn;

use crate::{
    model::RequestError,
    server::{
        call::{Call, CallService, GrpcResponse, Protocol},
        method::MethodTable,
    },
};

/// The values that a JSON request's `Host` may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostPolicy {
    LoopbackOnly,
    Any,
}

pub fn guard_json_requests(
    mut inner: impl CallService<Response = GrpcResponse>,
    methods: &'static MethodTable,
    host_policy: HostPolicy,
) -> impl CallService<Response = GrpcResponse> {
    service_fn(move |call: Call| {
        if call.protocol == Protocol::Json
            && let Err((http_status, status)) = check_request(&call, methods, host_policy)
        {
            let mut response: GrpcResponse = status.into_http();
            *response.status_mut() = http_status;
            return call.reject_with_response(response).left_future();
        }
        inner.call(call).right_future()
    })
}

fn check_request(
    call: &Call,
    methods: &MethodTable,
    host_policy: HostPolicy,
) -> Result<(), (StatusCode, Status)> {
    if call.method.is_none_or(|method| method.is_streaming) {
        let paths = methods.iter().filter(|method| !method.is_streaming).map(|method| method.path.as_str());
        let message = format!(
            "no JSON call has this path. Streams need gRPC, and /healthz, /readyz and /metrics are on the admin \
             port. POST JSON to one of {}",
            Vec::from_iter(paths).join(", ")
        );
        return Err((StatusCode::NOT_FOUND, Status::unimplemented(message)));
    }
    let request = &call.request;
    let reject =
        |http_status, field, problem| Err((http_status, RequestError::invalid(field, problem).into()));
    let get_header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let get_host = || request.uri().authority().cloned().or_else(|| get_header(header::HOST)?.parse().ok());
    if host_policy == HostPolicy::LoopbackOnly && !get_host().is_some_and(|host| is_loopback(&host)) {
        return reject(StatusCode::FORBIDDEN, "Host", "must be localhost or a loopback address");
    }
    if request.method() != Method::POST {
        let problem = "must be POST, as in curl --json '{...}' URL";
        return reject(StatusCode::METHOD_NOT_ALLOWED, "method", problem);
    }
    let media_type = get_header(header::CONTENT_TYPE).and_then(|value| value.split(';').next());
    if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json")) {
        let problem = "must be application/json (curl --json sets it), or application/grpc on HTTP/2";
        return reject(StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type", problem);
    }
    Ok(())
}

fn is_loopback(authority: &Authority) -> bool {
    let host = authority.host();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
