//! Three ZooKeeper servers that form a quorum.

use std::net::{Ipv4Addr, SocketAddr};

use futures_util::future::{join_all, try_join_all};

use super::{Fault, Port, Proxy, Result, ZooKeeper, ZooKeeperOptions, poll_until};

const SERVER_COUNT: usize = 3;

/// Forwards the connections that server `from` opens to server `to`.
struct PeerProxy {
    from: usize,
    to: usize,
    proxy: Proxy,
}

/// The loopback address of the proxies through which `server` reaches its peers.
fn get_proxy_host(server: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, 2 + server as u8)
}

pub struct ZooKeeperEnsemble {
    pub servers: Vec<ZooKeeper>,
    links: Vec<PeerProxy>,
    _ports: Vec<[Port; 2]>,
}

impl ZooKeeperEnsemble {
    pub async fn start(options: ZooKeeperOptions) -> Result<Self> {
        Self::launch(options, false).await
    }

    /// Routes the connections between servers through proxies, for [`Self::isolate`]. All of 127.0.0.0/8 must
    /// be loopback, as on Linux.
    pub async fn start_partitionable(options: ZooKeeperOptions) -> Result<Self> {
        Self::launch(options, true).await
    }

    async fn launch(mut options: ZooKeeperOptions, proxied: bool) -> Result<Self> {
        let mut ports = Vec::new();
        for id in 0..SERVER_COUNT {
            let [quorum, election] = [Port::reserve()?, Port::reserve()?];
            let peer = format!("zk{id}:{}:{}", quorum.number(), election.number());
            options = options.setting(&format!("server.{id}"), peer);
            ports.push([quorum, election]);
        }

        // All servers use the same names and ports, and each resolves its peers' names to its own proxies.
        let (mut servers, mut links) = (Vec::new(), Vec::new());
        for from in 0..SERVER_COUNT {
            let mut hosts = String::from("127.0.0.1 localhost\n");
            let [_, own_election] = &ports[from];
            for (to, peer_ports) in ports.iter().enumerate() {
                let mut host = Ipv4Addr::LOCALHOST;
                if proxied && to != from {
                    host = get_proxy_host(from);
                    // An election message contains its sender's address. Rewrite it, or the peer would bypass
                    // its proxy.
                    let callback_address = SocketAddr::from((get_proxy_host(to), own_election.number()));
                    for port in peer_ports {
                        let proxy = Proxy::listen((host, port.number()).into(), port.address()).await?;
                        proxy.rewrite(own_election.address().to_string(), callback_address.to_string());
                        links.push(PeerProxy { from, to, proxy });
                    }
                }
                hosts += &format!("{host} zk{to}\n");
            }
            let options = options.clone().file("data/myid", from.to_string()).file("hosts", hosts);
            servers.push(ZooKeeper::spawn(options.jvm_flag("-Djdk.net.hosts.file=hosts"))?);
        }
        let ensemble = Self { servers, links, _ports: ports };
        ensemble.wait_until_ready().await?;
        Ok(ensemble)
    }

    /// The value for `--zk`.
    pub fn addresses(&self) -> String {
        self.servers.iter().map(|server| server.address().to_string()).collect::<Vec<_>>().join(",")
    }

    /// Waits until all three servers accept clients.
    pub async fn wait_until_ready(&self) -> Result<()> {
        try_join_all(self.servers.iter().map(ZooKeeper::wait_until_ready)).await.map(drop)
    }

    /// Waits until there is exactly one leader, and returns its index.
    pub async fn wait_for_leader(&self) -> Result<usize> {
        poll_until("a ZooKeeper leader", || async {
            let modes = join_all(self.servers.iter().map(ZooKeeper::get_mode)).await;
            let mut leaders = (0..SERVER_COUNT).filter(|&index| modes[index].as_deref() == Some("leader"));
            Ok(leaders.next().filter(|_| leaders.next().is_none()))
        })
        .await
    }

    /// The index of a server that is not the leader.
    pub async fn wait_for_follower(&self) -> Result<usize> {
        Ok((self.wait_for_leader().await? + 1) % SERVER_COUNT)
    }

    /// Blackholes the server's connections to its peers. It still serves clients for `syncLimit` ticks.
    pub fn isolate(&self, index: usize) {
        assert!(!self.links.is_empty(), "isolate requires start_partitionable");
        for link in self.links.iter().filter(|link| link.from == index || link.to == index) {
            link.proxy.inject(Fault::Blackhole);
        }
    }

    pub fn heal(&self) {
        self.links.iter().for_each(|link| link.proxy.heal());
    }

    /// Restarts all servers on the same ports with no snapshot and no transaction log.
    pub async fn restart_empty(&self) -> Result<()> {
        self.servers.iter().try_for_each(ZooKeeper::delete_data)?;
        try_join_all(self.servers.iter().map(ZooKeeper::restart)).await.map(drop)
    }
}
