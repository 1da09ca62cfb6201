//! The fields of `INFO` that decide whether a server can hold stock.

use std::sync::Arc;

use super::error::RedisError;

pub struct ServerInfo {
    report: String,
    pub online_replica_count: usize,
}

impl ServerInfo {
    pub fn parse(report: String) -> Self {
        Self { online_replica_count: report.matches("state=online").count(), report }
    }

    /// Searches the text, which is cheaper than a map of its 200 fields.
    fn get_field(&self, name: &str) -> &str {
        let rest = self.report.split_once(&format!("\n{name}:")).unzip().1;
        rest.and_then(|rest| rest.lines().next()).unwrap_or_default()
    }

    /// The first 48 bits of `master_replid`, which are exact as a Lua number. It changes at each restart and
    /// promotion, unlike `run_id`, which survives a failover to another server and back.
    pub fn get_replication_id(&self) -> i64 {
        let id = self.get_field("master_replid");
        id.get(..12).and_then(|digits| i64::from_str_radix(digits, 16).ok()).unwrap_or(0)
    }

    /// Whether the server certainly loaded no key from a snapshot, an append-only file or a former primary.
    pub fn has_started_empty(&self) -> bool {
        self.get_field("rdb_last_load_keys_loaded") == "0"
            && self.get_field("aof_enabled") == "0"
            && self.get_field("second_repl_offset") == "-1"
    }

    pub fn validate(&self, address: &Arc<str>, expects_cluster: bool) -> Result<(), RedisError> {
        let address = address.clone();
        let (policy, version) = (self.get_field("maxmemory_policy"), self.get_field("redis_version"));
        if self.get_field("cluster_enabled") == "1" && !expects_cluster {
            Err(RedisError::UnexpectedCluster { address })
        } else if version.split('.').map(|part| part.parse().unwrap_or(0)).lt([6, 2]) {
            Err(RedisError::UnsupportedVersion { address, version: version.into() })
        } else if self.get_field("role") != "master" {
            Err(RedisError::NotPrimary { address })
        } else if self.get_field("loading") == "1" {
            Err(RedisError::Loading { address })
        } else if policy.starts_with("allkeys") && self.get_field("maxmemory") != "0" {
            Err(RedisError::UnsafeEviction { address, policy: policy.into() })
        } else {
            Ok(())
        }
    }
}
