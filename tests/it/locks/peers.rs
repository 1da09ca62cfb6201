//! Sharing locks with real Curator and kazoo clients under the default recipe.

use std::{cell::Cell, process::Command};

use futures_util::future::join_all;
use lockusher::proto::{AcquireRequest, DecrStockRequest, ListLocksRequest};

use super::client::*;
use crate::support::{
    Peer, Reason, Sidecar, TestEnvironment, assert_error, build_java_command, build_program_command,
    get_reason, seconds, wait_until,
};

/// A process of `RecipePeer.java` or `kazoo_peer.py`, which list their lock types.
pub struct PeerClient(Peer);

impl PeerClient {
    async fn start(program: Command) -> Self {
        let mut peer = Peer::spawn(program);
        assert_eq!(peer.read_line().await, "ready");
        Self(peer)
    }

    pub async fn start_curator(environment: &TestEnvironment) -> Self {
        Self::start(build_java_command(
            "tests/it/locks/RecipePeer.java",
            [environment.zookeeper.address().to_string()],
        ))
        .await
    }

    pub async fn start_kazoo(environment: &TestEnvironment) -> Self {
        let mut python = build_program_command("/usr/bin/python3");
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/locks/kazoo_peer.py"));
        python.arg(environment.zookeeper.address().to_string());
        Self::start(python).await
    }

    pub async fn start_acquire(&mut self, lock_type: &str, path: &str) {
        self.0.send(&format!("acquire {lock_type} {path} 60000")).await;
    }

    pub async fn wait_until_acquired(&mut self) {
        assert_eq!(self.0.read_line().await, "true");
    }

    pub async fn acquire(&mut self, lock_type: &str, path: &str) {
        self.start_acquire(lock_type, path).await;
        self.wait_until_acquired().await;
    }

    pub async fn try_acquire(&mut self, lock_type: &str, path: &str) -> bool {
        self.0.send_request(&format!("acquire {lock_type} {path} 200")).await.parse().unwrap()
    }

    pub async fn release(&mut self, lock_type: &str, path: &str) {
        assert_eq!(self.0.send_request(&format!("release {lock_type} {path}")).await, "true");
    }
}

pub async fn wait_for_waiter_count(sidecar: &Sidecar, name: &str, expected: i32) {
    let has_waiters = async || sidecar.inspect_lock(name).await.queue_length == Some(expected);
    wait_until(&format!("{expected} waiters on {name}"), has_waiters).await
}

/// Asserts that each request waits for the peer's lock, and that the peer waits for its lease.
pub async fn assert_mutual_exclusion(
    peer: &mut PeerClient,
    lock_type: &str,
    sidecar: &Sidecar,
    requests: impl IntoIterator<Item = AcquireRequest>,
) {
    for request in requests {
        let name = &request.name.clone();
        let path = &sidecar.inspect_lock(name).await.path;
        peer.acquire(lock_type, path).await;
        assert_error(sidecar.acquire_with(with_zero_wait(request.clone())).await, Reason::LockBusy);
        assert!(sidecar.inspect_lock(name).await.holders[0].foreign);
        let waiter = sidecar.spawn_acquire(request);
        wait_for_waiter_count(sidecar, name, 1).await;
        waiter.assert_pending(sidecar).await;
        peer.release(lock_type, path).await;

        let lease = waiter.wait_for_grant().await.lease;
        assert!(!peer.try_acquire(lock_type, path).await, "{lock_type} acquired {path} while it was held");
        peer.start_acquire(lock_type, path).await;
        wait_for_waiter_count(sidecar, name, 1).await;
        sidecar.release(&lease).await;
        peer.wait_until_acquired().await;
        peer.release(lock_type, path).await;
    }
}

fn build_requests_in_all_modes(name: &str) -> [AcquireRequest; 3] {
    [build_exclusive(name), build_shared(name), build_semaphore(name, 2)]
}

