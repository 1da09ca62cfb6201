//! Bounds the size of requests and of connections' buffers.
//!
//! The layer buffers and decompresses a request itself, because tonic's size limit is per service, reserves the
//! declared length up front, and fails with an error that names neither a reason nor a field.

use std::io::Read;

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures_util::FutureExt;
use http::header::CONTENT_ENCODING;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{rt::TokioExecutor, server::conn::auto};
use tower::service_fn;

use crate::{
    model::{
        RequestError,
        limits::{CONNECTION_WINDOW_BYTES, MAX_METADATA_BYTES},
    },
    proto::codec::scan_fields,
    server::{
        call::{Call, CallService, GrpcResponse, Protocol, RequestBody},
        framing::{PREFIX_BYTES, add_prefix, split_prefix},
        method::Method,
    },
};

/// h2 may close the connection, and so end its `Hold` calls, when a header list exceeds this. It is far above
/// [`MAX_METADATA_BYTES`], which fails only the call.
const HTTP2_MAX_HEADER_LIST_BYTES: u32 = 1 << 20;
/// hyper never shrinks an HTTP/1 connection's read buffer, so this bounds the memory of an idle connection. The
/// buffer must hold a request's whole head.
const HTTP1_MAX_BUFFER_BYTES: usize = MAX_METADATA_BYTES;

/// A smaller body is charged only once it is complete.
const MAX_UNCHARGED_BODY_BYTES: usize = 512;
/// Never charged or rejected, because it completes at once.
const HEALTH_CHECK_PATH: &str = "/grpc.health.v1.Health/Check";

/// Sets the sizes of each connection's buffers.
pub fn configure_connection_buffers(builder: &mut auto::Builder<TokioExecutor>) {
    builder.http1().max_buf_size(HTTP1_MAX_BUFFER_BYTES);
    builder
        .http2()
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_header_list_size(HTTP2_MAX_HEADER_LIST_BYTES);
}

pub fn enforce_limits(
    mut inner: impl CallService<RequestBody, Response = GrpcResponse>,
) -> impl CallService<Response = GrpcResponse> {
    service_fn(move |mut call: Call| {
        if let Err(error) = admit_headers(&mut call) {
            return call.reject(error).left_future();
        }
        let Some(method) = call.method else {
            return inner.call(call.map_body(RequestBody::Streaming)).boxed().left_future();
        };
        let mut inner = inner.clone();
        async move {
            let response = match read_request(&mut call, method).await {
                Ok(body) => inner.call(call.map_body(|_| RequestBody::Buffered(body))).left_future(),
                Err(error) => call.reject(error).right_future(),
            };
            response.await
        }
        .right_future()
    })
}

fn admit_headers(call: &mut Call) -> Result<(), RequestError> {
    let headers = call.request.headers();
    let byte_count: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if byte_count > MAX_METADATA_BYTES {
        let problem = format!("is {byte_count} bytes long; the limit is {MAX_METADATA_BYTES}");
        return Err(RequestError::invalid("metadata", problem).with("limit", MAX_METADATA_BYTES));
    }
    if call.method.is_none() && call.request.uri().path() == HEALTH_CHECK_PATH {
        return Ok(());
    }
    call.memory.reserve_for_headers(byte_count)
}

/// Returns the complete, decompressed body of `call`.
async fn read_request(call: &mut Call, method: &Method) -> Result<Bytes, RequestError> {
    let protocol = call.protocol;
    let content_length = call.request.body().size_hint().lower() as usize;
    let mut body = read_chunk(call.request.body_mut()).await?.unwrap_or_default();
    check_body_size(&body, protocol, method)?;
    let mut reserved_bytes = 0;
    let mut reserve_memory = |call: &mut Call, received: &[u8]| {
        let declared_bytes = match (protocol, split_prefix(received)) {
            (Protocol::Grpc, Some((prefix, _))) => PREFIX_BYTES + prefix.message_length,
            _ => content_length.min(method.max_request_bytes),
        };
        let body_bytes = declared_bytes.max(received.len());
        if body_bytes > reserved_bytes.max(MAX_UNCHARGED_BODY_BYTES) {
            reserved_bytes = body_bytes;
            call.memory
                .reserve_for_partial_body(body_bytes, received.get(PREFIX_BYTES..).unwrap_or_default())?;
        }
        Ok::<_, RequestError>(())
    };
    reserve_memory(call, &body)?;
    // A request that arrives in one chunk is not copied.
    if let Some(mut chunk) = read_chunk(call.request.body_mut()).await? {
        let mut buffer = Vec::from(body);
        body = loop {
            buffer.extend_from_slice(&chunk);
            check_body_size(&buffer, protocol, method)?;
            reserve_memory(call, &buffer)?;
            match read_chunk(call.request.body_mut()).await? {
                Some(next_chunk) => chunk = next_chunk,
                None => break buffer.into(),
            }
        };
    }
    decompress_body(body, call, method)
}

