//! The remedy in docs/operations.md for an ensemble that has lost its history.

use std::fs;

use futures_util::future::try_join_all;

use crate::{
    servers::{ZooKeeper, ZooKeeperEnsemble, ZooKeeperOptions},
    support::SidecarBuilder,
};

#[tokio::test]
async fn raising_accepted_epoch_makes_new_tokens_exceed_old_tokens() {
    let ensemble = ZooKeeperEnsemble::start(ZooKeeperOptions::for_tests()).await.unwrap();
    let acquire_token = async || {
        let sidecar = SidecarBuilder::new().flag("--zk", ensemble.addresses()).start().await;
        let lease = sidecar.acquire("door").await;
        sidecar.release(&lease).await;
        lease.fencing_token
    };
    // A token from an ensemble in epoch 40.
    let max_old_token: i64 = (40 << 44) + 123_456_789;
    assert!(acquire_token().await < max_old_token);

    ensemble.servers.iter().for_each(|server| server.kill());
    for server in &ensemble.servers {
        let epoch = (max_old_token >> 44) + 1;
        fs::write(server.directory().join("data/version-2/acceptedEpoch"), format!("{epoch}\n")).unwrap();
    }
    try_join_all(ensemble.servers.iter().map(ZooKeeper::restart)).await.unwrap();
    assert!(acquire_token().await > max_old_token);
}
