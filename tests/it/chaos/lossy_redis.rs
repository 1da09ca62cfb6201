//! A Redis that can lose acknowledged writes: it has no AOF, and its sidecars wait for no replica.

use tokio::sync::Mutex;

use crate::{
    servers::{Fault, Proxy, Redis, RedisOptions},
    support::wait_until,
};

pub struct LossyRedis {
    primary: Mutex<Redis>,
    /// The sidecars' address for it, which a failover retargets, as a managed service does.
    endpoint: Proxy,
}

pub struct Replica {
    server: Redis,
    replication_proxy: Proxy,
}

impl Replica {
    pub fn stop_replication(&self) {
        self.replication_proxy.inject(Fault::Blackhole);
    }
}

impl LossyRedis {
    pub async fn start() -> Self {
        let primary = Redis::start().await.unwrap();
        Self { endpoint: Proxy::start(primary.address()).await.unwrap(), primary: Mutex::new(primary) }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.endpoint.address())
    }

    pub async fn save_snapshot(&self) {
        self.primary.lock().await.query::<()>(&["SAVE"]).await.unwrap();
    }

    pub async fn start_replica(&self) -> Replica {
        let replication_proxy = Proxy::start(self.primary.lock().await.address()).await.unwrap();
        let server = Redis::start_replica(replication_proxy.address(), RedisOptions::default());
        Replica { server: server.await.unwrap(), replication_proxy }
    }

    pub async fn kill_primary(&self) {
        self.primary.lock().await.kill();
    }

    /// Loses no write: `SHUTDOWN SAVE` pauses writes, waits for any replica to catch up, and saves a snapshot.
    pub async fn shut_down_primary(&self) {
        let primary = self.primary.lock().await;
        // On success, the server closes the connection without a reply.
        let _ = primary.query::<()>(&["SHUTDOWN", "SAVE"]).await;
        wait_until("Redis to shut down", async || !primary.is_running()).await;
    }

    pub async fn restart_primary(&self) {
        self.primary.lock().await.restart().await.unwrap();
    }

    pub async fn promote_replica(&self, Replica { server, .. }: Replica) {
        server.query::<()>(&["REPLICAOF", "NO", "ONE"]).await.unwrap();
        // Otherwise it would be a replica again after a restart.
        server.query::<()>(&["CONFIG", "REWRITE"]).await.unwrap();
        self.endpoint.retarget(server.address());
        *self.primary.lock().await = server;
    }
}
