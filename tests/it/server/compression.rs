use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use lockusher::proto::AcquireRequest;
use tonic::codec::CompressionEncoding::Gzip;

use super::{ACQUIRE, run_curl};
use crate::{servers::Sandbox, support::*};

#[tokio::test]
async fn python_gzip_channel_works_for_short_and_long_requests() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut python = build_program_command("python3");
    python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/server/gzip_client.py"), &sidecar.address]);
    let output = run(python).await.expect_success();
    assert_eq!(output, "OK\nOK\nINVALID_ARGUMENT INVALID_ARGUMENT\nNOT_FOUND NOT_FOUND\n");
    assert_error(sidecar.try_acquire(&"long".repeat(100)).await, Reason::LockBusy);
}

#[tokio::test]
async fn decompressed_request_obeys_size_and_entry_limits() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    for (field, limit, request) in [
        ("owner", "262144", AcquireRequest { owner: "x".repeat(1 << 20), ..Default::default() }),
        ("request", "20000", AcquireRequest { names: vec!["a".into(); 50_000], ..Default::default() }),
    ] {
        let result = sidecar.locks().send_compressed(Gzip).acquire(request).await;
        let details = assert_error(result, Reason::InvalidArgument).details;
        assert_eq!((details["field"].as_str(), details["limit"].as_str()), (field, limit));
    }
}

#[tokio::test]
async fn json_request_may_be_gzipped() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("gzip").unwrap());
    let sidecar = environment.start_sidecar().await;
    let compress = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let (url, path) = (format!("{}{ACQUIRE}", sidecar.address), directory.path().join("body"));
    for (body, expected_status, expected_text) in [
        (compress(r#"{"name": "door"}"#), 200, "leaseId"),
        (compress(&" ".repeat(1 << 20)), 400, "limit of 262144 bytes"),
        (br#"{"name": "gate"}"#.into(), 400, "not valid gzip"),
    ] {
        std::fs::write(&path, body).unwrap();
        let data = format!("@{}", path.display());
        let (status, response) = run_curl(&["--json", &data, "-H", "Content-Encoding: gzip", &url]).await;
        assert!(status == expected_status && response.to_string().contains(expected_text), "{response}");
    }
}
