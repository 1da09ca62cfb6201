//! Runs `lockusher serve` as a child process.

use std::{fmt::Display, ops::Deref, process::ExitStatus};

use lockusher::proto::{
    AcquireRequest, Lease, ReleaseRequest, lock_service_client::LockServiceClient,
    stock_service_client::StockServiceClient,
};
use nix::sys::signal::Signal;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use super::{CommandOutput, millis, run, seconds, wait_for_value, wait_until};
use crate::servers::{Process, Sandbox, http_get};

/// A builder for a `lockusher serve` command line. By default it listens on free ports.
#[derive(Clone)]
pub struct SidecarBuilder {
    flags: Vec<(String, String)>,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl SidecarBuilder {
    /// Sets no `--zk` or `--redis`. [`super::TestEnvironment::sidecar_builder`] sets them.
    pub fn new() -> Self {
        let serve = Self { flags: Vec::new(), args: Vec::new(), env: Vec::new() };
        serve.flag("--listen", "127.0.0.1:0").flag("--admin-listen", "127.0.0.1:0")
    }

    /// Sets a flag, replacing any earlier value.
    pub fn flag(self, name: &str, value: impl Display) -> Self {
        let mut serve = self.without(name);
        serve.flags.push((name.into(), value.to_string()));
        serve
    }

    pub fn without(mut self, name: &str) -> Self {
        self.flags.retain(|(flag, _)| flag != name);
        self
    }

    /// Appends raw arguments, and removes any [`Self::flag`] that they name.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Display>) -> Self {
        for arg in args.into_iter().map(|arg| arg.to_string()) {
            self = self.without(&arg);
            self.args.push(arg);
        }
        self
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.env.push((name.into(), value.to_string()));
        self
    }

    pub fn command(&self) -> std::process::Command {
        let mut command = super::build_lockusher_command(["serve"]);
        command.args(self.flags.iter().flat_map(|(name, value)| [name, value]));
        command.args(&self.args).envs(self.env.iter().cloned());
        command
    }

    /// Starts the sidecar, and waits until `/readyz` returns 200.
    pub async fn start(&self) -> Sidecar {
        let sidecar = self.spawn().await;
        sidecar.wait_until_ready().await;
        sidecar
    }

    /// Starts the sidecar, and waits only until it listens.
    pub async fn spawn(&self) -> Sidecar {
        Sidecar::spawn(self.command()).await
    }

    /// Runs a sidecar that is expected to fail at startup, and returns its stderr.
    pub async fn run_until_failure(&self) -> String {
        run(self.command()).await.expect_failure()
    }
}

/// A running sidecar. It dereferences to [`Process`], to signal it and to read its log and memory.
/// Dropping it kills it, and prints its log if the test is failing.
pub struct Sidecar {
    process: Process,
    /// `127.0.0.1:PORT` or `unix:PATH`.
    pub address: String,
    pub admin_address: String,
    /// A plaintext channel that connects on the first call.
    pub channel: Channel,
}

impl Sidecar {
    /// Runs any command that prints the sidecar's `listening on` line, such as `lockusher dev`.
    pub async fn spawn(command: std::process::Command) -> Self {
        let process = Process::spawn(Sandbox::new("sidecar").unwrap(), command, "Run scripts/test").unwrap();
        let addresses = process.wait_for_value(|| async {
            let stdout = process.stdout();
            let line = stdout.split_once("listening on ")?.1.split_once('\n')?.0;
            line.split_once(", admin on ").map(|(main, admin)| (main.to_owned(), admin.to_owned()))
        });
        let (address, admin_address) = addresses.await.unwrap();
        Self { process, channel: build_endpoint(&address).connect_lazy(), address, admin_address }
    }

    /// Opens a dedicated connection, which closes when the last clone of the channel is dropped.
    pub async fn connect(&self) -> Channel {
        build_endpoint(&self.address).connect().await.unwrap()
    }

    pub fn locks(&self) -> LockServiceClient<Channel> {
        LockServiceClient::new(self.channel.clone())
    }

    pub fn stock(&self) -> StockServiceClient<Channel> {
        StockServiceClient::new(self.channel.clone())
    }

    /// Acquires an exclusive lock, waiting for up to `TEST_TIMEOUT`.
    pub async fn acquire(&self, name: &str) -> Lease {
        let wait = seconds(super::TEST_TIMEOUT.as_secs());
        self.acquire_with(AcquireRequest { name: name.into(), wait, ..Default::default() }).await.unwrap()
    }

    pub async fn try_acquire(&self, name: &str) -> Result<Lease, Status> {
        self.acquire_with(AcquireRequest { name: name.into(), wait: millis(0), ..Default::default() }).await
    }

    pub async fn acquire_with(&self, request: AcquireRequest) -> Result<Lease, Status> {
        Ok(self.locks().acquire(request).await?.into_inner().lease.expect("a grant has a lease"))
    }

    /// Returns false if the lease had already ended.
    pub async fn release(&self, lease: &Lease) -> bool {
        let request = ReleaseRequest { lease_id: lease.lease_id.clone() };
        self.locks().release(request).await.unwrap().into_inner().released()
    }

    /// The status and body of a page on the admin port.
    pub async fn get_admin_page(&self, path: &str) -> (u16, String) {
        http_get(&self.admin_address, path).await.unwrap()
    }

    pub async fn is_ready(&self) -> bool {
        self.get_admin_page("/readyz").await.0 == 200
    }

    pub async fn wait_until_ready(&self) {
        wait_until("the sidecar to be ready", async || self.is_ready().await).await
    }

    pub async fn wait_until_not_ready(&self) {
        wait_until("the sidecar to be not ready", async || !self.is_ready().await).await
    }

    /// Sums the series that match `series`, such as `lockusher_refusals_total`, or returns 0 if none does.
    /// Write any labels as `/metrics` formats them.
    pub async fn get_metric(&self, series: &str) -> f64 {
        let (_, page) = self.get_admin_page("/metrics").await;
        let suffixes = page.lines().filter_map(|line| line.strip_prefix(series));
        let values = suffixes
            .filter(|suffix| suffix.starts_with([' ', '{']))
            .filter_map(|suffix| suffix.rsplit_once(' '));
        values.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }

    pub async fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the log"), async || self.log().contains(text)).await
    }

    /// Sends SIGTERM. [`Self::wait_for_exit`] waits for the drain.
    pub fn terminate(&self) {
        self.signal(Signal::SIGTERM);
    }

    pub async fn wait_for_exit(&self) -> ExitStatus {
        wait_for_value("the sidecar to exit", async || self.exit_status()).await
    }

    /// Calls a method such as `lockusher.v1.LockService/Acquire` with grpcurl.
    pub async fn run_grpcurl(&self, method: &str, json: &str) -> CommandOutput {
        super::run_grpcurl(["-plaintext", "-d", json, &self.address, method]).await
    }
}

impl Deref for Sidecar {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of the sidecar at {}\n{}", self.address, self.stderr());
        }
    }
}

fn build_endpoint(address: &str) -> Endpoint {
    let scheme = if address.starts_with("unix:") { "" } else { "http://" };
    Endpoint::from_shared(format!("{scheme}{address}")).unwrap()
}
