//! The names of the Redis keys, and their values.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{assert_matches_golden_file, json::call_rpc, start_sidecar};
use crate::{
    servers::{Redis, RedisCluster, RedisOptions},
    support::{Sidecar, TestEnvironment, wait_for_value, wait_until},
};

/// Every stored Unix time in milliseconds exceeds this value, and no quantity or duration in these tests does.
pub const MIN_TIMESTAMP_MS: u64 = 1_000_000_000_000;

/// One `StockService` call on each line. Together they store every kind of record, in every state.
const WRITES: &str = r#"
SetStock {"stock_id": "hat", "quantity": 100, "request_id": "set-1"}
SetStock {"stock_id": "mug", "quantity": 50}
SetStock {"stock_id": "pen", "quantity": 30}
SetBuyerLimit {"stock_id": "mug", "limit": 6}
IncrStock {"stock_id": "hat", "quantity": 10, "request_id": "restock-1"}
DecrStock {"stock_id": "hat", "quantity": 3, "request_id": "sale-1"}
DecrStock {"stock_id": "hat", "quantity": 4, "request_id": "refunded-1"}
RefundStock {"stock_id": "hat", "request_id": "refunded-1"}
RefundStock {"stock_id": "hat", "request_id": "blocked-1"}
DecrStock {"request_id": "sold-cart", "buyer": "ann", "items": [{"stock_id": "hat", "quantity": 1}, {"stock_id": "mug", "quantity": 2}]}
ReserveStock {"stock_id": "hat", "quantity": 2, "request_id": "confirmed-1"}
ConfirmReservation {"stock_id": "hat", "request_id": "confirmed-1"}
ReserveStock {"stock_id": "hat", "quantity": 2, "request_id": "cancelled-1"}
CancelReservation {"stock_id": "hat", "request_id": "cancelled-1"}
ReserveStock {"stock_id": "hat", "quantity": 5, "request_id": "open-1", "ttl": "3600s"}
ReserveStock {"stock_id": "hat", "quantity": 6, "request_id": "open-2", "ttl": "3600s"}
ReserveStock {"request_id": "open-cart", "buyer": "ann", "ttl": "3600s", "items": [{"stock_id": "hat", "quantity": 7}, {"stock_id": "mug", "quantity": 3}]}
ReserveStock {"stock_id": "hat", "quantity": 8, "request_id": "short-1", "ttl": "600s"}
ReserveStock {"request_id": "short-cart", "buyer": "bob", "ttl": "600s", "items": [{"stock_id": "hat", "quantity": 9}, {"stock_id": "mug", "quantity": 4}]}
DecrStock {"stock_id": "pen", "quantity": 2, "request_id": "rotated-1"}
SetStock {"stock_id": "deleted", "quantity": 1}
DeleteStock {"stock_id": "deleted"}
"#;

/// Decodes consecutive MessagePack values to a JSON array.
const DECODE_SCRIPT: &str = "return cjson.encode({ cmsgpack.unpack(ARGV[1]) })";

/// Writes the sample data through `sidecar`, which must run with `--stock-log`.
pub async fn write_sample_data(sidecar: &Sidecar, redis: &Redis) {
    let call =
        async |method: &str, request| call_rpc(sidecar, &format!("StockService/{method}"), request).await;
    for write in WRITES.trim().lines() {
        let (method, request) = write.split_once(' ').unwrap();
        call(method, serde_json::from_str(request).unwrap()).await;
    }
    // Makes the rotation of one item's records due now instead of in 24 hours.
    redis.query::<()>(&["ZADD", "lockusher.v1:chores:stock:", "XX", "0", "item:pen"]).await.unwrap();
    wait_until("the records of pen to rotate", async || {
        redis.query(&["EXISTS", "lockusher.v1:older-requests:stock:pen"]).await.unwrap()
    })
    .await;
    call("ReserveStock", json!({"stock_id": "pen", "quantity": 1, "request_id": "expired-1", "ttl": "1s"}))
        .await;
    wait_until("the reservation of pen to expire", async || {
        call("GetStock", json!({"stock_id": "pen"})).await["reserved"] == "0"
    })
    .await;
}

/// The content of one key.
pub enum StoredValue {
    String(Vec<u8>),
    Hash(BTreeMap<String, Vec<u8>>),
    SortedSet(BTreeMap<String, u64>),
    /// Entry ids, each with alternating field names and values.
    Stream(Vec<(String, Vec<String>)>),
}

pub async fn read_all_keys(redis: &Redis) -> BTreeMap<String, StoredValue> {
    let mut values = BTreeMap::new();
    for key in redis.query::<Vec<String>>(&["KEYS", "*"]).await.unwrap() {
        assert_eq!(redis.query::<i64>(&["TTL", &key]).await, Ok(-1), "{key} has a TTL");
        let value = match redis.query::<String>(&["TYPE", &key]).await.unwrap().as_str() {
            "string" => redis.query(&["GET", &key]).await.map(StoredValue::String),
            "hash" => redis.query(&["HGETALL", &key]).await.map(StoredValue::Hash),
            "zset" => {
                redis.query(&["ZRANGE", &key, "0", "-1", "WITHSCORES"]).await.map(StoredValue::SortedSet)
            }
            "stream" => redis.query(&["XRANGE", &key, "-", "+"]).await.map(StoredValue::Stream),
            other => panic!("{key} has the unexpected type {other}"),
        };
        values.insert(key, value.unwrap());
    }
    values
}

