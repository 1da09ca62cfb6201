//! Stock operations on the Redis fixture. `WRITES` in `redis_data.rs` lists the calls that produced it.

use std::{collections::HashMap, time::Duration};

use serde_json::{Value, json};

use super::redis_fixture::load_fixture;
use crate::{
    golden::json::{call_rpc, post_json},
    support::{Sidecar, TestEnvironment, wait_until},
};

type LogEntry = (String, HashMap<String, String>);

struct UpgradedStock {
    sidecar: Sidecar,
    environment: TestEnvironment,
    initial_log: Vec<LogEntry>,
}

async fn read_sale_log(environment: &TestEnvironment) -> Vec<LogEntry> {
    environment.redis().query(&["XRANGE", "lockusher.v1:log:stock:", "-", "+"]).await.unwrap()
}

impl UpgradedStock {
    /// Starts the current binary on data that was written `age` ago.
    async fn start(age: Duration) -> Self {
        let environment = TestEnvironment::with_redis().await;
        load_fixture(environment.redis(), age).await;
        let initial_log = read_sale_log(&environment).await;
        Self { sidecar: environment.start_sidecar().await, environment, initial_log }
    }

    /// Runs one call for each line, `<RPC> <request> => <fields that the response must have>`.
    async fn assert_responses(&self, calls: &str) {
        for line in calls.trim().lines().map(str::trim) {
            let (call, expected) = line.split_once(" => ").unwrap();
            let (method, request) = call.split_once(' ').unwrap();
            let request = serde_json::from_str(request).unwrap();
            let (_, response) = post_json(&self.sidecar, &format!("StockService/{method}"), &request).await;
            for (field, value) in serde_json::from_str::<HashMap<String, Value>>(expected).unwrap() {
                assert_eq!(response[&field], value, "{line}\nreturned {response}");
            }
        }
    }

    async fn get_item(&self, stock_id: &str) -> Value {
        call_rpc(&self.sidecar, "StockService/GetStock", json!({"stock_id": stock_id})).await
    }

    async fn wait_for_reserved(&self, stock_id: &str, expected: &str) {
        wait_until("reservations to expire", async || self.get_item(stock_id).await["reserved"] == expected)
            .await;
    }

    /// Asserts that the sale log keeps its entries, and that its changes sum to each counter.
    async fn assert_log_matches_counters(&self) {
        let log = read_sale_log(&self.environment).await;
        assert!(!self.initial_log.is_empty() && log.starts_with(&self.initial_log));
        for stock_id in ["hat", "mug", "pen"] {
            let entries = log.iter().filter(|(_, fields)| fields["stock_id"] == stock_id);
            let total: i64 = entries.map(|(_, fields)| fields["change"].parse::<i64>().unwrap()).sum();
            assert_eq!(self.get_item(stock_id).await["remaining"], total.to_string(), "{stock_id}");
        }
    }
}

#[tokio::test]
async fn stored_requests_replay_without_changing_stock() {
    let stock = UpgradedStock::start(Duration::ZERO).await;
    let calls = r#"
        SetStock {"stock_id": "hat", "quantity": 100, "request_id": "set-1"} => {"remaining": "100", "replayed": true}
        IncrStock {"stock_id": "hat", "quantity": 10, "request_id": "restock-1"} => {"remaining": "110", "replayed": true}
        DecrStock {"stock_id": "hat", "quantity": 3, "request_id": "sale-1"} => {"remaining": "107", "replayed": true}
        DecrStock {"stock_id": "hat", "quantity": 4, "request_id": "sale-1"} => {"reason": "REQUEST_ID_REUSED"}
        DecrStock {"stock_id": "pen", "quantity": 2, "request_id": "rotated-1"} => {"remaining": "28", "replayed": true}
        DecrStock {"request_id": "sold-cart", "buyer": "ann", "items": [{"stock_id": "hat", "quantity": 1}, {"stock_id": "mug", "quantity": 2}]} => {"remainingByItem": {"hat": "106", "mug": "48"}, "replayed": true}
        ReserveStock {"stock_id": "hat", "quantity": 5, "request_id": "open-1", "ttl": "3600s"} => {"remaining": "99", "replayed": true}
        ReserveStock {"request_id": "open-cart", "buyer": "ann", "ttl": "3600s", "items": [{"stock_id": "hat", "quantity": 7}, {"stock_id": "mug", "quantity": 3}]} => {"remainingByItem": {"hat": "86", "mug": "45"}, "replayed": true}
        DecrStock {"stock_id": "hat", "quantity": 4, "request_id": "refunded-1"} => {"reason": "SALE_CANCELLED"}
        DecrStock {"stock_id": "hat", "quantity": 1, "request_id": "blocked-1"} => {"reason": "SALE_CANCELLED"}
        RefundStock {"stock_id": "hat", "request_id": "refunded-1"} => {"outcome": "REFUND_OUTCOME_ALREADY_REFUNDED"}
        ConfirmReservation {"stock_id": "hat", "request_id": "confirmed-1"} => {"replayed": true}
        ConfirmReservation {"stock_id": "hat", "request_id": "cancelled-1"} => {"reason": "SALE_CANCELLED"}
        LookupRequest {"stock_id": "pen", "request_id": "expired-1"} => {"state": "REQUEST_STATE_LAPSED"}
        LookupRequest {"stock_id": "mug", "request_id": "open-cart"} => {"state": "REQUEST_STATE_RESERVED", "buyer": "ann", "items": [{"stockId": "hat", "quantity": "7"}, {"stockId": "mug", "quantity": "3"}]}
        GetStock {"stock_id": "hat"} => {"remaining": "69", "reserved": "35"}
        GetStock {"stock_id": "mug"} => {"remaining": "41", "reserved": "7", "buyerLimit": "6"}
    "#;
    stock.assert_responses(calls).await;
    assert_eq!(read_sale_log(&stock.environment).await, stock.initial_log);
}

