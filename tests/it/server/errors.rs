use http::uri::PathAndQuery;
use lockusher::proto::{AcquireRequest, HoldRequest, RenewRequest};
use tonic::{Request, Status, client::Grpc};
use tonic_prost::ProstCodec;

use super::{ACQUIRE, read_to_end};
use crate::support::*;

fn get_reason_trailer(status: &Status) -> &str {
    status.metadata().get("lockusher-reason").expect("the trailer is set").to_str().unwrap()
}

#[tokio::test]
async fn every_error_has_reason_trailer_and_is_counted_once() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    sidecar.acquire("door").await;
    assert_eq!(get_reason_trailer(&sidecar.try_acquire("door").await.unwrap_err()), "LOCK_BUSY");

    let request = HoldRequest { name: "door".into(), wait: millis(0), ..Default::default() };
    let stream = sidecar.locks().hold(request).await.unwrap().into_inner();
    assert_eq!(get_reason_trailer(&read_to_end(stream).await.unwrap_err()), "LOCK_BUSY");
    assert_eq!(sidecar.get_metric(r#"lockusher_refusals_total{reason="LOCK_BUSY"}"#).await, 2.0);

    // Field 2 is a message in `RenewRequest`, and an enum in `AcquireRequest`.
    let malformed = RenewRequest { lease_id: "door".into(), ttl: seconds(1) };
    let mut client = Grpc::new(sidecar.channel.clone());
    for (path, expected) in [
        (ACQUIRE, "INVALID_ARGUMENT"),
        ("/lockusher.v1.LockService/Unknown", "UNIMPLEMENTED"),
        ("/unknown.Service/Method", "UNIMPLEMENTED"),
    ] {
        client.ready().await.unwrap();
        let (request, codec) = (Request::new(malformed.clone()), ProstCodec::<_, ()>::default());
        let status = client.unary(request, PathAndQuery::from_static(path), codec).await.unwrap_err();
        assert_eq!(get_reason_trailer(&status), expected, "{path}");
    }
}

#[tokio::test]
async fn error_that_quotes_longest_text_fits_in_8_kib() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    for character in ["门", "\u{1}"] {
        let build_text = |byte_count: usize| character.repeat(byte_count / character.len());
        let (name, owner, wait) = (build_text(512), build_text(256), millis(0));
        let request = AcquireRequest { name, owner, wait, ..Default::default() };
        sidecar.acquire_with(request.clone()).await.unwrap();
        let AcquireRequest { name, .. } = request.clone();
        let stream = sidecar.locks().hold(HoldRequest { name, wait, ..Default::default() }).await.unwrap();
        let stream_status = read_to_end(stream.into_inner()).await.unwrap_err();
        for status in [sidecar.acquire_with(request).await.unwrap_err(), stream_status] {
            assert_eq!(get_reason(&status), Some(Reason::LockBusy));
            assert_eq!(get_reason_trailer(&status), "LOCK_BUSY");
            let mut trailers = http::HeaderMap::new();
            status.add_header(&mut trailers).unwrap();
            let byte_count: usize =
                trailers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum();
            assert!(byte_count <= 8 << 10, "{byte_count} bytes");
        }
    }
}
