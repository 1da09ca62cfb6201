//! Calls the JSON API, and converts JSON to golden lines.

use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{Sidecar, with_timeout};

/// Fields that hold prose or differ between runs. Only their JSON type is recorded.
const VARIABLE_FIELDS: [&str; 13] = [
    "age",
    "elapsed",
    "expireTime",
    "fencingToken",
    "fencingTokens",
    "leaseId",
    "message",
    "nextPageToken",
    "token",
    "ttl",
    "updateTime",
    "waited_ms",
    "znode",
];

/// Posts `request` to `method`, such as `LockService/Acquire`. Returns the HTTP status and the response.
pub async fn post_json(sidecar: &Sidecar, method: &str, request: &Value) -> (u16, Value) {
    let (address, body) = (&sidecar.address, request.to_string());
    let request = format!(
        "POST /lockusher.v1.{method} HTTP/1.0\r\nHost: {address}\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    with_timeout(method, stream.read_to_string(&mut response)).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap())
}

/// Like [`post_json`], but panics unless the call succeeds.
pub async fn call_rpc(sidecar: &Sidecar, method: &str, request: Value) -> Value {
    let (status, response) = post_json(sidecar, method, &request).await;
    assert_eq!(status, 200, "{method} {request} returned {response}");
    response
}

/// Returns one line for each scalar in `value`, as `<label>: .path.to[0].field = value`.
pub fn flatten_json(label: &str, value: &Value) -> Vec<String> {
    flatten_at_path(&format!("{label}: "), value, false)
}

/// Like [`flatten_json`], but records the type of every scalar instead of its value.
pub fn flatten_json_types(label: &str, value: &Value) -> Vec<String> {
    flatten_at_path(&format!("{label}: "), value, true)
}

fn flatten_at_path(path: &str, value: &Value, type_only: bool) -> Vec<String> {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let mut fields = Vec::from_iter(fields);
            fields.sort_by_key(|&(name, _)| name);
            Vec::from_iter(fields.into_iter().flat_map(|(name, field)| {
                let type_only = type_only || VARIABLE_FIELDS.contains(&name.as_str());
                flatten_at_path(&format!("{path}.{name}"), field, type_only)
            }))
        }
        Value::Array(elements) if !elements.is_empty() => {
            Vec::from_iter((elements.iter().enumerate()).flat_map(|(index, element)| {
                flatten_at_path(&format!("{path}[{index}]"), element, type_only)
            }))
        }
        Value::String(_) if type_only => vec![format!("{path} = <string>")],
        Value::Number(_) if type_only => vec![format!("{path} = <number>")],
        _ => vec![format!("{path} = {value}")],
    }
}
