//! `--lock-recipe` and `INCOMPATIBLE_RECIPE`, against real Curator and kazoo clients.

use lockusher::proto::{DecrStockRequest, ForceReleaseRequest, LockMode, WatchLockRequest};
use tonic::Status;
use zookeeper_client::CreateMode;

use super::{
    client::*,
    peers::{PeerClient, assert_mutual_exclusion, wait_for_waiter_count},
};
use crate::support::{Reason, Sidecar, TestEnvironment, assert_error, seconds, wait_until};

/// Restocks and sells one unit of `item`, whose lock has the same name.
async fn sell_unit(environment: &TestEnvironment, sidecar: &Sidecar, item: &str) -> Result<(), Status> {
    environment.redis().query::<()>(&["SET", &format!("stock:{item}"), "100"]).await.unwrap();
    let request =
        DecrStockRequest { stock_id: item.into(), quantity: 1, wait: seconds(60), ..Default::default() };
    sidecar.stock().decr_stock(request).await.map(drop)
}

async fn start_sidecar(environment: &TestEnvironment, recipe_rules: &str) -> Sidecar {
    configure_long_session(environment)
        .flag("--lock-recipe", recipe_rules)
        .flag("--stock-lock", "{id}")
        .start()
        .await
}

/// While the peer holds the lock `name` as `lock_type`, `sidecar` rejects all modes and sales.
async fn assert_incompatible(
    environment: &TestEnvironment,
    peer: &mut PeerClient,
    sidecar: &Sidecar,
    (name, lock_type, recipe): (&str, &str, &str),
) {
    let path = environment.path(name);
    peer.acquire(lock_type, &path).await;
    let children = environment.list_lock_nodes(name).await;
    for request in [
        build_exclusive(name),
        with_zero_wait(build_shared(name)),
        build_semaphore(name, 2),
        build_multi_lock(&["other", name]),
    ] {
        let error = assert_error(sidecar.acquire_with(request).await, Reason::IncompatibleRecipe)
            .assert_mentions(&children[0])
            .assert_mentions(&format!("--lock-recipe \"{name}={recipe}\""));
        assert_eq!((&*error.details["recipe"], &error.details["child"]), (recipe, &children[0]));
    }
    assert_error(sell_unit(environment, sidecar, name).await, Reason::IncompatibleRecipe);
    environment.wait_for_queue_length(name, 1).await;
    peer.release(lock_type, &path).await;
    sidecar.release(&sidecar.acquire(name).await).await;
}

/// A sale's cached lease is released for the peer, although sales continue to use the item.
async fn assert_cached_lease_yields(
    environment: &TestEnvironment,
    peer: &mut PeerClient,
    sidecar: &Sidecar,
    (name, lock_type): (&str, &str),
) {
    let path = environment.path(name);
    sell_unit(environment, sidecar, name).await.unwrap();
    let sell_continuously = async {
        loop {
            sell_unit(environment, sidecar, name).await.unwrap();
        }
    };
    tokio::select! {
        () = peer.acquire(lock_type, &path) => {}
        () = sell_continuously => {}
    }
    assert!(sidecar.inspect_lock(name).await.holders[0].foreign);
    peer.release(lock_type, &path).await;
}

