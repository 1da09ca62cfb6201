//! Upper bounds for any sidecar: an empty gRPC call, and ZooKeeper writes without the lock recipe.

use std::{env, net::SocketAddr, process::Command, rc::Rc};

use anyhow::Result;
use lockusher::{
    cli::bench::{
        client::RpcClient,
        driver::{Caller, RunControl, run_callers},
        failure::Failure,
        names::{ItemDistribution, Names},
        report::Report,
        rpc::Rpc,
        workload::WorkloadSpec,
    },
    client::Connector,
};
use tonic_health::pb::{HealthCheckResponse, health_check_response::ServingStatus};
use zookeeper_client::{Acls, Client, CreateMode};

use crate::servers::{Port, Process, Sandbox};

/// Lets one multi be built while another is in flight.
const MULTIS_IN_FLIGHT: usize = 2;

/// Serves tonic's health check and nothing else, on one thread like the sidecar.
pub async fn serve_empty(address: SocketAddr) -> Result<()> {
    let (_reporter, health) = tonic_health::server::health_reporter();
    Ok(tonic::transport::Server::builder().serve(address, health).await?)
}

pub async fn run_empty_calls(spec: &WorkloadSpec, control: &RunControl) -> Result<Report> {
    let port = Port::reserve()?;
    let address = port.address().to_string();
    let mut command = Command::new(env::current_exe()?);
    command.args(["--bench", "--serve-empty", &address]);
    let server = Process::spawn(Sandbox::new("empty")?, command, "Build the benchmark again")?;
    let connector = [Connector::new(address.parse().map_err(anyhow::Error::msg)?)];
    let clients = server
        .wait_for_value(|| async {
            RpcClient::connect_all(&connector, spec.callers(), spec.protocol).await.ok()
        })
        .await?;
    Ok(run_callers(clients.into_iter().map(EmptyCaller).collect(), control).await)
}

#[derive(Clone, prost::Message)]
struct HealthCheckRequest {}

impl Rpc for HealthCheckRequest {
    const PATH: &str = "/grpc.health.v1.Health/Check";
    type Response = HealthCheckResponse;
}

struct EmptyCaller(RpcClient);

impl Caller for EmptyCaller {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        let status = self.0.call(&HealthCheckRequest {}).await?.status();
        Failure::ensure(status == ServingStatus::Serving, "the server is not serving").map(|()| 1)
    }
}

/// Creates and deletes one znode per caller, in multis. `--items new` adds a container parent to each.
pub async fn run_multis(zookeeper: &Client, spec: &WorkloadSpec, control: &RunControl) -> Result<Report> {
    let root = "/multis";
    zookeeper.create(root, b"", &CreateMode::Persistent.with_acls(Acls::anyone_all())).await?;
    let names = Rc::new(spec.generate_names());
    let caller_indexes: Vec<_> = (0..spec.callers()).collect();
    let writers =
        caller_indexes.chunks(spec.callers().div_ceil(MULTIS_IN_FLIGHT)).map(|callers| MultiWriter {
            zookeeper: zookeeper.clone().chroot(root).expect("the root is a valid path"),
            callers: callers.to_vec(),
            names: names.clone(),
            creates_parents: spec.items() == ItemDistribution::New,
        });
    let mut report = run_callers(writers.collect(), control).await;
    let remaining = zookeeper.list_children(root).await?.len();
    report
        .outcome
        .record(Failure::ensure(remaining == 0, format_args!("{remaining} znodes were not deleted")));
    Ok(report)
}

struct MultiWriter {
    zookeeper: Client,
    callers: Vec<usize>,
    names: Rc<Names>,
    creates_parents: bool,
}

impl MultiWriter {
    async fn create_and_delete(&self) -> Result<()> {
        let mut znodes = Vec::new();
        for &caller in &self.callers {
            let path = format!("/{}", self.names.get_name(self.names.select_index(caller)));
            if self.creates_parents {
                let child = format!("{path}/lock");
                znodes.extend([(path, CreateMode::Container), (child, CreateMode::Ephemeral)]);
            } else {
                znodes.push((path, CreateMode::Ephemeral));
            }
        }
        let mut multi = self.zookeeper.new_multi_writer();
        for (path, mode) in &znodes {
            multi.add_create(path, b"", &mode.with_acls(Acls::anyone_all()))?;
        }
        multi.commit().await?;
        znodes.iter().rev().try_for_each(|(path, _)| multi.add_delete(path, None))?;
        multi.commit().await?;
        Ok(())
    }
}

impl Caller for MultiWriter {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        self.create_and_delete().await.map_err(Failure::call)?;
        Ok(self.callers.len() as u64)
    }
}
