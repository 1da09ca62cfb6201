//! Emits a log line and a span for each call.

use futures_util::TryFutureExt;
use http::Response;
use tonic::Status;
use tower::service_fn;

use crate::{
    server::{
        call::{Call, CallService, ResponseBody},
        trailers::{on_trailers, parse_code},
    },
    telemetry::CallRecord,
};

pub fn trace_calls<B: ResponseBody>(
    mut inner: impl CallService<Response = Response<B>>,
) -> impl CallService<Response = Response<impl ResponseBody>> {
    service_fn(move |call: Call| {
        let record = call.method.map(|method| CallRecord::start(&method.path, call.request.headers()));
        inner.call(call).map_ok(|response| {
            on_trailers(response, |trailers| {
                let Some(record) = record else { return };
                record.finish(parse_code(trailers), || {
                    Status::from_header_map(trailers).map_or_default(|status| status.message().into())
                });
            })
        })
    })
}
