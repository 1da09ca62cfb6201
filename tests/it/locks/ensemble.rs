//! Three ZooKeeper servers, with a chroot.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use zookeeper_client::Client;

use super::client::*;
use crate::{
    servers::{Proxy, ZooKeeper, ZooKeeperEnsemble, ZooKeeperOptions},
    support::{
        Reason, SidecarBuilder, TEST_TIMEOUT, assert_error, list_znodes_under, to_duration, wait_until,
    },
};

fn configure_sidecar(servers: impl std::fmt::Display, session_timeout: &str) -> SidecarBuilder {
    SidecarBuilder::new()
        .flag("--zk", format!("{servers}/team/shop"))
        .flag("--session-timeout", session_timeout)
}

#[tokio::test]
async fn leases_and_exclusion_survive_leader_kill_and_rolling_restart() {
    let ensemble = ZooKeeperEnsemble::start(ZooKeeperOptions::for_tests()).await.unwrap();
    let sidecars = start_sidecars::<3>(configure_sidecar(ensemble.addresses(), LONG_SESSION_TIMEOUT)).await;
    let lease = sidecars[0].acquire("door").await;
    let waiter = sidecars[1].spawn_acquire(build_exclusive("door"));

    let (guarded_counter, done) = (GuardedCounter::default(), Cell::new(false));
    let load = join_all(sidecars.iter().map(async |sidecar| {
        while !done.get() {
            guarded_counter.increment_under_lock(sidecar, build_exclusive("counter")).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }));
    let assert_lock_state_intact = async || {
        let before = guarded_counter.get_count();
        wait_until("further grants", async || guarded_counter.get_count() > before + 10).await;
        sidecars[0].renew_lease(&lease).await.unwrap();
        waiter.assert_pending(&sidecars[1]).await;
    };
    let faults = async {
        assert_lock_state_intact().await;
        let leader = ensemble.wait_for_leader().await.unwrap();
        for server in ensemble.servers.iter().cycle().skip(leader).take(3) {
            server.kill();
            assert_lock_state_intact().await;
            server.restart().await.unwrap();
        }
        done.set(true);
    };
    tokio::join!(load, faults);

    assert!(sidecars[0].release(&lease).await);
    sidecars[1].release(&waiter.wait_for_grant().await.lease).await;
    for sidecar in &sidecars {
        assert_eq!(sidecar.get_session_count().await, 1.0);
    }
    let zk = Client::connector().with_session_timeout(TEST_TIMEOUT);
    let zk = zk.connect(&ensemble.addresses()).await.unwrap();
    wait_until("only the root to be left", async || {
        list_znodes_under(&zk, "/team").await == ["/team/shop", "/team/shop/lockusher"]
    })
    .await;
}

#[tokio::test]
async fn partitioned_follower_confirms_no_liveness_and_failover_keeps_the_lease() {
    // The partitioned follower continues to serve reads for ten minutes.
    let options = ZooKeeperOptions::for_tests().setting("syncLimit", 3000);
    let ensemble = ZooKeeperEnsemble::start_partitionable(options).await.unwrap();
    let leader = ensemble.wait_for_leader().await.unwrap();
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    let proxies = join_all(followers.map(|index| Proxy::start(ensemble.servers[index].address()))).await;
    let proxies: Vec<_> = proxies.into_iter().map(Result::unwrap).collect();
    let failover_sidecar =
        configure_sidecar(format!("{},{}", proxies[0].address(), proxies[1].address()), "12s").start().await;
    let follower = followers[proxies.iter().position(|proxy| proxy.open_connections() > 0).unwrap()];
    let pinned_sidecar =
        configure_sidecar(ensemble.servers[follower].address(), SHORT_SESSION_TIMEOUT).start().await;
    let other = configure_sidecar(ensemble.servers[leader].address(), LONG_SESSION_TIMEOUT).start().await;
    let reader = Client::connector().with_session_timeout(TEST_TIMEOUT);
    let reader = reader.connect(&ensemble.servers[follower].address().to_string()).await.unwrap();

    let mut hold = failover_sidecar.start_hold(build_exclusive("gate")).await;
    let first = pinned_sidecar.acquire_grant(build_exclusive("door")).await;
    // A pending write at the follower would block reads too, and mask a heartbeat that only reads.
    pinned_sidecar.wait_for_published_holder("door").await;
    failover_sidecar.wait_for_published_holder("gate").await;
    ensemble.isolate(follower);
    let isolated_at = Instant::now();
    let waiter = other.spawn_acquire(build_exclusive("door"));
    let (last, reasons) = pinned_sidecar.renew_until_lost(first).await;
    assert_eq!(reasons[0], Reason::ZookeeperUnavailable);
    waiter.wait_for_grant().await.assert_granted_after(&last);
    assert_eq!(
        reader.list_children("/team/shop/lockusher/door").await.unwrap().len(),
        1,
        "the follower must still serve reads"
    );

    hold.wait_until_valid_past(isolated_at + 2 * to_duration(hold.latest.lease.ttl)).await;
    assert_error(other.try_acquire("gate").await, Reason::LockBusy);
    assert_eq!(failover_sidecar.get_session_count().await, 1.0);
}

/// The leader rejects a write from a server that no longer owns the session. But it handles session
/// revalidation ahead of its queued writes, and so can make that server the owner again first.
#[tokio::test]
async fn late_create_from_partitioned_follower_is_deleted() {
    const BACKLOG: u64 = 40;
    let options = ZooKeeperOptions::for_tests().setting("syncLimit", 3000);
    let ensemble = ZooKeeperEnsemble::start_partitionable(options).await.unwrap();
    let index = ensemble.wait_for_follower().await.unwrap();
    let (follower, leader) =
        (&ensemble.servers[index], &ensemble.servers[ensemble.wait_for_leader().await.unwrap()]);
    let proxy = Proxy::start(follower.address()).await.unwrap();
    let sidecar = configure_sidecar(proxy.address(), LONG_SESSION_TIMEOUT).start().await;
    let connect = async |server: &ZooKeeper| {
        let connector = Client::connector().with_session_timeout(10 * TEST_TIMEOUT);
        connector.connect(&server.address().to_string()).await.unwrap()
    };
    let (follower_client, reader) = (connect(follower).await, connect(leader).await);
    let get_follower_metric = async |metric: &str| -> u64 {
        let report = follower.send_four_letter_command("mntr").await.unwrap();
        report.lines().find_map(|line| line.strip_prefix(metric)?.trim().parse().ok()).unwrap()
    };
    let wait_for_outstanding_requests = async |count| {
        wait_until("outstanding requests at the follower", async || {
            get_follower_metric("zk_outstanding_requests").await == count
        })
        .await
    };
    let first = sidecar.acquire_grant(build_shared("door")).await.lease;
    sidecar.wait_for_published_holder("door").await;

    ensemble.isolate(index);
    for _ in 0..BACKLOG {
        let mut multi = follower_client.new_multi_writer();
        (0..2000).for_each(|_| multi.add_check_version("/", -1).unwrap());
        drop(multi.commit());
    }
    wait_for_outstanding_requests(BACKLOG).await;
    let second = sidecar.spawn_acquire(build_shared("door"));
    // The waiter's `create` and the `getChildren` that follows it.
    wait_for_outstanding_requests(BACKLOG + 2).await;
    let get_connection_count = async || get_follower_metric("zk_connection_request_count").await;
    let before = get_connection_count().await;
    proxy.close_connections();
    wait_until("a reconnect to the same follower", async || get_connection_count().await > before).await;
    proxy.retarget(leader.address());
    proxy.close_connections();
    let second = second.wait_for_grant().await.lease;

    ensemble.heal();
    let get_parent_stat = async || reader.check_stat("/team/shop/lockusher/door").await.unwrap().unwrap();
    wait_until("the old create to apply", async || get_parent_stat().await.cversion > 2).await;
    sidecar.release(&sidecar.acquire("gate").await).await;
    wait_until("the orphaned node to be deleted", async || get_parent_stat().await.num_children == 2).await;
    assert!(sidecar.release(&first).await && sidecar.release(&second).await);
    sidecar.acquire("door").await;
    assert_eq!(sidecar.get_session_count().await, 1.0);
}
