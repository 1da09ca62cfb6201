//! The admin port: health checks and metrics. It is unauthenticated, so its responses hold no client's text.

use bytes::Bytes;
use http::{Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use strum::VariantArray;

use super::health::HealthChecker;
use crate::{
    admission::{BUDGET, MemoryClass},
    telemetry::METRICS,
};

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn handle_request(health: &HealthChecker, path: &str) -> Response<Full<Bytes>> {
    let (status, media_type, text) = match path {
        "/healthz" => (StatusCode::OK, PLAIN_TEXT, "ok\n".into()),
        "/readyz" => match health.get_unready_causes().join("; ") {
            causes if causes.is_empty() => (StatusCode::OK, PLAIN_TEXT, "ok\n".into()),
            causes => (StatusCode::SERVICE_UNAVAILABLE, PLAIN_TEXT, causes + "\n"),
        },
        "/metrics" => (StatusCode::OK, OPEN_METRICS, render_metrics(health)),
        _ => (
            StatusCode::NOT_FOUND,
            PLAIN_TEXT,
            "the admin port serves /healthz, /readyz and /metrics\n".into(),
        ),
    };
    let response = Response::builder().status(status).header(CONTENT_TYPE, media_type);
    response.body(text.into()).expect("the header is a constant")
}

/// Sets the gauges at scrape time, which keeps them off the path of calls.
fn render_metrics(health: &HealthChecker) -> String {
    let locks = health.locks.get_status();
    METRICS.waiters.set(locks.waiter_count as i64);
    METRICS.leases.set(locks.lease_count as i64);
    METRICS.places.set(locks.entry_count as i64);
    METRICS.zookeeper_ready.set(locks.is_ready.into());
    METRICS.redis_ready.set(health.is_redis_ready().unwrap_or(true).into());
    METRICS.memory_limit_bytes.set(BUDGET.get_limit().try_into().unwrap_or(i64::MAX));
    for &class in MemoryClass::VARIANTS {
        let gauge = METRICS.memory_reserved_bytes.get_or_create(&[("class", class.into())]);
        gauge.set(BUDGET.get_used_bytes(class) as i64);
    }
    METRICS.render()
}