async fn read_chunk(body: &mut Incoming) -> Result<Option<Bytes>, RequestError> {
    while let Some(frame) = body.frame().await {
        let frame = frame
            .map_err(|error| RequestError::invalid("request", format_args!("is incomplete: {error}")))?;
        if let Some(chunk) = frame.into_data().ok().filter(|chunk| !chunk.is_empty()) {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// `received` is the part of the body that has arrived. An oversized gRPC request fails on its prefix alone.
fn check_body_size(received: &[u8], protocol: Protocol, method: &Method) -> Result<(), RequestError> {
    let (length, protobuf) = match (protocol, split_prefix(received)) {
        (Protocol::Grpc, Some((prefix, message))) => {
            (prefix.message_length.max(message.len()), (!prefix.is_compressed).then_some(message))
        }
        _ => (received.len(), None),
    };
    if length > method.max_request_bytes { Err(build_size_error(method, protobuf)) } else { Ok(()) }
}

fn decompress_body(body: Bytes, call: &Call, method: &Method) -> Result<Bytes, RequestError> {
    let is_gzip =
        |header_name: &str| call.request.headers().get(header_name).is_some_and(|name| name == "gzip");
    match (call.protocol, split_prefix(&body)) {
        (Protocol::Json, _) if is_gzip(CONTENT_ENCODING.as_str()) => {
            Ok(decompress_gzip(&body, Protocol::Json, method)?.into())
        }
        (Protocol::Json, _) => Ok(body),
        (Protocol::Grpc, Some((prefix, message))) if prefix.message_length == message.len() => {
            // tonic rejects any other encoding, and tells the client which ones it accepts.
            if prefix.is_compressed && is_gzip("grpc-encoding") {
                return Ok(add_prefix(&decompress_gzip(message, Protocol::Grpc, method)?));
            }
            Ok(body)
        }
        (Protocol::Grpc, _) => Err(RequestError::invalid("request", "is not exactly one gRPC message")),
    }
}

/// Stops one byte past the method's limit, whatever the compression ratio.
fn decompress_gzip(compressed: &[u8], protocol: Protocol, method: &Method) -> Result<Vec<u8>, RequestError> {
    let mut output = Vec::new();
    MultiGzDecoder::new(compressed)
        .take(method.max_request_bytes as u64 + 1)
        .read_to_end(&mut output)
        .map_err(|error| RequestError::invalid("request", format_args!("is not valid gzip: {error}")))?;
    if output.len() > method.max_request_bytes {
        return Err(build_size_error(method, (protocol == Protocol::Grpc).then_some(&output)));
    }
    Ok(output)
}

/// Names the oversized field if `protobuf`, the start of the encoded message, shows it.
fn build_size_error(method: &Method, protobuf: Option<&[u8]>) -> RequestError {
    let limit = method.max_request_bytes;
    let oversized_field = scan_fields(protobuf.unwrap_or_default())
        .find(|field| field.length > limit / 2)
        .and_then(|field| Some((method.get_descriptor().input().get_field(field.number)?, field.length)));
    let error = match oversized_field {
        Some((field, length)) => RequestError::invalid(
            field.name(),
            format_args!("is {length} bytes long; the limit for the whole request is {limit}"),
        ),
        None => RequestError::invalid("request", format_args!("is longer than the limit of {limit} bytes")),
    };
    error.with("limit", limit)
}
