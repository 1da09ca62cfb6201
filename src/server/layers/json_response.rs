//! Transcodes the gRPC response of a JSON call to JSON, by its method's descriptor.

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full};
use prost_reflect::DynamicMessage;
use tonic::{Code, Status};
use tower::service_fn;

use crate::{
    model::status::{JsonError, REASON_TRAILER},
    server::{
        call::{Call, CallService, Protocol, ResponseBody},
        framing::PREFIX_BYTES,
        json::run_transcoding,
        layers::admission::charge_response,
        method::Method,
    },
};

pub fn transcode_json_responses<B: ResponseBody>(
    mut inner: impl CallService<Response = Response<B>>,
) -> impl CallService<Response = Response<Either<B, Full<Bytes>>>> {
    service_fn(move |call: Call| {
        let (protocol, method) = (call.protocol, call.method);
        let response = inner.call(call);
        match protocol {
            Protocol::Grpc => response.map_ok(|response| response.map(Either::Left)).left_future(),
            // Boxed, so that it adds nothing to the size of a gRPC call's future.
            Protocol::Json => response
                .and_then(move |response| transcode_response(method, response).map(Ok))
                .map_ok(|response| response.map(Either::Right))
                .boxed()
                .right_future(),
        }
    })
}

async fn transcode_response(
    method: Option<&'static Method>,
    response: Response<impl ResponseBody>,
) -> Response<Full<Bytes>> {
    let (head, body) = response.into_parts();
    let body = match body.collect().await {
        Ok(body) => body,
        Err(status) => return build_error_response(get_http_status(status.code()), &status),
    };
    let status = Status::from_header_map(body.trailers().unwrap_or(&head.headers));
    match (method, status.expect("a gRPC response has a status")) {
        (Some(method), status) if status.code() == Code::Ok => {
            let body = body.to_bytes();
            let transcode = run_transcoding(body.len(), move || {
                let message = DynamicMessage::decode(method.get_descriptor().output(), &body[PREFIX_BYTES..]);
                build_response(
                    StatusCode::OK,
                    &message.expect("the generated server encoded this message type"),
                )
            });
            transcode.await
        }
        // An inner layer has chosen the HTTP status.
        (_, status) if head.status != StatusCode::OK => build_error_response(head.status, &status),
        (_, status) => build_error_response(get_http_status(status.code()), &status),
    }
}

fn build_error_response(http_status: StatusCode, status: &Status) -> Response<Full<Bytes>> {
    let mut response = build_response(http_status, &JsonError::from(status));
    let headers = response.headers_mut();
    if let Some(reason) = status.metadata().as_ref().get(REASON_TRAILER) {
        headers.insert(REASON_TRAILER, reason.clone());
    }
    headers.extend(match http_status {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, HeaderValue::from_static("POST"))),
        _ => None,
    });
    response
}

fn build_response(http_status: StatusCode, value: &impl serde::Serialize) -> Response<Full<Bytes>> {
    let mut body = serde_json::to_vec(value).expect("every response has a JSON form");
    body.push(b'\n');
    let mut response = Response::new(charge_response(body.into()).into());
    *response.status_mut() = http_status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Follows the mapping in `google.rpc.Code`.
fn get_http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
