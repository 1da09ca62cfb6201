//! `InspectLock`, `ListLocks`, `WatchLock` and `ForceRelease`.

use futures_util::future::join_all;
use lockusher::{
    lock::MAX_OWN_NODE_WATCHES,
    proto::{
        AcquireRequest, ForceReleaseRequest, Holder, ListLocksRequest, LockMode, WatchLockRequest,
        WatchLockResponse,
    },
};
use tonic::{Status, Streaming};
use zookeeper_client::CreateMode;

use super::client::*;
use crate::{
    servers::Fault,
    support::{
        Reason, Sidecar, TestEnvironment, assert_error, to_duration, wait_for_value, wait_until, with_timeout,
    },
};

async fn force_release(sidecar: &Sidecar, name: &str, fencing_token: i64) -> Result<Holder, Status> {
    let reply = sidecar
        .locks()
        .force_release(ForceReleaseRequest { name: name.into(), fencing_token, ..Default::default() })
        .await;
    Ok(reply?.into_inner().holder.unwrap())
}

async fn watch_lock(sidecar: &Sidecar, name: &str) -> Streaming<WatchLockResponse> {
    sidecar.locks().watch_lock(WatchLockRequest { name: name.into() }).await.unwrap().into_inner()
}

async fn receive_holders(watch: &mut Streaming<WatchLockResponse>) -> Vec<Holder> {
    with_timeout("a change of holders", watch.message()).await.unwrap().unwrap().holders
}

/// Skips the empty updates that can occur between two holders.
async fn receive_holder(watch: &mut Streaming<WatchLockResponse>) -> Holder {
    wait_for_value("a holder", async || receive_holders(watch).await.pop()).await
}

#[tokio::test]
async fn inspect_returns_holder_and_queue_with_foreign_nodes_marked() {
    let environment = TestEnvironment::new().await;
    let [a, b, observer] = start_sidecars(configure_long_session(&environment)).await;
    let idle = observer.inspect_lock("door").await;
    assert_eq!((idle.holders.len(), idle.queue_length, idle.path), (0, Some(0), environment.path("door")));

    let lease = a.acquire_grant(build_with_owner("door", "first")).await.lease;
    let _reader = b
        .enqueue_waiter(&environment, AcquireRequest { owner: "second".into(), ..build_shared("door") })
        .await;
    create_foreign_node(&environment, "door", "5f2c-lock-", CreateMode::EphemeralSequential).await;
    observer.wait_for_published_holder("door").await;
    let inspection = observer.inspect_lock("door").await;
    let [holder] = &inspection.holders[..] else { panic!("{inspection:?}") };
    assert_eq!((&*holder.owner, holder.fencing_token, holder.foreign), ("first", lease.fencing_token, false));
    assert!((50..60_000).contains(&to_duration(holder.age).as_millis()), "{holder:?}");
    let queue: Vec<_> =
        inspection.queue.iter().map(|next| (&*next.owner, next.mode(), next.foreign)).collect();
    assert_eq!(queue, [("second", LockMode::Shared, false), ("foreign-owner", LockMode::Exclusive, true)]);
    assert!(!format!("{inspection:?}").contains(&lease.lease_id));
}

#[tokio::test]
async fn inspect_returns_every_shared_and_semaphore_holder() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment).flag("--fairness-window", "1m")).await;
    for request in [build_shared("page"), build_semaphore("pool", 3)] {
        let mut tokens = Vec::new();
        for sidecar in [&a, &a, &b] {
            tokens.push(sidecar.acquire_grant(request.clone()).await.lease.fencing_token);
        }
        wait_until("three holders", async || {
            let holders = b.inspect_lock(&request.name).await.holders;
            assert!(holders.iter().all(|holder| holder.permits == request.permits()));
            holders.iter().map(|holder| holder.fencing_token).eq(tokens.iter().copied())
        })
        .await;
    }
}

