//! A Redis primary and its replicas, monitored by three Sentinels.

use std::collections::HashMap;

use futures_util::future::{join_all, try_join_all};

use super::{Redis, RedisOptions, Result, poll_until};

const SENTINEL_COUNT: usize = 3;
const QUORUM: usize = 2;

pub struct RedisSentinel {
    /// The first starts as the primary.
    pub servers: Vec<Redis>,
    pub sentinels: Vec<Redis>,
}

impl RedisSentinel {
    /// The master name in the Sentinels' configuration.
    pub const SERVICE: &str = "stock";

    /// `options` applies to the data servers. Returns when a failover can succeed.
    pub async fn start(replicas: usize, options: RedisOptions) -> Result<Self> {
        let mut servers = vec![Redis::start_with(options.clone()).await?];
        let primary = servers[0].address();
        let followers = (0..replicas).map(|_| Redis::start_replica(primary, options.clone()));
        servers.extend(try_join_all(followers).await?);

        let mut sentinel_options = RedisOptions::default();
        let mut rules = vec![
            ("monitor", format!("{} {} {QUORUM}", primary.ip(), primary.port())),
            ("down-after-milliseconds", "2000".into()),
            ("failover-timeout", "4000".into()),
            ("parallel-syncs", replicas.max(1).to_string()),
        ];
        rules.extend(options.password.map(|password| ("auth-pass", format!("{password:?}"))));
        for (rule, value) in rules {
            sentinel_options =
                sentinel_options.setting("sentinel", format!("{rule} {} {value}", Self::SERVICE));
        }
        let sentinels = (0..SENTINEL_COUNT).map(|_| Redis::launch(sentinel_options.clone(), &["--sentinel"]));
        let group = Self { servers, sentinels: try_join_all(sentinels).await? };

        for sentinel in &group.sentinels {
            let check_discovered = || async {
                let peers = list_instances(sentinel, "SENTINELS").await?;
                let mut followers = list_instances(sentinel, "REPLICAS").await?;
                followers
                    .retain(|replica| replica.get("master-link-status").is_some_and(|link| link == "ok"));
                (peers.len() == SENTINEL_COUNT - 1 && followers.len() == replicas).then_some(())
            };
            sentinel.wait_for_value(check_discovered).await?;
        }
        Ok(group)
    }

    /// The value for `--redis`.
    pub fn url(&self) -> String {
        let hosts: Vec<_> = self.sentinels.iter().map(|sentinel| sentinel.address().to_string()).collect();
        format!("redis+sentinel://{}{}/{}", self.servers[0].user_info(), hosts.join(","), Self::SERVICE)
    }

    /// Waits until a quorum of Sentinels names a server whose role is primary, and returns its index.
    pub async fn wait_for_primary(&self) -> Result<usize> {
        let command = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::SERVICE];
        poll_until("the Sentinels to agree on a primary", || async {
            let replies = self.sentinels.iter().map(|sentinel| sentinel.query::<(String, u16)>(&command));
            let votes = join_all(replies).await;
            for (index, server) in self.servers.iter().enumerate() {
                let votes = votes.iter().flatten().filter(|(_, port)| *port == server.address().port());
                if votes.count() >= QUORUM && server.is_primary().await {
                    return Ok(Some(index));
                }
            }
            Ok(None)
        })
        .await
    }

    /// Forces a failover while the primary is running, and returns the new primary's index.
    pub async fn fail_over(&self) -> Result<usize> {
        let old = self.wait_for_primary().await?;
        let sentinel = &self.sentinels[0];
        sentinel
            .wait_for_value(|| async {
                sentinel.query::<()>(&["SENTINEL", "FAILOVER", Self::SERVICE]).await.ok()
            })
            .await?;
        poll_until("a new primary", || async {
            Ok(Some(self.wait_for_primary().await?).filter(|&new| new != old))
        })
        .await
    }
}

async fn list_instances(sentinel: &Redis, kind: &str) -> Option<Vec<HashMap<String, String>>> {
    sentinel.query(&["SENTINEL", kind, RedisSentinel::SERVICE]).await.ok()
}
