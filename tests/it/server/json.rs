use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{ACQUIRE, run_curl};
use crate::{servers::Sandbox, support::*};

async fn post_json(sidecar: &Sidecar, method: &str, body: &str) -> (u16, Value) {
    run_curl(&["--json", body, &format!("{}/lockusher.v1.{method}", sidecar.address)]).await
}

#[tokio::test]
async fn json_acquire_and_release_are_visible_to_grpc_clients() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let (status, granted) =
        post_json(&sidecar, "LockService/Acquire", r#"{"name": "门", "ttl": "12.5s"}"#).await;
    assert_eq!(
        (status, &granted["lease"]["name"], &granted["lease"]["ttl"]),
        (200, &json!("门"), &json!("12.500s"))
    );
    assert_error(sidecar.try_acquire("门").await, Reason::LockBusy);

    let (status, busy) = post_json(&sidecar, "LockService/Acquire", r#"{"name": "门", "wait": "0s"}"#).await;
    assert_eq!((status, &busy["code"], &busy["reason"]), (409, &json!("ABORTED"), &json!("LOCK_BUSY")));

    let id = &granted["lease"]["leaseId"];
    for (body, released) in [(json!({"lease_id": id}), true), (json!({"leaseId": id}), false)] {
        let response = post_json(&sidecar, "LockService/Release", &body.to_string()).await;
        assert_eq!(response, (200, json!({"released": released})));
    }
}

#[tokio::test]
async fn json_sale_returns_remaining_or_error_metadata() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    let sale = r#"{"stock_id": "7", "quantity": 2}"#;
    assert_eq!(post_json(&sidecar, "StockService/DecrStock", sale).await.0, 404);
    assert_eq!(post_json(&sidecar, "StockService/SetStock", sale).await, (200, json!({"remaining": "2"})));
    assert_eq!(post_json(&sidecar, "StockService/DecrStock", sale).await, (200, json!({"remaining": "0"})));
    let (status, short) = post_json(&sidecar, "StockService/DecrStock", sale).await;
    assert_eq!((status, &short["reason"]), (400, &json!("INSUFFICIENT_STOCK")));
    assert_eq!(short["metadata"]["remaining"], "0");
}

