//! A Redis group that loses no acknowledged write. The only replica confirms each write, so a failover
//! preserves it, and both servers fsync it before they reply, so a restart preserves it.

use std::collections::HashMap;

use futures_util::future::{join_all, try_join_all};

use crate::{
    servers::{Proxy, Redis, RedisOptions, RedisSentinel},
    support::{wait_for_value, wait_until},
};

const SERVICE: &str = RedisSentinel::SERVICE;

pub struct DurableRedis {
    group: RedisSentinel,
    /// A proxy for each server. The Sentinels monitor these addresses, so sidecars and replication use them
    /// too.
    pub proxies: Vec<Proxy>,
}

impl DurableRedis {
    pub async fn start() -> Self {
        let group = RedisSentinel::start(1, RedisOptions::default().durable()).await.unwrap();
        let proxies = try_join_all(group.servers.iter().map(|server| Proxy::start(server.address())));
        let redis = Self { proxies: proxies.await.unwrap(), group };

        for sentinel in redis.sentinels() {
            run_command(sentinel, &format!("SENTINEL REMOVE {SERVICE}")).await;
        }
        for (index, server) in redis.servers().iter().enumerate() {
            run_command(server, &format!("CONFIG SET replica-announce-port {}", redis.get_proxy_port(index)))
                .await;
            if index > 0 {
                run_command(server, &format!("REPLICAOF 127.0.0.1 {}", redis.get_proxy_port(0))).await;
            }
            run_command(server, "CONFIG REWRITE").await;
        }
        wait_until("replication through the proxy", async || redis.is_replicating_from(0).await).await;
        for sentinel in redis.sentinels() {
            shorten_sentinel_periods(sentinel).await;
            run_command(
                sentinel,
                &format!("SENTINEL MONITOR {SERVICE} 127.0.0.1 {} 2", redis.get_proxy_port(0)),
            )
            .await;
            let timing = "down-after-milliseconds 2000 failover-timeout 3000";
            run_command(sentinel, &format!("SENTINEL SET {SERVICE} {timing}")).await;
        }
        redis.wait_until_healthy().await;
        redis
    }

    pub fn url(&self) -> String {
        self.group.url()
    }

    pub fn servers(&self) -> &[Redis] {
        &self.group.servers
    }

    pub fn sentinels(&self) -> &[Redis] {
        &self.group.sentinels
    }

    /// Returns the index of the primary according to a majority of the Sentinels.
    pub async fn wait_for_primary(&self) -> usize {
        wait_for_value("the Sentinels to agree on a primary", async || {
            let states = join_all(self.sentinels().iter().map(query_primary_state)).await;
            (0..2).find(|&index| {
                states.iter().flatten().filter(|state| state["port"] == self.get_proxy_port(index)).count()
                    > 1
            })
        })
        .await
    }

    pub async fn request_failover(&self) {
        let is_started =
            async || self.sentinels()[0].query::<()>(&["SENTINEL", "FAILOVER", SERVICE]).await.is_ok();
        wait_until("a Sentinel to start a failover", is_started).await;
    }

    pub async fn wait_for_promotion(&self, server: usize) {
        wait_until("the replica's promotion", async || self.wait_for_primary().await == server).await;
    }

    pub async fn restart_sentinel(&self, index: usize) {
        self.sentinels()[index].restart().await.unwrap();
        shorten_sentinel_periods(&self.sentinels()[index]).await;
    }

    /// Waits until all Sentinels report the same healthy primary, and the other server replicates it.
    pub async fn wait_until_healthy(&self) {
        wait_until("Redis to be healthy", async || {
            let primary = self.wait_for_primary().await;
            let is_healthy = |state: Option<HashMap<String, String>>| {
                state.is_some_and(|state| {
                    let fields = ["port", "flags", "num-slaves", "num-other-sentinels"];
                    fields.map(|field| state[field].as_str())
                        == [&self.get_proxy_port(primary), "master", "1", "2"]
                })
            };
            join_all(self.sentinels().iter().map(query_primary_state)).await.into_iter().all(is_healthy)
                && self.is_replicating_from(primary).await
        })
        .await
    }

    async fn is_replicating_from(&self, primary: usize) -> bool {
        let info_contains = async |index: usize, expected: &[&str]| {
            let info = self.servers()[index].query::<String>(&["INFO", "replication", "persistence"]).await;
            info.is_ok_and(|info| expected.iter().all(|text| info.contains(text)))
        };
        let replica_online = format!("port={},state=online", self.get_proxy_port(1 - primary));
        // After a full sync, a replica's AOF is incomplete until it has been rewritten.
        let replica_synced =
            ["master_link_status:up", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"];
        info_contains(primary, &["role:master", &replica_online]).await
            && info_contains(1 - primary, &replica_synced).await
    }

    fn get_proxy_port(&self, server: usize) -> String {
        self.proxies[server].address().port().to_string()
    }
}

async fn query_primary_state(sentinel: &Redis) -> Option<HashMap<String, String>> {
    sentinel.query(&["SENTINEL", "MASTER", SERVICE]).await.ok()
}

/// With the default periods, a Sentinel takes 10 to 20 s to reconfigure a restarted primary as a replica.
async fn shorten_sentinel_periods(sentinel: &Redis) {
    run_command(sentinel, "SENTINEL DEBUG INFO-PERIOD 500 PUBLISH-PERIOD 500 TILT-PERIOD 3000").await;
}

async fn run_command(server: &Redis, command: &str) {
    let arguments = Vec::from_iter(command.split(' '));
    server.query::<()>(&arguments).await.unwrap_or_else(|error| panic!("{command}: {error}"));
}
