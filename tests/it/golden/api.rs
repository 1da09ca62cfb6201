//! The responses and errors of the JSON API.

use serde_json::{Value, json};

use super::{
    assert_matches_golden_file,
    json::{call_rpc, flatten_json, post_json},
    start_sidecar,
};
use crate::support::{Sidecar, TestEnvironment, wait_until};

/// One `StockService` call on each line: the RPC, the name of the case, and the request.
const STOCK_CALLS: &str = r#"
SetStock create {"stock_id": "hat", "quantity": 20, "request_id": "set-1"}
SetStock replay {"stock_id": "hat", "quantity": 20, "request_id": "set-1"}
SetStock second item {"stockId": "mug", "quantity": "10"}
SetStock existing item {"stock_id": "hat", "quantity": 1}
SetStock wrong expected {"stock_id": "hat", "quantity": 1, "expected": 3}
IncrStock restock {"stock_id": "hat", "quantity": 2, "request_id": "restock-1"}
DecrStock sale {"stock_id": "hat", "quantity": 3, "request_id": "sale-1"}
DecrStock replay {"stock_id": "hat", "quantity": 3, "request_id": "sale-1"}
DecrStock reused id {"stock_id": "hat", "quantity": 4, "request_id": "sale-1"}
DecrStock insufficient {"stock_id": "hat", "quantity": 99}
DecrStock unknown item {"stock_id": "missing", "quantity": 1}
DecrStock negative quantity {"stock_id": "hat", "quantity": -1}
DecrStock cart {"request_id": "cart-1", "items": [{"stock_id": "hat", "quantity": 1}, {"stock_id": "mug", "quantity": 2}]}
DecrStock insufficient cart {"items": [{"stock_id": "hat", "quantity": 99}, {"stock_id": "mug", "quantity": 99}]}
LookupRequest cart {"stock_id": "mug", "request_id": "cart-1"}
LookupRequest unknown id {"stock_id": "mug", "request_id": "missing"}
RefundStock sale {"stock_id": "hat", "request_id": "sale-1"}
RefundStock replay {"stock_id": "hat", "request_id": "sale-1"}
RefundStock unknown id {"stock_id": "hat", "request_id": "missing"}
DecrStock refunded id {"stock_id": "hat", "quantity": 3, "request_id": "sale-1"}
SetBuyerLimit limit {"stock_id": "mug", "limit": 3}
ReserveStock first {"stock_id": "mug", "quantity": 2, "request_id": "reservation-1", "buyer": "ann"}
ReserveStock second {"stock_id": "mug", "quantity": 1, "request_id": "reservation-2", "buyer": "bob"}
DecrStock over buyer limit {"stock_id": "mug", "quantity": 2, "buyer": "ann"}
LookupRequest reservation {"stock_id": "mug", "request_id": "reservation-1"}
GetStock item {"stock_id": "mug"}
ListStock prefix {"prefix": "m"}
ConfirmReservation open {"stock_id": "mug", "request_id": "reservation-1"}
ConfirmReservation replay {"stock_id": "mug", "request_id": "reservation-1"}
ConfirmReservation unknown id {"stock_id": "mug", "request_id": "missing"}
CancelReservation confirmed {"stock_id": "mug", "request_id": "reservation-1"}
CancelReservation open {"stock_id": "mug", "request_id": "reservation-2"}
BatchStock result and error {"operations": [{"decr": {"stock_id": "hat", "quantity": 1}}, {"get": {"stock_id": "missing"}}]}
GetStock corrupt counter {"stock_id": "corrupt"}
ListStock corrupt counter {"prefix": "c"}
DeleteStock existing item {"stock_id": "hat"}
DeleteStock unknown item {"stock_id": "hat"}
GetStock unknown field {"stock": "hat"}
NoSuchMethod unknown method {}
"#;

struct Recorder<'a> {
    sidecar: &'a Sidecar,
    service: &'a str,
    lines: Vec<String>,
}

