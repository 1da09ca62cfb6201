//! etcd's lock service, with one lease per caller, called through the same gRPC client as lockusher.

use std::{net::SocketAddr, process::Command};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use lockusher::{
    cli::bench::{
        client::RpcClient,
        driver::RunControl,
        failure::Failure,
        lock_checker::{LockClient, run_lock_clients},
        report::Report,
        rpc::Rpc,
        workload::WorkloadSpec,
    },
    client::Connector,
};
use prost::Message;

use crate::servers::{Port, Process, Sandbox};

/// Exceeds any run's duration, so that etcd receives no keep-alive load.
const LEASE_SECONDS: i64 = 24 * 60 * 60;

pub struct Etcd {
    _process: Process,
    ports: [Port; 2],
}

impl Etcd {
    /// One member with its default settings, which include fsync.
    pub async fn start() -> Result<Self> {
        let ports = [Port::reserve()?, Port::reserve()?];
        let [client_url, peer_url] = ports.each_ref().map(|port| format!("http://{}", port.address()));
        let sandbox = Sandbox::new("etcd")?;
        let mut command = Command::new("etcd");
        command
            .args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url])
            .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
            .args(["--initial-cluster", &format!("default={peer_url}")])
            .current_dir(sandbox.path());
        let process = Process::spawn(sandbox, command, "On Debian or Ubuntu: apt install etcd-server")?;
        let connector = Connector::new(client_url.parse().map_err(anyhow::Error::msg)?);
        let grant = || async {
            let mut client = RpcClient::connect(&connector).await.ok()?;
            client.call(&LeaseGrantRequest { ttl: LEASE_SECONDS }).await.ok()
        };
        process.wait_for_value(grant).await?;
        Ok(Self { _process: process, ports })
    }

    pub fn address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    pub fn version() -> Result<String> {
        let output = String::from_utf8(Command::new("etcd").arg("--version").output()?.stdout)?;
        let version = output.lines().find_map(|line| line.strip_prefix("etcd Version: "));
        Ok(version.context("`etcd --version` printed no version")?.into())
    }

    /// Runs the workload on the etcd server, or the proxy, at `address`.
    pub async fn run_locks(address: SocketAddr, spec: &WorkloadSpec, control: &RunControl) -> Result<Report> {
        let connector = Connector::new(address.to_string().parse().map_err(anyhow::Error::msg)?);
        let clients = RpcClient::connect_all(&[connector], spec.callers(), spec.protocol).await?;
        let lock_clients = clients.into_iter().map(|mut client| async {
            let lease = client.call(&LeaseGrantRequest { ttl: LEASE_SECONDS }).await?.id;
            anyhow::Ok(EtcdLockClient { client, lease, key: String::new() })
        });
        Ok(run_lock_clients(try_join_all(lock_clients).await?, spec.generate_names(), control).await)
    }
}

struct EtcdLockClient {
    client: RpcClient,
    lease: i64,
    key: String,
}

impl LockClient for EtcdLockClient {
    async fn acquire(&mut self, names: &[String], tokens: &mut Vec<i64>) -> Result<(), Failure> {
        let locked = self.client.call(&LockRequest { name: names[0].clone(), lease: self.lease }).await?;
        tokens.push(locked.header.unwrap_or_default().revision);
        self.key = locked.key;
        Ok(())
    }

    async fn release(&mut self) -> Result<(), Failure> {
        Ok(self.client.call(&UnlockRequest { key: std::mem::take(&mut self.key) }).await?)
    }
}

// The used fields of etcd's messages, declared here so that the build does not need etcd's protos.

#[derive(Clone, Message)]
struct LeaseGrantRequest {
    #[prost(int64, tag = 1)]
    ttl: i64,
}

#[derive(Clone, Message)]
struct LeaseGrantResponse {
    #[prost(int64, tag = 2)]
    id: i64,
}

#[derive(Clone, Message)]
struct LockRequest {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(int64, tag = 2)]
    lease: i64,
}

#[derive(Clone, Message)]
struct LockResponse {
    #[prost(message, optional, tag = 1)]
    header: Option<ResponseHeader>,
    #[prost(string, tag = 2)]
    key: String,
}

#[derive(Clone, Message)]
struct ResponseHeader {
    #[prost(int64, tag = 3)]
    revision: i64,
}

#[derive(Clone, Message)]
struct UnlockRequest {
    #[prost(string, tag = 1)]
    key: String,
}

impl Rpc for LeaseGrantRequest {
    const PATH: &str = "/etcdserverpb.Lease/LeaseGrant";
    type Response = LeaseGrantResponse;
}

impl Rpc for LockRequest {
    const PATH: &str = "/v3lockpb.Lock/Lock";
    type Response = LockResponse;
}

impl Rpc for UnlockRequest {
    const PATH: &str = "/v3lockpb.Lock/Unlock";
    type Response = ();
}
