//! Finds the primary of each slot: from the URL, from the Sentinels, or from `CLUSTER SLOTS`.

use std::{
    collections::{HashMap, VecDeque},
    ops::RangeInclusive,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::Value;
use tokio::time::timeout;

use super::{error::RedisError, pool::ConnectionPool, url::Topology};
use crate::config::HostPort;

/// The timeout for each further Sentinel after the first has replied.
const SENTINEL_TIMEOUT: Duration = Duration::from_millis(200);

/// Sorted slot ranges, each with its primary.
pub type SlotLayout = Vec<(RangeInclusive<u16>, HostPort)>;

pub struct Discovery {
    /// On Cluster, the first one is queried.
    seed_nodes: VecDeque<HostPort>,
}

impl Discovery {
    pub fn new(pool: &ConnectionPool) -> Self {
        Self { seed_nodes: pool.url.seeds.clone().into() }
    }

    pub async fn fetch_layout(&mut self, pool: &ConnectionPool) -> Result<SlotLayout, RedisError> {
        match &pool.url.topology {
            Topology::Plain => Ok(vec![(0..=0, pool.url.seeds[0].clone())]),
            Topology::Sentinel(name) => Ok(vec![(0..=0, query_sentinels(pool, name).await?)]),
            Topology::Cluster => self.query_cluster(pool).await,
        }
    }

    /// Selects another seed node, because the current one may be partitioned from the cluster.
    pub fn rotate_seed_nodes(&mut self) {
        self.seed_nodes.rotate_left(1);
    }

    /// Whether the next [`Self::fetch_layout`] uses a connection to `address`.
    pub fn is_queried(&self, address: &HostPort, topology: &Topology) -> bool {
        match topology {
            Topology::Cluster => *address == self.seed_nodes[0],
            _ => self.seed_nodes.contains(address),
        }
    }

    async fn query_cluster(&mut self, pool: &ConnectionPool) -> Result<SlotLayout, RedisError> {
        let seed = self.seed_nodes[0].clone();
        let node = pool.get_node(&seed).await?;
        let ranges: Vec<Vec<Value>> = node.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let parse_node = |entry: &Value| parse_cluster_node(entry, &seed, pool.url.tls);
        let (mut layout, mut known) = (SlotLayout::new(), pool.url.seeds.clone());
        for range in &ranges {
            if let [first, last, primary, ..] = &range[..]
                && let (Some(first), Some(last), Some(primary)) =
                    (parse_value(first), parse_value(last), parse_node(primary))
            {
                layout.push((first..=last, primary));
                known.extend(range[2..].iter().filter_map(parse_node));
            }
        }
        if layout.is_empty() {
            return Err(RedisError::NoSlotsAssigned { address: node.address.clone() });
        }
        layout.sort_by_key(|(slots, _)| *slots.start());
        self.seed_nodes.retain(|address| known.contains(address));
        for address in known {
            if !self.seed_nodes.contains(&address) {
                self.seed_nodes.push_back(address);
            }
        }
        Ok(layout)
    }
}

/// Parses a node of `CLUSTER SLOTS`: its endpoint, port, id and metadata.
fn parse_cluster_node(entry: &Value, seed: &HostPort, uses_tls: bool) -> Option<HostPort> {
    let [endpoint, port, rest @ ..] = entry.as_sequence()? else { return None };
    // The endpoint is an IP address by default, while certificates name the announced hostname.
    let metadata = rest.get(1).filter(|_| uses_tls).and_then(parse_value::<HashMap<String, String>>);
    let hosts = [metadata.and_then(|mut metadata| metadata.remove("hostname")), parse_value(endpoint)];
    // A node that does not know its own address is at the host that we reached.
    let host = hosts.into_iter().flatten().find(|host| !host.is_empty()).unwrap_or(seed.host.clone());
    Some(HostPort { host, port: parse_value(port)? })
}

fn parse_value<T: redis::FromRedisValue>(value: &Value) -> Option<T> {
    redis::from_redis_value_ref(value).ok()
}

/// Returns the primary according to the Sentinel with the greatest `config-epoch`.
async fn query_sentinels(pool: &ConnectionPool, name: &str) -> Result<HostPort, RedisError> {
    let mut replies =
        FuturesUnordered::from_iter(pool.url.seeds.iter().map(|seed| query_sentinel(pool, seed, name)));
    let mut latest = loop {
        match replies.next().await.expect("the last failure returns") {
            Ok(reply) => break reply,
            Err(cause) if replies.is_empty() => {
                return Err(RedisError::NoSentinel { name: name.into(), cause: cause.into() });
            }
            Err(_) => {}
        }
    };
    while let Ok(Some(reply)) = timeout(SENTINEL_TIMEOUT, replies.next()).await {
        latest = reply.ok().filter(|(epoch, _)| *epoch > latest.0).unwrap_or(latest);
    }
    Ok(latest.1)
}

async fn query_sentinel(
    pool: &ConnectionPool,
    sentinel: &HostPort,
    name: &str,
) -> Result<(u64, HostPort), RedisError> {
    let mut pipeline = redis::pipe();
    pipeline.cmd("SENTINEL").arg("MASTER").arg(name).cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name);
    let (state, (host, port)): (HashMap<String, String>, (String, u16)) =
        pool.get_node(sentinel).await?.query_all(&pipeline).await?;
    Ok((state.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0), HostPort { host, port }))
}
