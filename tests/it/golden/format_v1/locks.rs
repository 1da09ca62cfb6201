//! Lock operations on the nodes in `znodes.txt`, where each line is a path, a tab and the node's data.
//!
//! The test's ZooKeeper session owns the nodes, in the role of a 0.1.0 sidecar during a rolling upgrade.

use serde_json::{Value, json};
use zookeeper_client::{Acls, CreateMode};

use crate::{
    golden::{
        json::{call_rpc, post_json},
        znodes::{SEQUENCE_LENGTH, TOKENS_PER_ZXID},
    },
    support::{Sidecar, TestEnvironment},
};

struct LoadedNode {
    environment: TestEnvironment,
    sidecar: Sidecar,
    lock_name: &'static str,
    path: String,
    data: Value,
    fencing_token: i64,
}

impl LoadedNode {
    /// Creates the root and the fixture's node of `lock_name`, and then starts the current binary.
    async fn start(lock_name: &'static str) -> Self {
        let line = include_str!("znodes.txt").lines().find(|line| line.starts_with(&format!("{lock_name}/")));
        let (stored_path, stored_data) = line.unwrap().split_once('\t').unwrap();
        let environment = TestEnvironment::with_redis().await;
        let client = environment.get_zookeeper_client().await;
        let create = async |path: &str, mode: CreateMode| {
            client.create(path, b"", &mode.with_acls(Acls::anyone_all())).await.unwrap()
        };
        create(&environment.root, CreateMode::Persistent).await;
        create(&environment.path(lock_name), CreateMode::Container).await;
        let prefix = environment.path(&stored_path[..stored_path.len() - SEQUENCE_LENGTH]);
        let (stat, sequence) = create(&prefix, CreateMode::EphemeralSequential).await;
        let path = format!("{prefix}{sequence}");

        // A token derives from the zxid that created the node, so the stored one must be replaced.
        let fencing_token = stat.czxid * TOKENS_PER_ZXID;
        let stored_token = serde_json::from_str::<Value>(stored_data).unwrap()["holders"][0]["token"].clone();
        let data =
            stored_data.replace(&format!("\"token\":{stored_token}"), &format!("\"token\":{fencing_token}"));
        client.set_data(&path, data.as_bytes(), None).await.unwrap();
        let (sidecar, data) = (environment.start_sidecar().await, serde_json::from_str(&data).unwrap());
        Self { environment, sidecar, lock_name, path, data, fencing_token }
    }

    /// Calls `method` with `fields` and the name of the lock.
    async fn call(&self, method: &str, mut fields: Value) -> Value {
        fields["name"] = self.lock_name.into();
        post_json(&self.sidecar, &format!("LockService/{method}"), &fields).await.1
    }

    async fn assert_inspected_holder(&self, expected_fields: Value) {
        let lock = self.call("InspectLock", json!({})).await;
        let holder = &lock["holders"][0];
        assert_eq!(holder["fencingToken"], self.fencing_token.to_string(), "{lock}");
        assert_eq!(holder["foreign"], Value::Null, "{lock}");
        for (field, value) in expected_fields.as_object().unwrap() {
            assert_eq!(&holder[field], value, "{lock}");
        }
    }

    /// Asserts that a force-release sets its flag, and keeps each field that the node's owner reads.
    async fn assert_force_release_sets_flag(&self) {
        let response = self.call("ForceRelease", json!({"fencing_token": self.fencing_token})).await;
        assert_eq!(response["holder"]["forceReleaseRequested"], true, "{response}");
        let (data, _) = self.environment.get_zookeeper_client().await.get_data(&self.path).await.unwrap();
        let data: Value = serde_json::from_slice(&data).unwrap();
        for pointer in
            ["/lockusher", "/owner", "/holders/0/owner", "/holders/0/token", "/holders/0/waited_ms"]
        {
            assert_eq!(data.pointer(pointer), self.data.pointer(pointer), "{pointer}");
        }
        assert_eq!(data["holders"][0]["force_release"], true);
    }

