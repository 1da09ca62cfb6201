//! No load takes the sidecar past `--max-memory`, or keeps it from serving other callers.

mod calls;
mod connections;
mod overload;
mod reads;

use lockusher::proto::{Lease, RenewRequest};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::{Sidecar, SidecarBuilder, TestEnvironment, build_program_command, wait_until};

/// A sidecar that aborts if its data segment far exceeds `--max-memory`. The resource limit counts address
/// space, so [`Self::assert_peak_within_limit`] makes the exact check.
struct CappedSidecar {
    sidecar: Sidecar,
    limit_mib: usize,
}

impl CappedSidecar {
    async fn start(environment: &TestEnvironment, limit_mib: usize) -> Self {
        Self::start_with(environment.sidecar_builder(), limit_mib).await
    }

    async fn start_with(builder: SidecarBuilder, limit_mib: usize) -> Self {
        let builder = builder.flag("--session-timeout", "20m").flag("--max-memory", limit_mib << 20);
        let sidecar = start_with_data_limit(builder, (limit_mib + 128) << 10).await;
        Self { sidecar, limit_mib }
    }

    fn read_peak_kib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    fn assert_peak_within_limit(&self) {
        let peak_kib = self.read_peak_kib();
        println!("peak resident size: {} of {} MiB", peak_kib >> 10, self.limit_mib);
        assert!(peak_kib <= self.limit_mib << 10, "the peak resident size was {peak_kib} KiB");
    }

    async fn get_reserved_bytes(&self, class: &str) -> usize {
        self.get_metric(&format!("lockusher_memory_reserved_bytes{{class=\"{class}\"}}")).await as usize
    }

    async fn wait_for_empty_class(&self, class: &str) {
        wait_until(&format!("{class} to be empty"), async || self.get_reserved_bytes(class).await == 0).await
    }

    /// Uses a new connection, as a holder does whose connection has broken.
    async fn assert_renewal_and_health_check_succeed(&self, lease: &Lease) {
        let channel = self.connect().await;
        let mut locks = lockusher::proto::lock_service_client::LockServiceClient::new(channel.clone());
        locks.renew(RenewRequest { lease_id: lease.lease_id.clone(), ttl: None }).await.unwrap();
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap();
        assert!(self.is_ready().await);
    }
}

impl std::ops::Deref for CappedSidecar {
    type Target = Sidecar;

    fn deref(&self) -> &Sidecar {
        &self.sidecar
    }
}

/// Starts a sidecar that aborts if its data segment exceeds `limit_kib`.
pub async fn start_with_data_limit(builder: SidecarBuilder, limit_kib: usize) -> Sidecar {
    let builder = builder.command();
    let mut shell = build_program_command("sh");
    shell.args(["-c", &format!("ulimit -d {limit_kib} && exec \"$@\""), "sh"]);
    shell.arg(builder.get_program()).args(builder.get_args());
    let sidecar = Sidecar::spawn(shell).await;
    sidecar.wait_until_ready().await;
    sidecar
}

#[tokio::test]
async fn max_memory_accepts_bytes_and_units_and_rejects_other_values() {
    let environment = TestEnvironment::new().await;
    for (value, expected) in
        [("268435456", 256 << 20), ("256Mi", 256 << 20), ("64MiB", 64 << 20), ("1G", 1_000_000_000)]
    {
        let sidecar = environment.sidecar_builder().env("LOCKUSHER_MAX_MEMORY", value).spawn().await;
        assert_eq!(sidecar.get_metric("lockusher_memory_limit_bytes").await, f64::from(expected));
    }
    for (value, expected) in [("256", "needs at least 64.0 MiB"), ("plenty", "such as 256Mi")] {
        let error = environment.sidecar_builder().flag("--max-memory", value).run_until_failure().await;
        assert!(error.contains("--max-memory") && error.contains(expected), "{error}");
    }
}