#[tokio::test]
async fn locks_in_use_are_listed_by_prefix_in_pages() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment)).await;
    let names = ["job/1", "job/2", "job/3", "job/库存", "job/🔒"];
    for name in names.into_iter().chain(["jo", "other"]) {
        a.acquire(name).await;
    }
    a.release(&a.acquire("job/0").await).await;
    let _waiter = b.enqueue_waiter(&environment, build_exclusive("other")).await;

    let list = async |prefix: &str, page_token| {
        let request = ListLocksRequest { prefix: prefix.into(), page_size: 2, page_token };
        b.locks().list_locks(request).await.unwrap().into_inner()
    };
    let mut page_token = String::new();
    for expected in names.chunks(2) {
        let page = list("job/", page_token).await;
        assert_eq!(page.locks.iter().map(|lock| &lock.name).collect::<Vec<_>>(), expected);
        page_token = page.next_page_token;
    }
    assert_eq!(page_token, "");
    let other = &list("o", page_token).await.locks[0];
    assert_eq!((other.holding, other.waiting), (Some(1), Some(1)));
}

#[tokio::test]
async fn hold_and_watch_lock_elect_a_leader() {
    let environment = TestEnvironment::new().await;
    let ([a, b], (observer, proxy)) = (
        start_sidecars(configure_long_session(&environment)).await,
        start_with_proxy(&environment, configure_long_session(&environment)).await,
    );
    let mut leaders = watch_lock(&observer, "leader").await;
    assert_eq!(receive_holders(&mut leaders).await, []);

    let first = a.start_hold(build_with_owner("leader", "10.0.0.1:80")).await;
    let leader = receive_holder(&mut leaders).await;
    assert_eq!((&*leader.owner, leader.fencing_token), ("10.0.0.1:80", first.latest.lease.fencing_token));

    let (second, ()) = tokio::join!(b.start_hold(build_with_owner("leader", "10.0.0.2:80")), async {
        environment.wait_for_queue_length("leader", 2).await;
        // The stream must survive the loss of its sidecar's ZooKeeper connection.
        proxy.close_connections();
        drop(first);
    });
    let successor = receive_holder(&mut leaders).await;
    assert_eq!(successor.owner, "10.0.0.2:80");
    assert!(successor.fencing_token > leader.fencing_token);
    drop(second);
    assert_eq!(receive_holders(&mut leaders).await, []);
}

#[tokio::test]
async fn watch_reports_held_while_holders_change_too_fast_to_publish() {
    let environment = TestEnvironment::new().await;
    let [sidecar, observer] =
        start_sidecars(configure_long_session(&environment).flag("--fairness-window", "0s")).await;
    let mut stream = watch_lock(&observer, "door").await;
    assert_eq!(receive_holders(&mut stream).await, []);

    let first_lease = sidecar.acquire("door").await;
    assert_eq!(receive_holder(&mut stream).await.fencing_token, first_lease.fencing_token);
    let contenders = join_all((0..8).map(|_| async {
        loop {
            sidecar.release(&sidecar.acquire("door").await).await;
        }
    }));
    let check_stream = async {
        sidecar.wait_for_gauge("waiters", 8).await;
        sidecar.release(&first_lease).await;
        let mut unpublished_count = 0;
        while unpublished_count < 10 {
            let holders = receive_holders(&mut stream).await;
            assert_eq!(holders.len(), 1, "{holders:?}");
            unpublished_count += usize::from(holders[0].fencing_token == 0);
        }
        assert_eq!(observer.inspect_lock("door").await.holders.len(), 1);
    };
    tokio::select! {
        _ = contenders => unreachable!(),
        () = with_timeout("holders without a token", check_stream) => {}
    }
}

