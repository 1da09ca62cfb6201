//! Makes every gRPC error readable: it has a `lockusher-reason` trailer, and fits clients' metadata limit.

use futures_util::TryFutureExt;
use http::{HeaderMap, HeaderValue, Response};
use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower::service_fn;

use crate::{
    model::{
        limits::MAX_STATUS_BYTES,
        status::{REASON_TRAILER, get_code_name},
    },
    server::{
        call::{Call, CallService, Protocol, ResponseBody},
        trailers::{on_trailers, parse_code},
    },
};

/// The protobuf tags and lengths around one key and its value.
const DETAIL_OVERHEAD_BYTES: usize = 9;

pub fn finalize_statuses<B: ResponseBody>(
    mut inner: impl CallService<Response = Response<B>>,
) -> impl CallService<Response = Response<impl ResponseBody>> {
    service_fn(move |call: Call| {
        let protocol = call.protocol;
        inner.call(call).map_ok(move |response| {
            on_trailers(response, move |trailers| finalize_status(trailers, protocol))
        })
    })
}

fn finalize_status(trailers: &mut HeaderMap, protocol: Protocol) {
    let code = parse_code(trailers);
    if code == Code::Ok {
        return;
    }
    // An error from tonic or the health service has no reason of its own.
    trailers.entry(REASON_TRAILER).or_insert_with(|| HeaderValue::from_static(get_code_name(code)));
    if protocol == Protocol::Grpc
        && trailers.values().map(HeaderValue::len).sum::<usize>() > MAX_STATUS_BYTES
        && let Some(status) = Status::from_header_map(trailers)
    {
        truncate_status(&status).add_header(trailers).expect("tonic escapes a status to fit a header");
    }
}

/// Keeps both ends of the message, and the shortest details. The message is sent twice, and percent-encoding can
/// triple its length.
fn truncate_status(status: &Status) -> Status {
    let (text, kept_bytes) = (status.message(), MAX_STATUS_BYTES / 16);
    let message = match text.len().checked_sub(kept_bytes).filter(|&tail_start| tail_start > kept_bytes) {
        Some(tail_start) => {
            let (head, tail) = (text.floor_char_boundary(kept_bytes), text.ceil_char_boundary(tail_start));
            format!("{}...{}", &text[..head], &text[tail..])
        }
        None => text.into(),
    };
    let Some(mut info) = status.get_details_error_info() else { return Status::new(status.code(), message) };
    let mut details = Vec::from_iter(info.metadata.drain());
    details.sort_by_key(|(key, value)| key.len() + value.len());
    let mut total_bytes = 0;
    info.metadata.extend(details.into_iter().take_while(|(key, value)| {
        total_bytes += key.len() + value.len() + DETAIL_OVERHEAD_BYTES;
        total_bytes <= MAX_STATUS_BYTES / 4
    }));
    Status::with_error_details_vec(status.code(), message, [info.into()])
}