    /// Asserts that an `Acquire` with `fields` waits until the node is deleted, and then gets a higher token.
    async fn assert_acquire_waits_for_node(&self, mut fields: Value) {
        fields["wait"] = "60s".into();
        let queue_length = self.environment.list_lock_nodes(self.lock_name).await.len();
        let mut acquire = std::pin::pin!(self.call("Acquire", fields));
        tokio::select! {
            response = &mut acquire => panic!("Acquire returned {response} while {} exists", self.path),
            () = async {
                self.environment.wait_for_queue_length(self.lock_name, queue_length + 1).await;
                assert_eq!(self.call("InspectLock", json!({})).await["queueLength"], 1);
            } => {}
        }
        self.environment.get_zookeeper_client().await.delete(&self.path, None).await.unwrap();
        let response = acquire.await;
        let token = response["lease"]["fencingToken"].as_str().unwrap_or_else(|| panic!("{response}"));
        assert!(token.parse::<i64>().unwrap() > self.fencing_token);
    }
}

#[tokio::test]
async fn stored_exclusive_node_blocks_shared_request() {
    let node = LoadedNode::start("exclusive").await;
    node.assert_inspected_holder(json!({"owner": "billing-1", "mode": "LOCK_MODE_EXCLUSIVE"})).await;
    let error = node.call("Acquire", json!({"wait": "0s"})).await;
    assert_eq!([&error["reason"], &error["metadata"]["holder"]], ["LOCK_BUSY", "billing-1"]);
    node.assert_force_release_sets_flag().await;
    node.assert_acquire_waits_for_node(json!({"mode": "LOCK_MODE_SHARED"})).await;
}

#[tokio::test]
async fn stored_shared_node_blocks_only_exclusive_request() {
    let node = LoadedNode::start("shared").await;
    node.assert_inspected_holder(json!({"owner": "reader-1", "mode": "LOCK_MODE_SHARED"})).await;
    let response = node.call("Acquire", json!({"mode": "LOCK_MODE_SHARED", "wait": "0s"})).await;
    call_rpc(&node.sidecar, "LockService/Release", json!({"lease_id": response["lease"]["leaseId"]})).await;
    node.environment.wait_for_queue_length("shared", 1).await;
    node.assert_force_release_sets_flag().await;
    node.assert_acquire_waits_for_node(json!({})).await;
}

#[tokio::test]
async fn stored_semaphore_node_occupies_one_permit() {
    let node = LoadedNode::start("semaphore").await;
    node.assert_inspected_holder(json!({"owner": "worker-1", "permits": 2})).await;
    assert_eq!(node.call("Acquire", json!({"permits": 3})).await["reason"], "PERMITS_MISMATCH");
    node.environment.wait_for_queue_length("semaphore", 1).await;
    assert!(node.call("Acquire", json!({"permits": 2, "wait": "0s"})).await["lease"].is_object());
    node.assert_force_release_sets_flag().await;
    node.assert_acquire_waits_for_node(json!({"permits": 2})).await;
}

#[tokio::test]
async fn stored_force_release_flag_is_reported() {
    let node = LoadedNode::start("forced").await;
    node.assert_inspected_holder(json!({"forceReleaseRequested": true})).await;
    node.assert_acquire_waits_for_node(json!({})).await;
}

#[tokio::test]
async fn stored_cached_lease_allows_sales_and_blocks_exclusive_request() {
    let node = LoadedNode::start("stock:hat").await;
    node.assert_inspected_holder(json!({"owner": "sales at <host>", "mode": "LOCK_MODE_SHARED"})).await;
    // A cached lease has no holder to notify: its sidecar releases it when a waiter arrives.
    let error = node.call("ForceRelease", json!({"fencing_token": node.fencing_token})).await;
    assert_eq!(error["reason"], "NO_SUCH_HOLDER");
    call_rpc(&node.sidecar, "StockService/SetStock", json!({"stock_id": "hat", "quantity": 1})).await;
    node.environment.wait_for_queue_length("stock:hat", 1).await;
    node.assert_acquire_waits_for_node(json!({})).await;
}
