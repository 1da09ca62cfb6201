//! Counts and times calls by method, and errors by reason.

use futures_util::TryFutureExt;
use http::{HeaderMap, Response};
use tonic::Code;
use tower::service_fn;

use crate::{
    model::status::REASON_TRAILER,
    server::{
        call::{Call, CallService, ResponseBody},
        trailers::{on_trailers, parse_code},
    },
    telemetry::{HistogramTimer, METRICS},
};

pub fn count_calls<B: ResponseBody>(
    mut inner: impl CallService<Response = Response<B>>,
) -> impl CallService<Response = Response<impl ResponseBody>> {
    service_fn(move |call: Call| {
        if let Some(method) = call.method {
            method.call_counter.inc();
        }
        let timer =
            call.method.and_then(|method| method.duration_histogram.as_ref()).map(HistogramTimer::start);
        inner.call(call).map_ok(|response| {
            drop(timer);
            on_trailers(response, count_error)
        })
    })
}

fn count_error(trailers: &mut HeaderMap) {
    if parse_code(trailers) != Code::Ok
        && let Some(reason) = trailers.get(REASON_TRAILER).and_then(|value| value.to_str().ok()?.parse().ok())
    {
        METRICS.count_error(reason);
    }
}