#[tokio::test]
async fn watch_survives_connection_loss_during_a_read() {
    let environment = TestEnvironment::new().await;
    let (holder, (observer, proxy)) = (
        configure_long_session(&environment).start().await,
        start_with_proxy(&environment, configure_long_session(&environment)).await,
    );
    let mut leaders = watch_lock(&observer, "leader").await;
    assert_eq!(receive_holders(&mut leaders).await, []);

    let cut = proxy.on_request("/leader/", Fault::Cut);
    let _hold = holder.start_hold(build_with_owner("leader", "10.0.0.1:80")).await;
    with_timeout("the connection to close", cut.wait_for_match()).await.unwrap();
    assert_eq!(receive_holder(&mut leaders).await.owner, "10.0.0.1:80");
}

#[tokio::test]
async fn force_release_notifies_holder_and_grants_next_after_ttl() {
    let environment = TestEnvironment::new().await;
    let (a, b) = (
        configure_short_session(&environment).start().await,
        configure_long_session(&environment).start().await,
    );
    let mut hold = a.start_hold(build_with_owner("door", "stuck")).await;
    let waiter = b.enqueue_waiter(&environment, build_exclusive("door")).await;
    let token = hold.latest.lease.fencing_token;
    let holder = force_release(&b, "door", token).await.unwrap();
    assert_eq!((&*holder.owner, holder.force_release_requested), ("stuck", true));

    assert_error(hold.wait_for_error().await, Reason::LeaseLost).assert_mentions("force-released");
    let next = waiter.wait_for_grant().await;
    next.assert_granted_after(&hold.latest);
    assert_error(force_release(&a, "door", token).await, Reason::NoSuchHolder);
    b.renew_lease(&next.lease).await.unwrap();
}

#[tokio::test]
async fn force_release_revokes_only_the_lease_with_that_token() {
    let environment = TestEnvironment::new().await;
    let [a, b] = start_sidecars(configure_long_session(&environment).flag("--fairness-window", "1m")).await;
    let retained_lease = a.acquire_grant(build_shared("page")).await.lease;
    a.wait_for_published_holder("page").await;
    let revoked = a.acquire_grant(build_shared("page")).await;
    force_release(&b, "page", revoked.lease.fencing_token).await.unwrap();
    let (revoked, _) = a.renew_until_lost(revoked).await;
    a.renew_lease(&retained_lease).await.unwrap();

    let writer = b.enqueue_waiter(&environment, build_exclusive("page")).await;
    a.release(&retained_lease).await;
    writer.assert_pending(&b).await;
    a.release(&revoked.lease).await;
    writer.wait_for_grant().await;
}

#[tokio::test]
async fn a_foreign_holder_is_not_force_released() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    create_foreign_node(&environment, "door", "x-lock-", CreateMode::EphemeralSequential).await;
    let holder = receive_holder(&mut watch_lock(&sidecar, "door").await).await;
    assert_eq!((&*holder.owner, holder.foreign), ("foreign-owner", true));
    assert_error(force_release(&sidecar, "door", holder.fencing_token).await, Reason::ForeignHolder)
        .assert_mentions("foreign-owner");
    assert_eq!(environment.list_lock_nodes("door").await.len(), 1);
}

#[tokio::test]
async fn holders_over_the_watch_limit_detect_force_release_and_node_deletion() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let names = Vec::from_iter((0..MAX_OWN_NODE_WATCHES).map(|index| index.to_string()));
    join_all(names.iter().map(|name| sidecar.acquire(name))).await;
    join_all(names.iter().map(|name| sidecar.wait_for_published_holder(name))).await;

    let (mut revoked, mut deleted) = (
        sidecar.start_hold(build_exclusive("door")).await,
        sidecar.start_hold(build_exclusive("gate")).await,
    );
    force_release(&sidecar, "door", revoked.latest.lease.fencing_token).await.unwrap();
    assert_error(revoked.wait_for_error().await, Reason::LeaseLost).assert_mentions("force-released");
    sidecar.wait_for_published_holder("gate").await;
    delete_lock_node(&environment, "gate", 0).await;
    assert_error(deleted.wait_for_error().await, Reason::LeaseLost).assert_mentions("deleted");
}
