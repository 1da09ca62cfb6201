//! A `lockusher serve` process. Each round starts new ones, so that peak memory is measured per round.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lockusher::{cli::bench::driver::CALL_TIMEOUT, client::Connector};

use crate::servers::{Port, Process, Sandbox, http_get};

pub struct Sidecar {
    pub connector: Connector,
    /// The time from process start until `/readyz` returned 200.
    pub ready_after: Duration,
    process: Process,
    _ports: [Port; 2],
}

/// Builds a command for a `lockusher` binary, with an empty environment.
pub fn build_command(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    command.env_clear();
    command
}

impl Sidecar {
    pub async fn start(binary: &Path, flags: &[&str], uses_unix_socket: bool) -> Result<Self> {
        let [port, admin] = [Port::reserve()?, Port::reserve()?];
        let sandbox = Sandbox::new("sidecar")?;
        let address = if uses_unix_socket {
            format!("unix:{}/socket", sandbox.path().display())
        } else {
            port.address().to_string()
        };
        let mut serve = build_command(binary);
        serve
            .args(["serve", "--listen", &address, "--admin-listen", &admin.address().to_string()])
            .args(flags);
        let started = Instant::now();
        let process = Process::spawn(sandbox, serve, "Check --sidecar and --baseline")?;
        while !is_ready(&admin).await {
            ensure!(
                process.is_running() && started.elapsed() < CALL_TIMEOUT,
                "the sidecar did not become ready:\n{}",
                process.log()
            );
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let connector = Connector::new(address.parse().map_err(anyhow::Error::msg)?);
        Ok(Self { connector, ready_after: started.elapsed(), process, _ports: [port, admin] })
    }

    /// The peak resident memory, in bytes.
    pub fn read_peak_memory_bytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.pid()))?;
        let kibibytes = status.lines().find_map(|line| line.strip_circumfix("VmHWM:", "kB"));
        let kibibytes = kibibytes.with_context(|| format!("the sidecar exited:\n{}", self.process.log()))?;
        Ok(kibibytes.trim().parse::<f64>()? * 1024.0)
    }
}

async fn is_ready(admin: &Port) -> bool {
    matches!(http_get(&admin.address().to_string(), "/readyz").await, Ok((200, _)))
}

/// Returns the peak resident memory of the largest sidecar.
pub fn get_peak_memory_mb(sidecars: &[Sidecar]) -> Result<f64> {
    sidecars.iter().try_fold(0.0, |peak: f64, sidecar| Ok(peak.max(sidecar.read_peak_memory_bytes()? / 1e6)))
}
