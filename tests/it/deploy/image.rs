//! Builds the Dockerfile's final stage with buildah, from the debug binary, and runs it.

use std::{fs, os::unix::fs::MetadataExt};

use lockusher::proto::{
    AcquireRequest, lock_service_client::LockServiceClient, stock_service_client::StockServiceClient,
};

use crate::{
    servers::Sandbox,
    stock::client::{StockClient, build_set},
    support::{Peer, TestEnvironment, build_program_command, http_get, wait_until},
};

/// Returns the user id of the process that listens on `address`, which is on 127.0.0.1.
fn get_listener_uid(address: &str) -> u32 {
    let port: u16 = address.rsplit_once(':').unwrap().1.parse().unwrap();
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    let listener =
        sockets.lines().find(|line| line.contains(&format!("0100007F:{port:04X} 00000000:0000 0A")));
    listener.unwrap().split_whitespace().nth(7).unwrap().parse().unwrap()
}

#[tokio::test]
async fn final_stage_locks_and_sells_as_non_root_user() {
    let (environment, directory) = (TestEnvironment::with_redis().await, Sandbox::new("image").unwrap());
    let is_root = fs::metadata(directory.path()).unwrap().uid() == 0;
    let mut command = build_program_command(if is_root { "env" } else { "sudo" });
    command.args((!is_root).then_some("--non-interactive"));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/deploy/run-image.sh"));
    command.arg(directory.path()).arg(env!("CARGO_BIN_EXE_lockusher")).args([
        &format!("--env=LOCKUSHER_ZK={}", environment.zookeeper.address()),
        &format!("--env=LOCKUSHER_ZK_ROOT={}", environment.root),
        &format!("--env=LOCKUSHER_REDIS={}", environment.redis().url()),
        "--env=LOCKUSHER_LISTEN=127.0.0.1:0",
        "--env=LOCKUSHER_ADMIN_LISTEN=127.0.0.1:0",
    ]);
    let mut container = Peer::spawn(command);
    let line = container.read_line().await;
    let addresses = line.strip_prefix("listening on ").and_then(|rest| rest.split_once(", admin on "));
    let (address, admin_address) = addresses.expect(&line);
    assert_eq!(get_listener_uid(address), 65532);
    wait_until("the container to be ready", async || {
        http_get(admin_address, "/readyz").await.unwrap().0 == 200
    })
    .await;

    let url = format!("http://{address}");
    let mut locks = LockServiceClient::connect(url.clone()).await.unwrap();
    locks.acquire(AcquireRequest { name: "door".into(), ..Default::default() }).await.unwrap();
    assert_eq!(environment.list_lock_nodes("door").await.len(), 1);
    let stock = StockClient(StockServiceClient::connect(url).await.unwrap());
    stock.set(build_set("hat", 5)).await.unwrap();
    stock.sell("hat", 2, "order-1").await.unwrap();
    assert_eq!(environment.redis().query::<u8>(&["GET", "stock:hat"]).await, Ok(3));
    assert!(container.wait_for_exit().await.success());
}