impl Recorder<'_> {
    async fn record_call(&mut self, method: &str, case: &str, request: Value) -> Value {
        let (status, response) =
            post_json(self.sidecar, &format!("{}/{method}", self.service), &request).await;
        let label = format!("{method} ({case})");
        self.lines.push(format!("{label}: HTTP {status}"));
        self.lines.extend(flatten_json(&label, &response));
        response
    }
}

#[tokio::test]
async fn stock_api_json_matches_golden_file() {
    let environment = TestEnvironment::with_redis().await;
    environment.redis().query::<()>(&["SET", "stock:corrupt", "text"]).await.unwrap();
    let sidecar = start_sidecar(environment.sidecar_builder().args(["--stock-log"])).await;
    let mut recorder = Recorder { sidecar: &sidecar, service: "StockService", lines: Vec::new() };
    for call in STOCK_CALLS.trim().lines() {
        let (label, request) = call.split_at(call.find('{').unwrap());
        let (method, case) = label.trim().split_once(' ').unwrap();
        recorder.record_call(method, case, serde_json::from_str(request).unwrap()).await;
    }
    assert_matches_golden_file("api-stock.txt", recorder.lines);
}

#[tokio::test]
async fn lock_api_json_matches_golden_file() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar(environment.sidecar_builder()).await;
    let mut recorder = Recorder { sidecar: &sidecar, service: "LockService", lines: Vec::new() };

    let door = json!({"name": "door", "owner": "billing-1"});
    let lease = recorder.record_call("Acquire", "exclusive", door).await["lease"].take();
    recorder.record_call("Acquire", "shared", json!({"name": "file", "mode": "LOCK_MODE_SHARED"})).await;
    recorder.record_call("Acquire", "semaphore", json!({"name": "pool", "permits": 3})).await;
    recorder.record_call("Acquire", "multiple locks", json!({"names": ["left", "right"]})).await;
    for name in ["door", "file", "pool"] {
        wait_until("the holder to be published", async || {
            let lock = call_rpc(&sidecar, "LockService/InspectLock", json!({"name": name})).await;
            lock["holders"][0]["fencingToken"].is_string()
        })
        .await;
        recorder.record_call("InspectLock", name, json!({"name": name})).await;
    }
    recorder.record_call("Acquire", "busy", json!({"name": "door", "wait": "0s"})).await;
    recorder.record_call("Acquire", "other permits", json!({"name": "pool", "permits": 4})).await;
    recorder.record_call("Acquire", "empty name", json!({})).await;
    recorder.record_call("ListLocks", "first page", json!({"page_size": 2})).await;
    let lease_id = json!({"lease_id": lease["leaseId"]});
    recorder.record_call("Renew", "held", lease_id.clone()).await;

    let waiter = call_rpc(&sidecar, "LockService/Acquire", json!({"name": "door", "wait": "60s"}));
    tokio::join!(waiter, async {
        environment.wait_for_queue_length("door", 2).await;
        recorder.record_call("InspectLock", "with waiter", json!({"name": "door"})).await;
        recorder.record_call("Release", "held", lease_id.clone()).await;
    });
    recorder.record_call("Release", "released", lease_id.clone()).await;
    recorder.record_call("Renew", "released", lease_id).await;
    recorder.record_call("ForceRelease", "unknown token", json!({"name": "file", "fencing_token": 1})).await;
    let file = call_rpc(&sidecar, "LockService/InspectLock", json!({"name": "file"})).await;
    let holder = json!({"name": "file", "fencing_token": file["holders"][0]["fencingToken"]});
    recorder.record_call("ForceRelease", "held", holder).await;
    recorder.service = "StockService";
    recorder.record_call("GetStock", "without --redis", json!({"stock_id": "hat"})).await;

    let lines = recorder.lines.iter().map(|line| line.replace(&environment.root, "<root>"));
    assert_matches_golden_file("api-locks.txt", lines);
}
