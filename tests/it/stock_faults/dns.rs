//! The hostnames of ZooKeeper and Redis resolve to a new address.

use std::{
    fs::File,
    io::Write,
    net::SocketAddr,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::future::join_all;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::fixture::*;
use crate::servers::{Port, RedisOptions, Sandbox};

#[tokio::test]
async fn hostnames_are_resolved_again_on_reconnect() {
    let environment = start_with_stock(10, RedisOptions::default()).await;
    let (directory, port) =
        (Sandbox::new("hosts").unwrap(), [Port::reserve().unwrap(), Port::reserve().unwrap()]);
    let move_to = async |ip: &str| {
        // nss_wrapper reloads the file only if its mtime in seconds differs.
        let hosts = File::create(directory.path().join("new")).unwrap();
        writeln!(&hosts, "{ip} servers.test").unwrap();
        hosts.set_modified(UNIX_EPOCH + Duration::from_secs(ip.bytes().map(u64::from).sum())).unwrap();
        std::fs::rename(directory.path().join("new"), directory.path().join("hosts")).unwrap();
        let targets = [environment.zookeeper.address(), environment.redis().address()];
        join_all(port.iter().zip(targets).map(|(port, target)| start_forwarder((ip, port.number()), target)))
            .await
    };
    let old_forwarders = move_to("127.0.0.2").await;
    // nss_wrapper crashes if two threads load the file at once, so each sidecar resolves one server's hostname.
    let start_sidecar = async |flag: &str, address: String| {
        let builder =
            environment.sidecar_builder().flag(flag, address).env("LD_PRELOAD", "libnss_wrapper.so");
        builder.env("NSS_WRAPPER_HOSTS", directory.path().join("hosts").display()).start().await
    };
    let zookeeper_sidecar = start_sidecar("--zk", format!("servers.test:{}", port[0].number())).await;
    let redis_sidecar = start_sidecar("--redis", format!("redis://servers.test:{}", port[1].number())).await;
    assert_eq!(UnitBuyer::new(&redis_sidecar).sell_with_retry("before").await.remaining(), 9);

    let _new_forwarders = move_to("127.0.0.3").await;
    drop(old_forwarders);
    zookeeper_sidecar.wait_for_log("reconnected to ZooKeeper").await;
    assert_eq!(UnitBuyer::new(&zookeeper_sidecar).sell_with_retry("after-zookeeper").await.remaining(), 8);
    assert_eq!(UnitBuyer::new(&redis_sidecar).sell_with_retry("after-redis").await.remaining(), 7);
}

/// Forwards connections from `address` to `target` until the handle is dropped.
async fn start_forwarder(address: (&str, u16), target: SocketAddr) -> AbortOnDropHandle<()> {
    let listener = TcpListener::bind(address).await.unwrap();
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut caller, _)) = listener.accept().await {
            connections.spawn(async move {
                copy_bidirectional(&mut caller, &mut TcpStream::connect(target).await?).await
            });
        }
    }))
}