#[tokio::test]
async fn invalid_json_is_rejected_by_field_and_creates_no_znode() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let directory = Sandbox::new("json").unwrap();
    let huge = directory.write("huge.json", json!({"name": "x".repeat(5 << 20)}).to_string()).unwrap();
    for (method, body, expected_message) in [
        ("LockService/Acquire", r#"{"name": "a", "wiat": "1s"}"#, "wiat is not a field of AcquireRequest"),
        ("LockService/Acquire", r#"{"name": "a", "wait": 5}"#, "wait must be seconds in a string"),
        ("LockService/Acquire", r#"{"name": "a", "wait": "500ms"}"#, "wait must be seconds in a string"),
        ("LockService/Acquire", r#"{"name": "a", "wait": "-1s"}"#, "wait is negative"),
        ("LockService/Acquire", r#"{"name": "a", "mode": "shared"}"#, r#"or "LOCK_MODE_SHARED""#),
        ("LockService/Acquire", r#"{"name": 7}"#, "name must be a string"),
        ("LockService/Acquire", r#"{"name": "a"} {}"#, "not JSON"),
        ("LockService/Acquire", "{name: a}", "not JSON"),
        ("LockService/Acquire", "[]", "JSON object"),
        ("LockService/Acquire", "", "name is empty"),
        ("LockService/Acquire", &format!("@{}", huge.display()), "limit"),
        (
            "StockService/DecrStock",
            r#"{"items": [{}, {"quantity": 1.5}]}"#,
            "items[1].quantity must be a 64-bit integer",
        ),
    ] {
        let (status, error) = post_json(&sidecar, method, body).await;
        assert_eq!((status, &error["reason"]), (400, &json!("INVALID_ARGUMENT")), "{body}: {error}");
        assert!(error["message"].as_str().unwrap().contains(expected_message), "{body}: {error}");
    }
    for path in ["LockService/Hold", "LockService/acquire"] {
        let (status, error) = post_json(&sidecar, path, "{}").await;
        assert!(status == 404 && error["message"].as_str().unwrap().contains(ACQUIRE), "{error}");
    }
    assert_eq!(environment.list_znodes().await, [""; 0]);
}

#[tokio::test]
async fn requests_that_a_web_page_can_send_are_rejected() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let (url, body) = (format!("{}{ACQUIRE}", sidecar.address), r#"{"name": "door"}"#);
    for (expected, args) in [
        (415, vec!["-d", body]),
        (415, vec!["-d", body, "-H", "Content-Type: text/plain; application/json"]),
        (415, vec!["-d", body, "-H", "Content-Type: application/grpc"]),
        (405, vec!["-X", "OPTIONS", "-H", "Access-Control-Request-Method: POST"]),
        (405, vec![]),
        (403, vec!["--json", body, "-H", "Host: page.example"]),
        (403, vec!["--json", body, "-H", "Host: 127.0.0.1.page.example:7600"]),
    ] {
        assert_eq!(run_curl(&[&args[..], &[&url]].concat()).await.0, expected, "{args:?}");
    }
    assert_eq!(environment.list_znodes().await, [""; 0]);
    let content_type = "Content-Type: Application/JSON; charset=utf-8";
    assert_eq!(run_curl(&["-d", body, "-H", content_type, "-H", "Host: localhost:1", &url]).await.0, 200);
}

#[tokio::test]
async fn destructive_zero_must_be_explicit() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    let call = async |method: &str, body: Value| {
        post_json(&sidecar, &format!("StockService/{method}"), &body.to_string()).await
    };
    let get_item = async || call("GetStock", json!({"stock_id": "mug"})).await.1;
    assert_eq!(call("SetStock", json!({"stock_id": "mug", "quantity": 5})).await.0, 200);
    assert_eq!(call("SetBuyerLimit", json!({"stock_id": "mug", "limit": 2})).await.0, 200);
    let initial_item = get_item().await;

    let increment = json!({"incr": {"stock_id": "mug", "quantity": 1}});
    let build_batch = |operation: Value| json!({"operations": [increment, operation]});
    let set_request = json!({"stock_id": "mug", "overwrite": true});
    for (method, body, field) in [
        ("SetStock", set_request.clone(), "quantity"),
        ("SetStock", json!({"stock_id": "mug", "overwrite": true, "quantity": null}), "quantity"),
        ("SetBuyerLimit", json!({"stock_id": "mug"}), "limit"),
        ("BatchStock", build_batch(json!({"set": set_request})), "operations[1].set.quantity"),
        (
            "BatchStock",
            build_batch(json!({"setBuyerLimit": {"stock_id": "mug", "limit": null}})),
            "operations[1].set_buyer_limit.limit",
        ),
    ] {
        let (status, error) = call(method, body).await;
        assert_eq!((status, &error["reason"]), (400, &json!("INVALID_ARGUMENT")), "{error}");
        assert_eq!(error["metadata"]["field"], field);
        assert_eq!(get_item().await, initial_item);
    }

    for key in ["setBuyerLimit", "set_buyer_limit"] {
        let batch = build_batch(json!({key: {"stock_id": "mug", "limit": "0"}}));
        assert_eq!(call("BatchStock", batch).await.0, 200);
    }
    let response = call("SetStock", json!({"stock_id": "mug", "overwrite": true, "quantity": 0})).await;
    assert_eq!(response, (200, json!({"remaining": "0"})));
    assert_eq!(get_item().await["buyerLimit"], Value::Null);
}

#[tokio::test]
async fn idle_http1_connections_do_not_retain_request_buffers() {
    const CONNECTION_COUNT: u64 = 1500;
    let (_, max_open_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, max_open_files, max_open_files).unwrap();
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    // The parser stops at the first byte, which keeps the test fast in a debug build.
    let body = "x".repeat(250_000);
    let request = format!(
        "POST {ACQUIRE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let bytes_before = sidecar.resident_bytes().unwrap();
    let mut connections = Vec::new();
    for _ in 0..CONNECTION_COUNT {
        let mut connection = TcpStream::connect(&sidecar.address).await.unwrap();
        connection.write_all(request.as_bytes()).await.unwrap();
        let mut response = Vec::new();
        while !response.ends_with(b"}\n") {
            assert_ne!(connection.read_buf(&mut response).await.unwrap(), 0, "the connection was closed");
        }
        assert!(String::from_utf8_lossy(&response).contains("is not JSON"));
        connections.push(connection);
    }
    assert!(sidecar.get_metric("lockusher_connections").await > CONNECTION_COUNT as f64);
    let bytes_per_connection =
        sidecar.resident_bytes().unwrap().saturating_sub(bytes_before) / CONNECTION_COUNT;
    println!("{bytes_per_connection} bytes per connection");
    assert!(bytes_per_connection < 64 << 10);
}