async fn decode_message_pack(redis: &Redis, bytes: &[u8]) -> Vec<Value> {
    let mut command = redis::cmd("EVAL");
    command.arg(DECODE_SCRIPT).arg(0).arg(bytes);
    let text: String = command.query_async(&mut redis.connect().await.unwrap()).await.unwrap();
    serde_json::from_str(&text).unwrap()
}

/// Formats decoded values, with a placeholder for each timestamp.
fn format_values(values: &[Value]) -> String {
    let formatted = values.iter().map(|value| match value {
        Value::Array(elements) => format!("[{}]", format_values(elements)),
        _ if value.as_u64().is_some_and(|number| number > MIN_TIMESTAMP_MS) => "<time>".into(),
        _ => value.to_string(),
    });
    Vec::from_iter(formatted).join(", ")
}

async fn describe_value(redis: &Redis, key: &str, value: StoredValue) -> Vec<String> {
    let kind = key.strip_prefix("lockusher.v1:").map(|suffix| suffix.split(':').next().unwrap());
    let mut lines = Vec::new();
    match (kind, value) {
        (None, StoredValue::String(bytes)) => lines.push(format!("string {}", bytes.escape_ascii())),
        (Some("dataset"), StoredValue::String(bytes)) => {
            // The ids are random, and the sequence numbers start at the time.
            let fields = &decode_message_pack(redis, &bytes).await[0];
            let types = fields
                .as_array()
                .unwrap()
                .iter()
                .map(|field| if field.is_number() { "<number>" } else { "<array>" });
            lines.push(format!("string [{}]", Vec::from_iter(types).join(", ")));
        }
        (Some("stock-locks"), StoredValue::Hash(fields)) => {
            lines.extend(fields.keys().map(|stock_lock| format!("hash {stock_lock} = <time>")));
        }
        (_, StoredValue::String(bytes)) => {
            lines.push(format!("string {}", format_values(&decode_message_pack(redis, &bytes).await)));
        }
        (Some("batches"), StoredValue::Hash(fields)) => {
            for bytes in fields.values() {
                // Other sidecars read only the second value. The rest is private to the process that wrote it.
                let values = decode_message_pack(redis, bytes).await;
                assert!(values[0].is_u64(), "the batch number is {}", values[0]);
                lines.push(format!("hash <run> = <batch number>, {}, ...", format_values(&values[1..2])));
            }
        }
        (Some("buyers"), StoredValue::Hash(fields)) => {
            lines.extend(
                fields.iter().map(|(buyer, count)| format!("hash {buyer} = {}", count.escape_ascii())),
            );
        }
        (_, StoredValue::Hash(fields)) => {
            for (field, bytes) in fields {
                lines.push(format!(
                    "hash {field} = {}",
                    format_values(&decode_message_pack(redis, &bytes).await)
                ));
            }
        }
        (_, StoredValue::SortedSet(members)) => lines.extend(members.into_iter().map(|(member, score)| {
            let member = if member.starts_with("sidecar:") { "sidecar:<run>" } else { &member };
            format!("zset {member} = {}", format_values(&[score.into()]))
        })),
        (_, StoredValue::Stream(entries)) => lines.extend(entries.iter().map(|(_, fields)| {
            format!("stream {}", Vec::from_iter(fields.chunks(2).map(|pair| pair.join("="))).join(" "))
        })),
    }
    lines
}

#[tokio::test]
async fn redis_keys_and_values_match_golden_file() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = start_sidecar(environment.sidecar_builder().args(["--stock-log"])).await;
    let redis = environment.redis();
    write_sample_data(&sidecar, redis).await;
    let mut lines = Vec::new();
    for (key, value) in read_all_keys(redis).await {
        lines.extend(describe_value(redis, &key, value).await.iter().map(|line| format!("{key} {line}")));
    }
    assert_matches_golden_file("redis.txt", lines);
}

#[tokio::test]
async fn redis_cluster_key_names_match_golden_file() {
    let environment = TestEnvironment::new().await;
    let cluster = RedisCluster::start(0, RedisOptions::default()).await.unwrap();
    let serve = environment.sidecar_builder().flag("--redis", cluster.url()).flag("--redis-replicas", 0);
    let sidecar = start_sidecar(serve.args(["--stock-log"])).await;
    call_rpc(&sidecar, "StockService/SetStock", json!({"stock_id": "hat", "quantity": 5, "request_id": "1"}))
        .await;
    call_rpc(&sidecar, "StockService/ReserveStock", json!({"stock_id": "hat", "quantity": 1})).await;

    let primary = &cluster.servers[cluster.wait_for_slot_owner("stock:hat").await.unwrap()];
    let slot: String = primary.query::<u16>(&["CLUSTER", "KEYSLOT", "stock:hat"]).await.unwrap().to_string();
    let mut keys: Vec<String> = primary.query(&["CLUSTER", "GETKEYSINSLOT", &slot, "100"]).await.unwrap();
    keys.sort();
    // The first slot of each scanned range has one more key. The hash tag of slot 0 is 3560.
    keys.push(
        wait_for_value("the first scan of slot 0", async || {
            let primary = &cluster.servers[cluster.wait_for_slot_owner("3560").await.unwrap()];
            primary.query::<Vec<String>>(&["KEYS", "*{3560}:surveyed:*"]).await.unwrap().pop()
        })
        .await,
    );
    assert_matches_golden_file("redis-cluster.txt", keys);
}
