//! A Redis Cluster of three primaries and their replicas.

use futures_util::future::try_join_all;
use redis::Value;

use super::{Port, Redis, RedisOptions, Result, parse_report_field, poll_until};

const PRIMARY_COUNT: usize = 3;
const SLOT_COUNT: usize = 16_384;

pub struct RedisCluster {
    /// The first three start as primaries, and each later one as a replica of its index modulo three.
    pub servers: Vec<Redis>,
    ids: Vec<String>,
    _bus_ports: Vec<Port>,
}

impl RedisCluster {
    /// Starts `replica_count` replicas per primary. Returns when every node knows the role of every other node.
    pub async fn start(replica_count: usize, options: RedisOptions) -> Result<Self> {
        let size = PRIMARY_COUNT * (1 + replica_count);
        let bus_ports = (0..size).map(|_| Port::reserve()).collect::<std::io::Result<Vec<_>>>()?;
        let options = options
            .setting("cluster-enabled", "yes")
            .setting("cluster-node-timeout", 2000)
            // Other nodes list a replica only once its offset is nonzero, and a replication ping advances it.
            .setting("repl-ping-replica-period", 1);
        let servers = bus_ports.iter().map(|bus| options.clone().setting("cluster-port", bus.number()));
        let servers = try_join_all(servers.map(Redis::start_with)).await?;
        let ids = try_join_all(servers.iter().map(|server| server.query(&["CLUSTER", "MYID"]))).await?;

        for (index, server) in servers.iter().enumerate() {
            server.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]).await?;
            if index < PRIMARY_COUNT {
                let [first, last] =
                    [index * SLOT_COUNT / PRIMARY_COUNT, (index + 1) * SLOT_COUNT / PRIMARY_COUNT - 1];
                let range = ["CLUSTER", "ADDSLOTSRANGE", &first.to_string(), &last.to_string()];
                server.query::<()>(&range).await?;
            }
            for (other, bus) in servers.iter().zip(&bus_ports).take(index) {
                let [port, bus] = [other.address().port(), bus.number()].map(|port| port.to_string());
                server.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus]).await?;
            }
        }
        let cluster = Self { servers, ids, _bus_ports: bus_ports };
        for (index, replica) in cluster.servers.iter().enumerate().skip(PRIMARY_COUNT) {
            let replicate = ["CLUSTER", "REPLICATE", &cluster.ids[index % PRIMARY_COUNT]];
            replica.wait_for_value(|| async { replica.query::<()>(&replicate).await.ok() }).await?;
        }
        try_join_all(cluster.servers[PRIMARY_COUNT..].iter().map(Redis::wait_until_synced)).await?;
        for server in &cluster.servers {
            let check_formed = || async {
                let state = parse_report_field(
                    &server.query::<String>(&["CLUSTER", "INFO"]).await.ok()?,
                    "cluster_state",
                )?;
                let ranges: Vec<Vec<Value>> = server.query(&["CLUSTER", "SLOTS"]).await.ok()?;
                // Each range has its first slot, its last slot, its primary and its replicas.
                (state == "ok" && ranges.iter().all(|range| range.len() == 3 + replica_count)).then_some(())
            };
            server.wait_for_value(check_formed).await?;
        }
        Ok(cluster)
    }

    /// The value for `--redis`.
    pub fn url(&self) -> String {
        let hosts: Vec<_> = self.servers.iter().map(|server| server.address().to_string()).collect();
        format!("redis+cluster://{}{}", self.servers[0].user_info(), hosts.join(","))
    }

    /// Waits until a primary serves `key`, and returns its index.
    pub async fn wait_for_slot_owner(&self, key: &str) -> Result<usize> {
        poll_until("a primary to serve the key", || async {
            for (index, server) in self.servers.iter().enumerate() {
                if server.query::<()>(&["EXISTS", key]).await.is_ok() {
                    return Ok(Some(index));
                }
            }
            Ok(None)
        })
        .await
    }

    /// Migrates the slot of `key` to the primary at index `to`. Keys move one at a time, so that clients
    /// encounter a slot that is split between two nodes.
    pub async fn move_slot(&self, key: &str, to: usize) -> Result<()> {
        let from = self.wait_for_slot_owner(key).await?;
        let (source, target) = (&self.servers[from], &self.servers[to]);
        let slot = source.query::<u16>(&["CLUSTER", "KEYSLOT", key]).await?.to_string();
        target.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &self.ids[from]]).await?;
        source.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &self.ids[to]]).await?;

        let mut connection = source.connect().await?;
        let (_, password): (String, String) = target.query(&["CONFIG", "GET", "requirepass"]).await?;
        while let Some(key) =
            source.query::<Vec<Vec<u8>>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "1"]).await?.pop()
        {
            let mut migrate = redis::cmd("MIGRATE");
            migrate.arg("127.0.0.1").arg(target.address().port()).arg(key).arg(0).arg(5000);
            if !password.is_empty() {
                migrate.arg("AUTH").arg(&password);
            }
            migrate.exec_async(&mut connection).await?;
        }
        for server in [target, source] {
            server.query::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &self.ids[to]]).await?;
        }
        Ok(())
    }
}
