use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use lockusher::proto::AcquireRequest;
use serde_json::Value;
use tokio::{net::TcpListener, sync::mpsc};
use tonic::{Request, metadata::MetadataValue};

use crate::support::*;

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn build_traced_request(name: &str, trace: &[u8]) -> Request<AcquireRequest> {
    let mut request =
        Request::new(AcquireRequest { name: name.into(), wait: millis(0), ..Default::default() });
    let parent = format!("00-{TRACE_ID}-00f067aa0ba902b7-01");
    request.metadata_mut().insert("traceparent", parent.parse().unwrap());
    request.metadata_mut().insert("trace", MetadataValue::try_from(trace).unwrap());
    request
}

#[tokio::test]
async fn calls_are_counted_and_not_logged_by_default() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().env("RUST_LOG", "").start().await;
    sidecar.locks().acquire(build_traced_request("private-name", b"order-17")).await.unwrap();
    assert_error(sidecar.try_acquire("private-name").await, Reason::LockBusy);
    for (series, expected) in [
        (r#"lockusher_calls_total{method="Acquire"}"#, 2.0),
        (r#"lockusher_refusals_total{reason="LOCK_BUSY"}"#, 1.0),
        ("lockusher_lock_wait_seconds_count", 1.0),
        ("lockusher_leases", 1.0),
        ("lockusher_zookeeper_ready", 1.0),
    ] {
        assert_eq!(sidecar.get_metric(series).await, expected, "{series}");
    }
    assert!(!sidecar.get_admin_page("/metrics").await.1.contains("private-name"));
    assert!(!sidecar.log().contains("Acquire"), "{}", sidecar.log());
}

#[tokio::test]
async fn call_log_line_has_trace_and_escapes_control_characters() {
    let environment = TestEnvironment::new().await;
    for format in ["text", "JSON"] {
        let sidecar = environment
            .sidecar_builder()
            .flag("--log-level", "Debug")
            .flag("--log-format", format)
            .start()
            .await;
        let name = format!("{format}\nERROR forged \u{1b}[2J\u{9b}");
        sidecar.acquire(&name).await;
        assert_error(
            sidecar.locks().acquire(build_traced_request(&name, "order-17\t\u{9b}".as_bytes())).await,
            Reason::LockBusy,
        );
        sidecar.wait_for_log("order-17").await;
        let log = sidecar.stderr();
        let line = log.lines().find(|line| line.contains("order-17")).unwrap();
        assert!(["Acquire", "ABORTED", "forged", TRACE_ID].iter().all(|part| line.contains(part)), "{line}");
        assert!(log.chars().all(|c| c == '\n' || !c.is_control()), "{log:?}");
        if format == "JSON" {
            let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
            assert!(lines.iter().any(|line| line["trace_id"] == TRACE_ID), "{log}");
        }
    }
}

#[tokio::test]
async fn span_is_exported_in_client_trace() {
    let collector = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let (exports, mut exported) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let receive = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let exports = exports.clone();
            async move {
                let path = request.uri().path().to_owned();
                exports.send((path, request.collect().await.unwrap().to_bytes())).unwrap();
                Ok::<_, !>(tonic::Status::ok("").into_http::<String>())
            }
        });
        let socket = TokioIo::new(collector.accept().await.unwrap().0);
        hyper::server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(socket, receive).await
    });
    let environment = TestEnvironment::new().await;
    let sidecar = environment
        .sidecar_builder()
        .flag("--otlp-endpoint", endpoint)
        .env("OTEL_BSP_SCHEDULE_DELAY", 50)
        .start()
        .await;
    sidecar.locks().acquire(build_traced_request("door", b"order-17")).await.unwrap();

    let (path, spans) = with_timeout("an export", exported.recv()).await.unwrap();
    assert_eq!(path, "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
    let trace_id = u128::from_str_radix(TRACE_ID, 16).unwrap().to_be_bytes();
    for part in [&trace_id[..], b"lockusher.v1.LockService/Acquire", b"order-17"] {
        assert!(spans.windows(part.len()).any(|window| window == part), "{part:?} is not in {spans:?}");
    }
}

#[tokio::test]
async fn lease_id_is_absent_from_trace_log_znodes_and_errors() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--log-level", "trace").start().await;
    let lease = sidecar.acquire("door").await;
    let znode_path = format!("{}/{}", environment.path("door"), environment.list_lock_nodes("door").await[0]);
    let mut exposed_text = wait_for_value("the holder to be published", async || {
        let data = String::from_utf8(
            environment.get_zookeeper_client().await.get_data(&znode_path).await.unwrap().0,
        )
        .unwrap();
        data.contains("holders").then_some(data)
    })
    .await;
    sidecar.release(&lease).await;
    let renewal = lockusher::proto::RenewRequest { lease_id: lease.lease_id.clone(), ttl: None };
    exposed_text += sidecar.locks().renew(renewal).await.unwrap_err().message();
    sidecar.wait_for_log("Renew").await;
    assert!(!(exposed_text + &sidecar.log()).contains(&lease.lease_id));
}
