//! The processes of a run, and the proxies between them.

use std::{collections::HashSet, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;
use zookeeper_client::Client;

use super::{durable_redis::DurableRedis, lossy_redis::LossyRedis};
use crate::{
    servers::{Port, Proxy, ZooKeeperEnsemble, ZooKeeperOptions},
    support::{Sidecar, SidecarBuilder, TEST_TIMEOUT, list_znodes_under, wait_for_value, wait_until},
};

pub const SIDECAR_COUNT: usize = 3;
/// This sidecar is paused and partitioned but never restarted, so that a memory leak accumulates in it.
pub const LONG_LIVED_SIDECAR: usize = 0;
/// Twenty ZooKeeper ticks. A fault lasts from 0.1 to 2 times as long.
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
/// Short, so that records are rotated and swept during the run, and Redis stays small.
pub const REQUEST_ID_TTL: Duration = Duration::from_secs(120);
pub const BUSY_SIDECAR: usize = 0;
pub const IDLE_SIDECAR: usize = 1;
const CHROOT: &str = "/chaos";

pub struct Deployment {
    pub pods: [Pod; SIDECAR_COUNT],
    pub ensemble: ZooKeeperEnsemble,
    pub redis: DurableRedis,
    pub lossy_redis: LossyRedis,
    /// Indexed by [`BUSY_SIDECAR`] and [`IDLE_SIDECAR`]. They share the ZooKeeper root with `pods`.
    pub lossy_pods: [Pod; 2],
}

pub struct Pod {
    /// It listens on the same ports after a restart.
    pub sidecar: Sidecar,
    /// The sidecar's proxy to each ZooKeeper server.
    pub zookeeper_proxies: Vec<Proxy>,
    _ports: [Port; 2],
}

impl Deployment {
    pub async fn start() -> Self {
        // A killed sidecar leaves empty containers, which ZooKeeper by default deletes only once a minute.
        let options = ZooKeeperOptions::for_tests()
            .jvm_flag("-Dznode.container.checkIntervalMs=2000")
            .setting("initLimit", 20);
        let (ensemble, redis, lossy_redis) = tokio::join!(
            ZooKeeperEnsemble::start_partitionable(options),
            DurableRedis::start(),
            LossyRedis::start()
        );
        let ensemble = ensemble.unwrap();
        let builder = SidecarBuilder::new().flag("--redis", redis.url()).args(["--stock-log"]);
        let lossy_builder =
            SidecarBuilder::new().flag("--redis", lossy_redis.url()).flag("--redis-replicas", 0);
        let (pods, lossy_pods) =
            tokio::join!(Pod::start_many(&ensemble, &builder), Pod::start_many(&ensemble, &lossy_builder));
        Self { pods, ensemble, redis, lossy_redis, lossy_pods }
    }

    /// Waits until the servers can tolerate the next fault without losing acknowledged writes.
    pub async fn wait_until_healthy(&self) {
        let (ensemble, ()) = tokio::join!(self.ensemble.wait_until_ready(), self.redis.wait_until_healthy());
        ensemble.unwrap();
        self.assert_sidecars_running();
    }

    /// Lists the znodes that remain under the root after the callers have stopped. The sidecars still run.
    pub async fn list_orphaned_znodes(&self) -> Vec<String> {
        let addresses = self.ensemble.addresses();
        let connector = || Client::connector().with_session_timeout(10 * TEST_TIMEOUT);
        let client = wait_for_value("a session", async || connector().connect(&addresses).await.ok()).await;
        let root = format!("{CHROOT}/lockusher");
        assert!(client.check_stat(&root).await.unwrap().is_some(), "the locks were not under {root}");
        let emptied =
            wait_until("no znodes", async || list_unexpected_znodes(&client, &root).await.is_empty());
        let _ = timeout(TEST_TIMEOUT / 2, emptied).await;
        self.assert_sidecars_running();
        list_unexpected_znodes(&client, &root).await
    }

    fn assert_sidecars_running(&self) {
        self.pods.iter().chain(&self.lossy_pods).for_each(Pod::assert_running);
    }
}

/// Omits one seller node for each session, since a catalog lease outlives the last sale.
async fn list_unexpected_znodes(client: &Client, root: &str) -> Vec<String> {
    let (mut unexpected, mut sessions) = (Vec::new(), HashSet::new());
    let sellers_path = format!("{root}/%sellers");
    for path in list_znodes_under(client, root).await.into_iter().filter(|path| *path != sellers_path) {
        let stat = client.check_stat(&path).await.ok().flatten().filter(|_| path.starts_with(&sellers_path));
        if stat.is_none_or(|stat| !sessions.insert(stat.ephemeral_owner)) {
            unexpected.push(path);
        }
    }
    unexpected
}

impl Pod {
    async fn start_many<const N: usize>(ensemble: &ZooKeeperEnsemble, builder: &SidecarBuilder) -> [Self; N] {
        let pods = join_all((0..N).map(|_| Self::start(ensemble, builder))).await;
        pods.try_into().ok().expect("N pods were started")
    }

    /// Sends SIGTERM, and waits for a successful exit.
    pub async fn terminate(&self) {
        self.sidecar.terminate();
        let status = self.sidecar.wait_for_exit().await;
        assert!(status.success(), "the sidecar exited with {status} after SIGTERM");
    }

    async fn start(ensemble: &ZooKeeperEnsemble, builder: &SidecarBuilder) -> Self {
        let zookeeper_proxies = ensemble.servers.iter().map(|server| Proxy::start(server.address()));
        let zookeeper_proxies = try_join_all(zookeeper_proxies).await.unwrap();
        let servers =
            Vec::from_iter(zookeeper_proxies.iter().map(|proxy| proxy.address().to_string())).join(",");
        let ports = [Port::reserve().unwrap(), Port::reserve().unwrap()];
        let builder = builder
            .clone()
            .flag("--listen", ports[0].address())
            .flag("--admin-listen", ports[1].address())
            .flag("--zk", servers + CHROOT)
            .flag("--session-timeout", humantime::format_duration(SESSION_TIMEOUT))
            .flag("--request-id-ttl", humantime::format_duration(REQUEST_ID_TTL));
        let sidecar = builder.start().await;
        sidecar.wait_for_log("lock caching is on").await;
        Self { sidecar, zookeeper_proxies, _ports: ports }
    }

    pub fn assert_running(&self) {
        assert_eq!(
            self.sidecar.exit_status(),
            None,
            "the sidecar at {} exited unexpectedly",
            self.sidecar.address
        );
    }
}
