//! Overflow of ZooKeeper's 32-bit sequence counter, after which sequence numbers give no order.

use std::fs;

use futures_util::future::join_all;
use zookeeper_client::CreateMode;

use super::client::*;
use crate::{
    servers::ZooKeeperOptions,
    support::{Reason, TestEnvironment, assert_error, build_java_command, run},
};

#[tokio::test]
async fn exclusion_survives_sequence_counter_exhaustion() {
    let counters = [
        ("near_limit", 1_999_999_990),
        ("max_minus_3", i32::MAX - 3),
        ("max_minus_1", i32::MAX - 1),
        ("max_with_holder", i32::MAX),
        ("max_empty", i32::MAX),
    ];
    let environment = TestEnvironment::with_dedicated_zookeeper(ZooKeeperOptions::for_tests()).await;
    environment.zookeeper.kill();
    let data = environment.zookeeper.directory().join("data");
    fs::remove_dir_all(&data).unwrap();
    let znodes = counters.map(|(lock, counter)| format!("{}={counter}", environment.path(lock)));
    let arguments = [data.display().to_string(), format!("{}=0", environment.root)].into_iter().chain(znodes);
    run(build_java_command("tests/it/locks/SequenceSnapshot.java", arguments)).await.expect_success();
    environment.zookeeper.restart().await.unwrap();
    let sidecars =
        start_sidecars::<3>(configure_long_session(&environment).flag("--fairness-window", "0s")).await;

    for (lock, suffix) in [("max_minus_1", "2147483646"), ("max_with_holder", "2147483647")] {
        let foreign_node =
            create_foreign_node(&environment, lock, "x-lock-", CreateMode::EphemeralSequential).await;
        assert!(foreign_node.ends_with(suffix), "{foreign_node}");
        let waiter = sidecars[0].spawn_acquire(build_exclusive(lock));
        assert_error(sidecars[1].try_acquire(lock).await, Reason::LockBusy);
        waiter.assert_pending(&sidecars[0]).await;
        environment.get_zookeeper_client().await.delete(&foreign_node, None).await.unwrap();
        sidecars[0].release(&waiter.wait_for_grant().await.lease).await;
    }

    for (lock, _) in counters {
        let guarded_counter = GuardedCounter::default();
        join_all(sidecars.iter().cycle().take(6).map(async |sidecar| {
            for _ in 0..10 {
                guarded_counter.increment_under_lock(sidecar, build_exclusive(lock)).await;
            }
        }))
        .await;
        assert_eq!(guarded_counter.get_count(), 60);
        sidecars[0].acquire(lock).await;
        assert!(
            environment.list_lock_nodes(lock).await[0].contains("-lock-00000"),
            "the counter of {lock} did not restart"
        );
    }
}

#[tokio::test]
async fn foreign_node_with_negative_sequence_blocks_waiters() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    for (lock, child) in [
        ("curator", "_c_0b1e6a52-6f0c-4d0e-9a55-0d1f6d3c2b10-lock--2147483648"),
        ("kazoo", "5f2c__lock__-2147483647"),
        ("short", "5f2c__lock__-000000001"),
    ] {
        let foreign_node = create_foreign_node(&environment, lock, child, CreateMode::Ephemeral).await;
        let waiter = sidecar.enqueue_waiter(&environment, build_exclusive(lock)).await;
        waiter.assert_pending(&sidecar).await;
        environment.get_zookeeper_client().await.delete(&foreign_node, None).await.unwrap();
        waiter.wait_for_grant().await;
    }
}