#[tokio::test]
async fn curator_read_write_lock_and_leader_latch_share_paths() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = start_sidecar(&environment, "rw_{id}=curator-read-write, latch_{id} = Curator-Latch").await;
    let mut curator = PeerClient::start_curator(&environment).await;

    for (name, lock_type) in [("rw_write", "write"), ("latch_leader", "latch")] {
        let requests = [build_exclusive(name), build_shared(name), build_semaphore(name, 2)];
        assert_mutual_exclusion(&mut curator, lock_type, &sidecar, requests).await;
        assert_cached_lease_yields(&environment, &mut curator, &sidecar, (name, lock_type)).await;
    }
    let requests = [build_exclusive("rw_read"), build_semaphore("rw_read", 2)];
    assert_mutual_exclusion(&mut curator, "read", &sidecar, requests).await;
    assert_curator_readers_are_shared(&environment, &mut curator, &sidecar).await;
    assert_latch_acquires_after_long_hold(&environment, &mut curator, &sidecar).await;

    // One lease on locks with three recipes excludes the client of each.
    let locks = [("plain", "mutex"), ("rw_multi", "write"), ("latch_multi", "latch")];
    let mut hold = sidecar.start_hold(build_multi_lock(&locks.map(|(name, _)| name))).await;
    for (name, lock_type) in locks {
        assert!(!curator.try_acquire(lock_type, &environment.path(name)).await, "{name}");
    }
    let fencing_token = sidecar.wait_for_published_holder("rw_multi").await.fencing_token;
    let request = ForceReleaseRequest { name: "rw_multi".into(), fencing_token, ..Default::default() };
    sidecar.locks().force_release(request).await.unwrap();
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("force-released");

    for case in [
        ("undeclared_1", "write", "curator-read-write"),
        ("undeclared_2", "read", "curator-read-write"),
        ("undeclared_3", "latch", "curator-latch"),
        ("rw_mismatch", "mutex", "curator-mutex"),
        ("latch_mismatch", "write", "curator-read-write"),
    ] {
        assert_incompatible(&environment, &mut curator, &sidecar, case).await;
    }

    // A successor that ignores our node acquires at once, so our lease is revoked.
    let mut hold = sidecar.start_hold(build_exclusive("rw_revoked")).await;
    curator.acquire("latch", &environment.path("rw_revoked")).await;
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("rw_revoked=curator-latch");
}

async fn assert_curator_readers_are_shared(
    environment: &TestEnvironment,
    curator: &mut PeerClient,
    sidecar: &Sidecar,
) {
    let (name, path) = ("rw_shared", environment.path("rw_shared"));
    let lease = sidecar.acquire_grant(build_shared(name)).await.lease;
    curator.acquire("read", &path).await;
    sidecar.release(&lease).await;
    sell_unit(environment, sidecar, name).await.unwrap();
    let holder = sidecar.inspect_lock(name).await.holders.remove(0);
    assert_eq!((holder.foreign, holder.mode()), (true, LockMode::Shared));
    let request = ForceReleaseRequest { name: name.into(), fencing_token: 0, ..Default::default() };
    assert_error(sidecar.locks().force_release(request).await, Reason::ForeignHolder);
    curator.release("read", &path).await;

    // A writer that downgrades admits our readers, but not our writers.
    curator.acquire("write", &path).await;
    curator.acquire("read", &path).await;
    assert_error(sidecar.acquire_with(with_zero_wait(build_shared(name))).await, Reason::LockBusy);
    curator.release("write", &path).await;
    sidecar.release(&sidecar.acquire_grant(with_zero_wait(build_shared(name))).await.lease).await;
    assert_error(sidecar.try_acquire(name).await, Reason::LockBusy);
    curator.release("read", &path).await;
}

/// `LeaderLatch` loses its watch if the data of its predecessor changes.
async fn assert_latch_acquires_after_long_hold(
    environment: &TestEnvironment,
    curator: &mut PeerClient,
    sidecar: &Sidecar,
) {
    let (name, path) = ("latch_long", environment.path("latch_long"));
    let first_lease = sidecar.acquire(name).await;
    let waiter = sidecar.enqueue_waiter(environment, build_with_owner(name, "second")).await;
    curator.start_acquire("latch", &path).await;
    wait_for_waiter_count(sidecar, name, 2).await;
    wait_for_watches(environment, name, 1..2, 1).await;
    sidecar.release(&first_lease).await;
    let lease = waiter.wait_for_grant().await.lease;
    // Once a later lease is published, the delay for publishing this one has elapsed too.
    sidecar.acquire("later").await;
    sidecar.wait_for_published_holder("later").await;

    let mut updates = sidecar.locks().watch_lock(WatchLockRequest { name: name.into() }).await.unwrap();
    let holder = updates.get_mut().message().await.unwrap().unwrap().holders.remove(0);
    assert_eq!((&*holder.owner, holder.fencing_token), ("second", lease.fencing_token));
    let request =
        ForceReleaseRequest { name: name.into(), fencing_token: lease.fencing_token, ..Default::default() };
    assert_error(sidecar.locks().force_release(request).await, Reason::IncompatibleRecipe);
    sidecar.release(&lease).await;
    curator.wait_until_acquired().await;
    curator.release("latch", &path).await;
}

