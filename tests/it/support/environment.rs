//! The servers that one test's sidecars share.

use std::sync::Arc;

use tokio::sync::OnceCell;
use zookeeper_client::{Client, Error};

use super::{Sidecar, SidecarBuilder, wait_for_value, wait_until};
use crate::servers::{Fault, Proxy, Redis, ZooKeeper, ZooKeeperOptions};

/// Never dropped. Its sandbox kills it when the test process exits.
static SHARED_ZOOKEEPER: OnceCell<Arc<ZooKeeper>> = OnceCell::const_new();

pub struct TestEnvironment {
    pub zookeeper: Arc<ZooKeeper>,
    /// The sidecars' `--zk-root`, unique to this environment.
    pub root: String,
    redis: Option<Redis>,
    client: OnceCell<Client>,
}

impl TestEnvironment {
    /// Uses a unique root on the ZooKeeper that all tests share, which must not be killed or paused. Its
    /// minimum session timeout is 2 s.
    pub async fn new() -> Self {
        let shared = SHARED_ZOOKEEPER.get_or_init(async || Arc::new(ZooKeeper::start().await.unwrap()));
        Self::from_zookeeper(shared.await.clone())
    }

    /// Like [`Self::new`], with a dedicated Redis.
    pub async fn with_redis() -> Self {
        Self::new().await.attach_redis(Redis::start().await.unwrap())
    }

    /// Starts a dedicated ZooKeeper, which the test may kill or pause. This costs one JVM startup.
    pub async fn with_dedicated_zookeeper(options: ZooKeeperOptions) -> Self {
        Self::from_zookeeper(Arc::new(ZooKeeper::start_with(options).await.unwrap()))
    }

    fn from_zookeeper(zookeeper: Arc<ZooKeeper>) -> Self {
        let root = format!("/test-{}", uuid::Uuid::new_v4().simple());
        Self { zookeeper, root, redis: None, client: OnceCell::new() }
    }

    pub fn attach_redis(self, redis: Redis) -> Self {
        Self { redis: Some(redis), ..self }
    }

    pub fn redis(&self) -> &Redis {
        self.redis.as_ref().expect("the environment has no Redis")
    }

    /// Returns a builder for a sidecar that uses this environment's servers.
    pub fn sidecar_builder(&self) -> SidecarBuilder {
        let serve =
            SidecarBuilder::new().flag("--zk", self.zookeeper.address()).flag("--zk-root", &self.root);
        match &self.redis {
            Some(redis) => serve.flag("--redis", redis.url()),
            None => serve,
        }
    }

    /// Starts a sidecar with default settings, and waits until it is ready.
    pub async fn start_sidecar(&self) -> Sidecar {
        self.sidecar_builder().start().await
    }

    /// Starts a fault proxy in front of ZooKeeper, for `.flag("--zk", proxy.address())`.
    pub async fn zookeeper_proxy(&self) -> Proxy {
        Proxy::start(self.zookeeper.address()).await.unwrap()
    }

    /// Blackholes the single client of `proxy` until ZooKeeper expires its session, and then heals the proxy.
    pub async fn expire_session(&self, proxy: &Proxy) {
        let session = wait_for_value("the sidecar's session", async || {
            let source = format!("/{}[", proxy.last_source()?);
            let connections = self.zookeeper.send_four_letter_command("cons").await?;
            let line = connections.lines().find(|line| line.contains(&source))?;
            Some(line.split_once("sid=")?.1.split(',').next()?.to_owned())
        })
        .await;
        proxy.inject(Fault::Blackhole);
        wait_until("the session to expire", async || {
            self.zookeeper
                .send_four_letter_command("dump")
                .await
                .is_some_and(|dump| !dump.split([':', '\t', '\n']).any(|id| id == session))
        })
        .await;
        proxy.heal();
    }

    /// Returns a direct ZooKeeper client with no chroot. It is unusable after `restart_empty`.
    pub async fn get_zookeeper_client(&self) -> &Client {
        let address = self.zookeeper.address().to_string();
        // A starting ZooKeeper never responds on its first connections, so the client must abandon one in time.
        let connector = Client::connector()
            .with_session_timeout(10 * super::TEST_TIMEOUT)
            .with_connection_timeout(super::TEST_TIMEOUT / 3);
        self.client.get_or_init(async || connector.connect(&address).await.unwrap()).await
    }

    /// The path of a lock whose name needs no escaping.
    pub fn path(&self, lock: &str) -> String {
        format!("{}/{lock}", self.root)
    }

    /// Lists the lock nodes of `lock`, in sequence order.
    pub async fn list_lock_nodes(&self, lock: &str) -> Vec<String> {
        let mut names = list_children_with_retry(self.get_zookeeper_client().await, &self.path(lock)).await;
        names.sort_by_key(|name| name[name.len().saturating_sub(10)..].to_owned());
        names
    }

    /// Waits until `lock` has `length` lock nodes.
    pub async fn wait_for_queue_length(&self, lock: &str, length: usize) {
        wait_until(&format!("{length} znodes at {lock}"), async || {
            self.list_lock_nodes(lock).await.len() == length
        })
        .await
    }

    /// Every path under the root.
    pub async fn list_znodes(&self) -> Vec<String> {
        list_znodes_under(self.get_zookeeper_client().await, &self.root).await
    }

    /// Waits until nothing is under the root, not even a lock's empty parent.
    pub async fn wait_for_no_znodes(&self) {
        let wait = tokio::time::timeout(super::TEST_TIMEOUT / 2, async {
            wait_until("no znodes", async || self.list_znodes().await.is_empty()).await
        });
        assert!(wait.await.is_ok(), "znodes remain: {:?}", self.list_znodes().await);
    }
}

/// Every path under `root`, at any depth, except the persistent stock checkpoints.
pub async fn list_znodes_under(client: &Client, root: &str) -> Vec<String> {
    let (mut paths, mut unvisited) = (Vec::new(), vec![root.to_owned()]);
    while let Some(parent) = unvisited.pop() {
        for child in list_children_with_retry(client, &parent).await {
            let path = format!("{}/{child}", parent.trim_end_matches('/'));
            paths.push(path.clone());
            unvisited.push(path);
        }
    }
    paths.retain(|path| !path.contains("/%checkpoints"));
    paths
}

/// Retries after a connection loss, because a test may have restarted the server.
async fn list_children_with_retry(client: &Client, path: &str) -> Vec<String> {
    wait_for_value("ZooKeeper to list a znode", async || match client.list_children(path).await {
        Ok(children) => Some(children),
        Err(Error::NoNode) => Some(Vec::new()),
        Err(Error::ConnectionLoss | Error::Custom(_)) => None,
        Err(error) => panic!("listing {path}: {error}"),
    })
    .await
}