#[tokio::test]
async fn curator_and_lockusher_exclude_each_other_both_ways() {
    let environment = TestEnvironment::new().await;
    let rules = ["--lock-path", "product_{id}=/product_{id}", "--lock-path", "orders=/legacy/orders/lock"];
    let sidecar =
        configure_long_session(&environment).flag("--zk-root", "/curator").args(rules).start().await;
    let mut curator = PeerClient::start_curator(&environment).await;
    // The sidecar creates this path and its ancestors.
    sidecar.release(&sidecar.acquire("orders").await).await;
    for (name, path) in
        [("lock", "/curator/lock"), ("product_7", "/product_7"), ("orders", "/legacy/orders/lock")]
    {
        assert_eq!(sidecar.inspect_lock(name).await.path, path);
        assert_mutual_exclusion(&mut curator, "mutex", &sidecar, build_requests_in_all_modes(name)).await;
    }

    let _hold = sidecar.start_hold(build_multi_lock(&["orders", "own", "product_8"])).await;
    let locks = sidecar.locks().list_locks(ListLocksRequest::default()).await.unwrap().into_inner().locks;
    assert_eq!(locks.iter().map(|lock| &lock.name).collect::<Vec<_>>(), ["orders", "own", "product_8"]);
}

#[tokio::test]
async fn concurrent_sales_with_classic_service_do_not_oversell() {
    // An oversell is only observable when an item reaches zero, so the test uses many small items.
    const ITEM_COUNT: usize = 40;
    const UNITS_PER_ITEM: i64 = 8;
    let environment = TestEnvironment::with_redis().await;
    let sidecar = configure_long_session(&environment).flag("--stock-lock", "lock").start().await;
    for item in 0..ITEM_COUNT {
        environment
            .redis()
            .query::<()>(&["SET", &format!("stock:{item}"), &UNITS_PER_ITEM.to_string()])
            .await
            .unwrap();
    }
    let address = environment.zookeeper.address().to_string();
    let mut classic =
        PeerClient::start(build_java_command("benches/peers/CuratorPeer.java", [address])).await.0;
    let (path, port) = (environment.path("lock"), environment.redis().address().port());
    let options =
        format!("path={path} items={ITEM_COUNT} callers=4 calls=400 wait=60000 redis={port} key=stock:");
    classic.send(&format!("run lock=classic {options}")).await;
    wait_until("the classic service to start", async || {
        !environment.list_lock_nodes("lock").await.is_empty()
    })
    .await;

    let (sidecar_sales, classic_done) = (Cell::new(0), Cell::new(false));
    let concurrent_sales = Cell::new(0);
    let buyers = join_all((0..4).map(async |_| {
        for item in 0..ITEM_COUNT {
            let wait = seconds(60);
            let sale =
                DecrStockRequest { stock_id: item.to_string(), quantity: 1, wait, ..Default::default() };
            let error = loop {
                let Err(error) = sidecar.stock().decr_stock(sale.clone()).await else {
                    sidecar_sales.set(sidecar_sales.get() + 1);
                    concurrent_sales.set(concurrent_sales.get() + i64::from(!classic_done.get()));
                    continue;
                };
                break error;
            };
            assert_eq!(get_reason(&error), Some(Reason::InsufficientStock), "{error}");
        }
    }));
    let (_, report) = tokio::join!(buyers, async {
        let report = classic.read_line().await;
        classic_done.set(true);
        serde_json::from_str::<serde_json::Value>(&report).unwrap()
    });

    let classic_sales: i64 =
        report["sold"].as_array().unwrap().iter().map(|item| item[1].as_i64().unwrap()).sum();
    assert_eq!(
        (report["failures"].as_u64(), sidecar_sales.get() + classic_sales),
        (Some(0), ITEM_COUNT as i64 * UNITS_PER_ITEM)
    );
    assert!(
        classic_sales >= 10 && concurrent_sales.get() >= 10,
        "{classic_sales} and {concurrent_sales:?} were sold"
    );
    for item in 0..ITEM_COUNT {
        assert_eq!(environment.redis().query::<i64>(&["GET", &format!("stock:{item}")]).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn kazoo_with_extra_lock_patterns_needs_no_recipe() {
    let environment = TestEnvironment::new().await;
    let path = format!("{}-kazoo/report", environment.root);
    let sidecar =
        configure_long_session(&environment).flag("--lock-path", format!("report={path}")).start().await;
    let mut kazoo = PeerClient::start_kazoo(&environment).await;
    assert_mutual_exclusion(&mut kazoo, "patterns", &sidecar, build_requests_in_all_modes("report")).await;

    // The sweep removes the parent under the root, but not the mapped one.
    for name in ["report", "own"] {
        sidecar.release(&sidecar.acquire(name).await).await;
    }
    environment.wait_for_no_znodes().await;
    kazoo.acquire("patterns", &path).await;
    assert_error(sidecar.try_acquire("report").await, Reason::LockBusy).assert_mentions("python-worker");
}
