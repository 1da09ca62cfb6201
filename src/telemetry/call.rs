//! The log line and the span of one call.

use std::time::Instant;

use http::HeaderMap;
use opentelemetry::{
    KeyValue,
    trace::{Span as _, Status, TraceContextExt, TraceId},
};
use opentelemetry_sdk::trace::Span;
use tonic::Code;
use tracing::Level;

use super::{escape::escape_control_characters, traces};
use crate::model::status::get_code_name;

/// Fits any tracing system's id, and keeps a client from flooding the log.
const MAX_LOGGED_HEADER_BYTES: usize = 512;

/// Reports a call on [`Self::finish`], or as `CANCELLED` on drop. It allocates only for a traced call.
pub struct CallRecord(Option<Box<TracedCall>>);

struct TracedCall {
    method: &'static str,
    received_at: Instant,
    /// The client's `trace` header.
    trace: Option<String>,
    trace_id: TraceId,
    span: Option<Span>,
}

impl CallRecord {
    pub fn start(path: &'static str, headers: &HeaderMap) -> Self {
        let has_trace_header = headers.keys().any(|name| matches!(name.as_str(), "trace" | "traceparent"));
        if !(has_trace_header || traces::is_exporter_running() || tracing::enabled!(Level::DEBUG)) {
            return Self(None);
        }
        let get_header = |name: &str| {
            let bytes = headers.get(name)?.as_bytes();
            Some(escape_control_characters(&String::from_utf8_lossy(
                &bytes[..bytes.len().min(MAX_LOGGED_HEADER_BYTES)],
            )))
        };
        let (method, parent) = (path.trim_start_matches('/'), traces::extract_parent_context(get_header));
        let span = traces::start_span(method, &parent);
        let trace_id = span.as_ref().map_or(parent.span().span_context(), Span::span_context).trace_id();
        Self(Some(Box::new(TracedCall {
            method,
            received_at: Instant::now(),
            trace: get_header("trace"),
            trace_id,
            span,
        })))
    }

    /// `get_error_message` runs only if the call is reported.
    pub fn finish(mut self, code: Code, get_error_message: impl FnOnce() -> String) {
        match self.0.take() {
            Some(call) => call.report(code, &get_error_message()),
            None if is_warning(code) => {
                tracing::warn!(code = get_code_name(code), refusal = get_error_message(), "call");
            }
            None => {}
        }
    }
}

impl Drop for CallRecord {
    fn drop(&mut self) {
        if let Some(call) = self.0.take() {
            call.report(Code::Cancelled, "");
        }
    }
}

impl TracedCall {
    fn report(self, code: Code, error_message: &str) {
        let Self { method, received_at, trace, trace_id, span } = self;
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    method,
                    code = get_code_name(code),
                    elapsed_us = u64::try_from(received_at.elapsed().as_micros()).ok(),
                    refusal = Some(error_message).filter(|text| !text.is_empty()),
                    trace,
                    trace_id = (trace_id != TraceId::INVALID).then(|| trace_id.to_string()),
                    "call"
                )
            };
        }
        if is_warning(code) {
            log!(Level::WARN)
        } else {
            log!(Level::DEBUG)
        }
        if let Some(mut span) = span {
            span.set_attribute(KeyValue::new("rpc.response.status_code", get_code_name(code)));
            span.set_attributes(trace.map(|trace| KeyValue::new("lockusher.trace", trace)));
            if is_warning(code) || code == Code::Unavailable {
                span.set_status(Status::error(error_message.to_owned()));
            }
        }
    }
}

/// Whether an operator must inspect the data. Other errors are normal results, or an outage that is logged once.
fn is_warning(code: Code) -> bool {
    matches!(code, Code::Unknown | Code::DataLoss | Code::Internal)
}
