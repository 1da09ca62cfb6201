//! Exports spans to an OpenTelemetry collector.

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanKind, Tracer, TracerProvider},
};
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider, Span},
};

static EXPORTER: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// Spans queue in a bounded buffer, and are dropped when the collector can't keep up.
pub fn start_exporter(endpoint: &str) -> Result<(), ExporterBuildError> {
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build()?;
    let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "lockusher".into());
    let resource = Resource::builder().with_service_name(service).build();
    let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
    EXPORTER.get_or_init(|| (provider.clone(), provider.tracer("lockusher")));
    Ok(())
}

/// Sends the spans that are still queued.
pub async fn flush_spans(timeout: Duration) {
    if let Some((provider, _)) = EXPORTER.get() {
        _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(timeout)).await;
    }
}

pub(super) fn is_exporter_running() -> bool {
    EXPORTER.get().is_some()
}

/// Parses the W3C `traceparent` and `tracestate` headers. The context is empty if they are malformed.
pub(super) fn extract_parent_context(get_header: impl Fn(&str) -> Option<String>) -> Context {
    let headers = ["traceparent", "tracestate"].map(|name| Some((name.to_owned(), get_header(name)?)));
    let headers: HashMap<_, _> = headers.into_iter().flatten().collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// `method` is `package.Service/Method`.
pub(super) fn start_span(method: &'static str, parent: &Context) -> Option<Span> {
    let (_, tracer) = EXPORTER.get()?;
    let attributes = [KeyValue::new("rpc.system.name", "grpc"), KeyValue::new("rpc.method", method)];
    let span = tracer.span_builder(method).with_kind(SpanKind::Server).with_attributes(attributes);
    Some(span.start_with_context(tracer, parent))
}