#[tokio::test]
async fn stored_requests_can_be_confirmed_cancelled_and_refunded() {
    let stock = UpgradedStock::start(Duration::ZERO).await;
    let calls = r#"
        DecrStock {"stock_id": "mug", "quantity": 2, "buyer": "ann"} => {"reason": "BUYER_LIMIT_REACHED"}
        ConfirmReservation {"stock_id": "hat", "request_id": "open-1"} => {"remaining": "69", "replayed": null}
        CancelReservation {"stock_id": "hat", "request_id": "open-2"} => {"remaining": "75", "outcome": "REFUND_OUTCOME_RESTORED"}
        ConfirmReservation {"stock_id": "mug", "request_id": "open-cart"} => {"remaining": "41", "replayed": null}
        RefundStock {"stock_id": "hat", "request_id": "open-cart"} => {"remaining": "82", "outcome": "REFUND_OUTCOME_RESTORED"}
        RefundStock {"stock_id": "mug", "request_id": "sold-cart"} => {"remaining": "46", "outcome": "REFUND_OUTCOME_RESTORED"}
        RefundStock {"stock_id": "hat", "request_id": "sold-cart"} => {"remaining": "83", "outcome": "REFUND_OUTCOME_ALREADY_REFUNDED"}
        RefundStock {"stock_id": "hat", "request_id": "sale-1"} => {"remaining": "86", "outcome": "REFUND_OUTCOME_RESTORED"}
        RefundStock {"stock_id": "hat", "request_id": "confirmed-1"} => {"remaining": "88", "outcome": "REFUND_OUTCOME_RESTORED"}
        RefundStock {"stock_id": "pen", "request_id": "rotated-1"} => {"remaining": "30", "outcome": "REFUND_OUTCOME_RESTORED"}
        DecrStock {"stock_id": "mug", "quantity": 6, "buyer": "ann"} => {"remaining": "40"}
        DecrStock {"stock_id": "mug", "quantity": 3, "buyer": "bob"} => {"reason": "BUYER_LIMIT_REACHED"}
        GetStock {"stock_id": "hat"} => {"remaining": "88", "reserved": "17"}
        GetStock {"stock_id": "mug"} => {"remaining": "40", "reserved": "4"}
    "#;
    stock.assert_responses(calls).await;
    stock.assert_log_matches_counters().await;
}

#[tokio::test]
async fn stored_reservations_and_batch_records_expire() {
    // Past the ttl of the `short-` reservations and of the batch record, but not of the `open-` reservations.
    let stock = UpgradedStock::start(Duration::from_mins(20)).await;
    stock.wait_for_reserved("hat", "18").await;
    stock.wait_for_reserved("mug", "3").await;
    let calls = r#"
        GetStock {"stock_id": "hat"} => {"remaining": "86"}
        ConfirmReservation {"stock_id": "hat", "request_id": "short-1"} => {"reason": "SALE_CANCELLED"}
        LookupRequest {"stock_id": "mug", "request_id": "short-cart"} => {"state": "REQUEST_STATE_LAPSED"}
        DecrStock {"stock_id": "mug", "quantity": 6, "buyer": "bob"} => {"remaining": "39"}
        ConfirmReservation {"stock_id": "hat", "request_id": "open-cart"} => {"remaining": "86"}
    "#;
    stock.assert_responses(calls).await;
    stock.assert_log_matches_counters().await;

    let batch_command = include_str!("redis.txt").lines().find(|line| line.contains(":batches:")).unwrap();
    let [key, run_id] = [1, 2].map(|index| batch_command.split(' ').nth(index).unwrap());
    wait_until("the batch record to be deleted", async || {
        stock.environment.redis().query(&["HEXISTS", key, run_id]).await == Ok(false)
    })
    .await;
}

#[tokio::test]
async fn stored_records_rotate_after_request_id_ttl() {
    let stock = UpgradedStock::start(Duration::from_hours(26)).await;
    stock.wait_for_reserved("hat", "0").await;
    stock.wait_for_reserved("mug", "0").await;
    wait_until("the rotated record to be deleted", async || {
        let request = json!({"stock_id": "pen", "request_id": "rotated-1"});
        call_rpc(&stock.sidecar, "StockService/LookupRequest", request).await["state"]
            == "REQUEST_STATE_NOT_FOUND"
    })
    .await;
    // A record survives its first rotation.
    let calls = r#"
        DecrStock {"stock_id": "hat", "quantity": 3, "request_id": "sale-1"} => {"remaining": "107", "replayed": true}
        GetStock {"stock_id": "hat"} => {"remaining": "104"}
        GetStock {"stock_id": "mug"} => {"remaining": "48", "buyerLimit": "6"}
    "#;
    stock.assert_responses(calls).await;
    stock.assert_log_matches_counters().await;
}
