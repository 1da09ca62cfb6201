//! Many concurrent listings and watches.

use futures_util::future::join_all;
use lockusher::proto::{ListLocksRequest, ListStockRequest, WatchLockRequest, stock_operation::Operation};
use tokio::task::JoinSet;
use zookeeper_client::{Acls, CreateMode};

use super::CappedSidecar;
use crate::{
    locks::client::{build_exclusive, build_with_owner},
    servers::Direction,
    stock::client::*,
    support::{TestEnvironment, with_timeout},
};

#[tokio::test]
async fn concurrent_stock_listings_and_sales_all_succeed() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar =
        CappedSidecar::start_with(environment.sidecar_builder().flag("--stock-lock", "none"), 128).await;
    let client = StockClient::at(&sidecar);
    client.apply_all((0..5_000).map(|id| Operation::Set(build_set(&id.to_string(), 1_000_000)))).await;
    let mut listings = JoinSet::new();
    for (index, client) in std::iter::repeat_n(client.clone(), 350).enumerate() {
        // Ten page sizes, so that not all callers share one read.
        let request = ListStockRequest { page_size: 1_000 - index as i32 % 10, ..Default::default() };
        listings.spawn(async move { client.list(request).await.unwrap().items.len() });
    }
    let sales = async {
        loop {
            client.sell("0", 1, "").await.unwrap();
        }
    };
    let item_counts =
        tokio::select! { item_counts = listings.join_all() => item_counts, never = sales => never };
    assert!(item_counts.iter().all(|&count| count > 990), "{item_counts:?}");
    sidecar.wait_for_empty_class("read").await;
    sidecar.assert_peak_within_limit();
}

#[tokio::test]
async fn concurrent_lock_listings_share_reads() {
    const LISTING_COUNT: usize = 1_000;
    let environment = TestEnvironment::new().await;
    let proxy = environment.zookeeper_proxy().await;
    let holder = CappedSidecar::start(&environment, 64).await;
    let sidecar =
        CappedSidecar::start_with(environment.sidecar_builder().flag("--zk", proxy.address()), 64).await;
    let names = Vec::from_iter((0..5_000).map(|index| format!("{index:04}")));
    for names in names.chunks(100) {
        let names = names.to_vec();
        holder.acquire_with(lockusher::proto::AcquireRequest { names, ..build_exclusive("") }).await.unwrap();
    }
    let reads = proxy.count_matches(Direction::Requests, "/0000");
    let pages = join_all(
        (0..LISTING_COUNT).map(async |_| sidecar.locks().list_locks(ListLocksRequest::default()).await),
    );
    for page in pages.await {
        assert!(page.unwrap().into_inner().locks.iter().map(|lock| &lock.name).eq(&names[..100]));
    }
    assert!((1..LISTING_COUNT / 10).contains(&reads.count()), "{} reads", reads.count());
    sidecar.assert_peak_within_limit();
    holder.assert_peak_within_limit();
}

#[tokio::test]
async fn watchers_of_lock_with_long_queue_share_reads() {
    let environment = TestEnvironment::new().await;
    let proxy = environment.zookeeper_proxy().await;
    let holder = environment.sidecar_builder().flag("--session-timeout", "20m").start().await;
    let sidecar =
        CappedSidecar::start_with(environment.sidecar_builder().flag("--zk", proxy.address()), 128).await;
    let lease = holder.acquire_with(build_with_owner("door", "first")).await.unwrap();
    let zookeeper = environment.get_zookeeper_client().await;
    let options = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
    let path = environment.path("door/_c_00000000-0000-0000-0000-000000000000-lock-");
    for created in join_all((0..1_000).map(|_| zookeeper.create(&path, b"second", &options))).await {
        created.unwrap();
    }
    let idle_kib = sidecar.read_peak_kib();
    let watchers = join_all((0..4_000).map(async |_| {
        let request = WatchLockRequest { name: "door".into() };
        let mut changes = sidecar.locks().watch_lock(request).await.unwrap().into_inner();
        assert_eq!(changes.message().await.unwrap().unwrap().holders[0].owner, "first");
        changes
    }));
    let watchers = with_timeout("the first messages", watchers).await;

    let reads = proxy.count_matches(Direction::Requests, "/door");
    assert!(holder.release(&lease).await);
    for mut changes in watchers {
        while with_timeout("the change", changes.message()).await.unwrap().unwrap().holders[0].owner
            != "second"
        {}
    }
    assert!((1..40).contains(&reads.count()), "{} reads", reads.count());
    println!("4000 watchers take {} KiB", sidecar.read_peak_kib() - idle_kib);
    sidecar.wait_for_empty_class("read").await;
    sidecar.assert_peak_within_limit();
}

#[tokio::test]
async fn new_watcher_of_watched_lock_sees_its_own_write() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let start_watch = async || {
        let request = WatchLockRequest { name: "door".into() };
        let mut changes = sidecar.locks().watch_lock(request).await.unwrap().into_inner();
        (with_timeout("the first message", changes.message()).await.unwrap().unwrap().holders, changes)
    };
    let _earlier_watcher = start_watch().await;
    for _ in 0..3 {
        let lease = sidecar.acquire("door").await;
        assert_eq!(start_watch().await.0.len(), 1);
        assert!(sidecar.release(&lease).await);
        assert_eq!(start_watch().await.0, []);
    }
}