#[tokio::test]
async fn unmodified_kazoo_locks_and_election_share_paths() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = start_sidecar(&environment, "py_{id}=kazoo,rw=curator-read-write").await;
    let mut kazoo = PeerClient::start_kazoo(&environment).await;

    for (name, lock_type) in [("py_lock", "lock"), ("py_write", "write"), ("py_election", "election")] {
        let requests = [build_exclusive(name), build_shared(name), build_semaphore(name, 2)];
        assert_mutual_exclusion(&mut kazoo, lock_type, &sidecar, requests).await;
        assert_cached_lease_yields(&environment, &mut kazoo, &sidecar, (name, lock_type)).await;
    }
    let requests = [build_exclusive("py_read"), build_semaphore("py_read", 2)];
    assert_mutual_exclusion(&mut kazoo, "read", &sidecar, requests).await;
    kazoo.acquire("read", &environment.path("py_read")).await;
    sidecar.acquire_grant(with_zero_wait(build_shared("py_read"))).await;
    assert_cached_lease_yields(&environment, &mut kazoo, &sidecar, ("py_sales", "read")).await;

    // A parent that the sidecar created outlives the sweep, and is no container.
    let path = environment.path("py_parent");
    sidecar.release(&sidecar.acquire("py_parent").await).await;
    kazoo.acquire("lock", &path).await;
    kazoo.release("lock", &path).await;
    for name in ["py_parent", "swept"] {
        sidecar.release(&sidecar.acquire(name).await).await;
    }
    let swept_path = environment.path("swept");
    wait_until("the sweep", async || !environment.list_znodes().await.contains(&swept_path)).await;
    kazoo.acquire("lock", &path).await;

    for case in [("plain_1", "lock", "kazoo"), ("plain_2", "read", "kazoo"), ("rw", "election", "kazoo")] {
        assert_incompatible(&environment, &mut kazoo, &sidecar, case).await;
    }
}

#[tokio::test]
async fn semaphore_on_latch_path_grants_permits_without_data_changes() {
    let environment = TestEnvironment::new().await;
    let [first, second] =
        start_sidecars(configure_long_session(&environment).flag("--lock-recipe", "pool=curator-latch"))
            .await;
    let request = build_semaphore("pool", 2);
    let (lease_1, lease_2) =
        (first.acquire_grant(request.clone()).await, first.acquire_grant(request.clone()).await);
    let waiter_1 = first.enqueue_waiter(&environment, request.clone()).await;
    let waiter_2 = second.enqueue_waiter(&environment, request).await;
    first.release(&lease_1.lease).await;
    waiter_1.wait_for_grant().await;
    waiter_2.assert_pending(&second).await;
    first.release(&lease_2.lease).await;
    waiter_2.wait_for_grant().await;
}

#[tokio::test]
async fn incompatible_successor_rejects_waiters_and_revokes_holder() {
    let environment = TestEnvironment::new().await;
    let rule = format!("job={}", environment.path("job"));
    let sidecar = configure_long_session(&environment).flag("--lock-path", rule).start().await;
    let mut hold = sidecar.start_hold(build_exclusive("job")).await;
    sidecar.wait_for_published_holder("job").await;
    let waiter = sidecar.enqueue_waiter(&environment, build_exclusive("job")).await;
    create_foreign_node(&environment, "job", "_c_1-__WRIT__", CreateMode::EphemeralSequential).await;
    assert_error(waiter.wait_for_result().await, Reason::IncompatibleRecipe);
    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("job=curator-read-write");
}

#[tokio::test]
async fn invalid_lock_recipe_fails_startup() {
    let environment = TestEnvironment::new().await;
    for (rules, expected_cause) in [
        ("job", "NAME=RECIPE"),
        ("=kazoo", "empty"),
        ("job=", "unknown recipe"),
        ("job=curator latch", "curator-mutex, curator-read-write, curator-latch, kazoo"),
        ("job_{ID}=kazoo", "lower case"),
        ("job=kazoo, job =curator-latch", "unreachable"),
        ("job_{id}=kazoo,job_1=curator-latch", "more specific rule first"),
        ("/jobs/report=kazoo", "use 'report=kazoo'"),
    ] {
        let builder = environment.sidecar_builder().flag("--lock-path", "report=/jobs/report");
        let message = builder.flag("--lock-recipe", rules).run_until_failure().await;
        assert!(message.contains("--lock-recipe") && message.contains(expected_cause), "{rules}: {message}");
    }
}
