//! The paths of the znodes, and their JSON data.

use serde_json::{Value, json};

use super::{
    assert_matches_golden_file,
    json::{call_rpc, flatten_json},
    start_sidecar,
};
use crate::support::{TestEnvironment, wait_for_value};

const UUID_LENGTH: usize = 36;
pub const SEQUENCE_LENGTH: usize = 10;
pub const TOKENS_PER_ZXID: i64 = 4096;

pub struct LockNode {
    /// Relative to `--zk-root`.
    pub path: String,
    pub data: String,
}

/// Reads the first node in the queue at `lock_path`, if its data contains `expected_text`.
async fn read_lock_node(
    environment: &TestEnvironment,
    lock_path: &str,
    expected_text: &str,
) -> Option<LockNode> {
    let path = format!("{lock_path}/{}", environment.list_lock_nodes(lock_path).await.first()?);
    let (data, stat) =
        environment.get_zookeeper_client().await.get_data(&environment.path(&path)).await.ok()?;
    let data = String::from_utf8(data).unwrap();
    assert_ne!(stat.ephemeral_owner, 0, "{path} is not ephemeral");
    if let Some(token) = serde_json::from_str::<Value>(&data).unwrap()["holders"][0]["token"].as_i64() {
        assert_eq!(token, stat.czxid * TOKENS_PER_ZXID, "the first fencing token of {path}");
    }
    data.contains(expected_text).then_some(LockNode { path, data })
}

/// Makes a sidecar create each kind of lock node, and returns those nodes.
pub async fn create_sample_nodes(environment: &TestEnvironment) -> Vec<LockNode> {
    let mapping = format!("product_{{id}}={}", environment.path("mapped/{id}"));
    let sidecar = start_sidecar(environment.sidecar_builder().flag("--lock-path", mapping)).await;
    let mut nodes = Vec::new();
    for (lock_path, request) in [
        ("exclusive", json!({"name": "exclusive", "owner": "billing-1"})),
        ("shared", json!({"name": "shared", "mode": "LOCK_MODE_SHARED", "owner": "reader-1"})),
        ("semaphore", json!({"name": "semaphore", "permits": 2, "owner": "worker-1"})),
        ("a%2Fb%25 é%F0%9F%94%92", json!({"name": "a/b% é🔒"})),
        ("%2E%2E", json!({"name": ".."})),
        ("mapped/7", json!({"name": "product_7"})),
    ] {
        call_rpc(&sidecar, "LockService/Acquire", request).await;
        nodes.push(
            wait_for_value(lock_path, async || read_lock_node(environment, lock_path, "holders").await).await,
        );
    }

    // A force-release from another sidecar reaches the holder's sidecar through the node's data.
    let other_sidecar = start_sidecar(environment.sidecar_builder()).await;
    let lease = call_rpc(&sidecar, "LockService/Acquire", json!({"name": "forced"})).await["lease"].take();
    wait_for_value("the holder to be published", async || {
        read_lock_node(environment, "forced", "holders").await
    })
    .await;
    let holder = json!({"name": "forced", "fencing_token": lease["fencingToken"]});
    call_rpc(&other_sidecar, "LockService/ForceRelease", holder).await;
    nodes
        .push(read_lock_node(environment, "forced", "holders").await.expect("the node outlives the request"));

    // An idle cached lease is released, so each attempt writes first.
    let cached_lease = wait_for_value("a cached lease", async || {
        let request = json!({"stock_id": "hat", "quantity": 1, "overwrite": true});
        call_rpc(&sidecar, "StockService/SetStock", request).await;
        read_lock_node(environment, "stock:hat", "").await
    });
    let LockNode { path, data } = cached_lease.await;
    nodes.push(LockNode { path, data: mask_host_name(&data) });
    nodes
}

/// Like [`create_sample_nodes`], for the nodes of lock caching.
async fn create_caching_nodes(environment: &TestEnvironment) -> Vec<LockNode> {
    let sidecar = start_sidecar(environment.sidecar_builder().flag("--lock-caching", "on")).await;
    call_rpc(&sidecar, "LockService/Acquire", json!({"name": "stock:a/b", "owner": "counter-1"})).await;
    call_rpc(&sidecar, "StockService/SetStock", json!({"stock_id": "cap", "quantity": 1})).await;
    let mut nodes = Vec::new();
    for (path, text) in [("stock:a%2Fb", "holders"), ("%intents", ""), ("%sellers", "")] {
        let LockNode { path, data } =
            wait_for_value(path, async || read_lock_node(environment, path, text).await).await;
        nodes.push(LockNode { path, data: mask_host_name(&data) });
    }
    nodes
}

fn mask_host_name(data: &str) -> String {
    data.replace(&format!("at {}\"", nix::unistd::gethostname().unwrap().display()), "at <host>\"")
}

#[tokio::test]
async fn znode_paths_and_data_match_golden_file() {
    let environment = TestEnvironment::with_redis().await;
    let mut lines = Vec::new();
    let mut nodes = create_sample_nodes(&environment).await;
    nodes.extend(create_caching_nodes(&environment).await);
    for LockNode { path, data } in nodes {
        let (parent, name) = path.split_once("/_c_").expect("Curator's protected-node prefix");
        let (uuid, suffix) = name.split_at(UUID_LENGTH);
        let (infix, sequence) = suffix.split_at(suffix.len() - SEQUENCE_LENGTH);
        assert!(uuid.parse::<uuid::Uuid>().is_ok() && sequence.parse::<u32>().is_ok(), "{path}");
        let label = format!("<root>/{parent}/_c_<uuid>{infix}<sequence>");
        lines.extend(flatten_json(&label, &serde_json::from_str(&data).unwrap()));
    }
    assert_matches_golden_file("znodes.txt", lines);
}
