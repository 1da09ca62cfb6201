//! `--lock-caching`: the root's marker, and deferred release.

use std::time::{Duration, Instant};

use zookeeper_client::{Acls, CreateMode};

use super::client::*;
use crate::{
    servers::{Direction, Fault},
    support::{Reason, Sidecar, SidecarBuilder, TestEnvironment, assert_error},
};

const CACHING_ON: &str = "lock caching is on";

fn configure_caching(environment: &TestEnvironment) -> SidecarBuilder {
    configure_long_session(environment).flag("--lock-caching", "on")
}

/// Uses the default root, with the environment's root as the chroot.
fn configure_default_root(environment: &TestEnvironment) -> SidecarBuilder {
    let address = format!("{}{}", environment.zookeeper.address(), environment.root);
    configure_long_session(environment).without("--zk-root").flag("--zk", address)
}

/// Acquires `name`, and returns whether its node under the default root has the tag.
async fn has_deferred_node(environment: &TestEnvironment, sidecar: &Sidecar, name: &str) -> bool {
    sidecar.acquire(name).await;
    environment.list_lock_nodes(&format!("lockusher/{name}")).await[0].contains("-deferred-")
}

#[tokio::test]
async fn auto_caches_names_without_rule_under_new_default_root() {
    let environment = TestEnvironment::new().await;
    let builder = configure_default_root(&environment)
        .flag("--lock-path", "mapped=/lockusher/mapped")
        .flag("--lock-recipe", "declared=curator-mutex");
    let _creator = builder.start().await;
    let sidecar = builder.start().await;
    sidecar.wait_for_log(CACHING_ON).await;
    let root_data = environment.get_zookeeper_client().await.get_data(&environment.path("lockusher")).await;
    assert_eq!(root_data.unwrap().0, br#"{"lockusher":1,"lock_caching":true}"#);
    assert!(has_deferred_node(&environment, &sidecar, "plain").await);
    assert!(!has_deferred_node(&environment, &sidecar, "mapped").await);
    assert!(!has_deferred_node(&environment, &sidecar, "declared").await);

    let sidecar = builder.flag("--lock-caching", "off").start().await;
    sidecar.wait_for_log("lock caching is off: --lock-caching is off").await;
    assert!(!has_deferred_node(&environment, &sidecar, "other").await);
    environment.start_sidecar().await.wait_for_log("lock caching is off: --zk-root is not the default").await;
}

#[tokio::test]
async fn root_of_older_release_stays_unmarked_and_needs_on() {
    let environment = TestEnvironment::new().await;
    let (client, root) = (environment.get_zookeeper_client().await, environment.path("lockusher"));
    // The older release creates the root with no data.
    client.mkdir(&root, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
    let sidecar = configure_default_root(&environment).flag("--lock-caching", "on").start().await;
    assert!(has_deferred_node(&environment, &sidecar, "first").await);

    let sidecar = configure_default_root(&environment).start().await;
    sidecar.wait_for_log("lock caching is off: an older release may use the root").await;
    assert!(!has_deferred_node(&environment, &sidecar, "second").await);
    assert_eq!(client.get_data(&root).await.unwrap().0, b"");
}

#[tokio::test]
async fn try_once_after_release_is_granted_through_any_sidecar() {
    let environment = TestEnvironment::new().await;
    let (releaser, proxy) = start_with_proxy(&environment, configure_caching(&environment)).await;
    let other = configure_long_session(&environment).flag("--lock-caching", "off").start().await;
    // The delete reaches ZooKeeper after the other sidecar's listing.
    proxy.inject(Fault::Delay(Direction::Requests, Duration::from_millis(20)));
    let mut last_token = 0;
    for index in 0..40 {
        for _ in 0..=index % 3 {
            let lease = releaser.acquire("job").await;
            assert!(std::mem::replace(&mut last_token, lease.fencing_token) < lease.fencing_token);
            assert!(releaser.release(&lease).await);
        }
        let sidecar = [&other, &releaser][index % 2];
        let lease = sidecar.try_acquire("job").await.unwrap();
        assert!(std::mem::replace(&mut last_token, lease.fencing_token) < lease.fencing_token);
        sidecar.release(&lease).await;
    }
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn try_once_is_busy_behind_holder_and_creates_untagged_node() {
    let environment = TestEnvironment::new().await;
    let [first, second] = start_sidecars(configure_caching(&environment)).await;
    first.acquire_with(build_with_owner("job", "billing-1")).await.unwrap();
    for sidecar in [&first, &second] {
        assert_error(sidecar.try_acquire("job").await, Reason::LockBusy).assert_mentions("billing-1");
    }
    first.try_acquire("cron").await.unwrap();
    assert!(!environment.list_lock_nodes("cron").await[0].contains("deferred"));
    assert_error(second.try_acquire("cron").await, Reason::LockBusy);
}

#[tokio::test]
async fn try_once_waits_for_a_bounded_time_behind_node_that_is_never_deleted() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_caching(&environment).start().await;
    let client = environment.get_zookeeper_client().await;
    client
        .mkdir(&environment.path("job"), &CreateMode::Persistent.with_acls(Acls::anyone_all()))
        .await
        .unwrap();
    let prefix = environment.path(&format!("job/_c_{}-deferred-lock-", uuid::Uuid::nil()));
    let options = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
    client.create(&prefix, br#"{"lockusher":1,"owner":"crashed-1"}"#, &options).await.unwrap();

    let started_at = Instant::now();
    assert_error(sidecar.try_acquire("job").await, Reason::LockBusy).assert_mentions("crashed-1");
    assert!(started_at.elapsed() >= Duration::from_millis(2500));
}

#[tokio::test]
async fn exclusion_holds_among_sidecars_with_different_caching_modes() {
    let environment = TestEnvironment::new().await;
    let [first, second] = start_sidecars(configure_caching(&environment)).await;
    let third = configure_long_session(&environment).start().await;
    let counter = GuardedCounter::default();
    let increment = async |sidecar: &Sidecar| {
        for _ in 0..100 {
            counter.increment_under_lock(sidecar, build_exclusive("stock:hat")).await;
        }
    };
    tokio::join!(increment(&first), increment(&second), increment(&third));
    assert_eq!(counter.get_count(), 300);
    environment.wait_for_no_znodes().await;
}
