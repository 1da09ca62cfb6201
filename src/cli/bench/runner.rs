//! Sets up, runs, verifies and cleans up one workload.

use std::{rc::Rc, time::Duration};

use super::{
    client::RpcClient,
    driver::{RunControl, with_timeout},
    expected_stock::{ExpectedStock, INITIAL_STOCK},
    failure::Failure,
    fixture::StockFixture,
    locks,
    report::Report,
    stock,
    workload::{Protocol, Workload, WorkloadKind, WorkloadSpec},
};
use crate::client::{Address, ConnectError, Connector};

/// The timeout of the preflight lock request, which detects a wrong address or token before any setup.
const PREFLIGHT_TIMEOUT: Duration = Duration::from_secs(15);

/// The reason that a run could not start.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("{0}")]
    Options(String),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("the preflight lock request to {address} failed: {cause}")]
    Preflight { address: Address, cause: Failure },
    #[error("the run's setup failed: {0}")]
    Setup(Failure),
}

/// Runs the workload with its callers distributed over `sidecars`, verifies the result, and cleans up.
pub async fn run_workload(
    spec: &WorkloadSpec,
    sidecars: &[Connector],
    control: &RunControl,
) -> Result<Report, RunError> {
    let names = spec.generate_names();
    spec.validate(&names).map_err(RunError::Options)?;
    for sidecar in sidecars {
        run_preflight(sidecar, format!("{}first", names.prefix)).await?;
    }
    let clients = RpcClient::connect_all(sidecars, spec.callers(), spec.protocol).await?;
    match spec.kind() {
        WorkloadKind::AcquireRelease => Ok(locks::run_acquire_release(spec, clients, names, control).await),
        WorkloadKind::HeldLocks => {
            let holders = RpcClient::connect_all(sidecars, names.count(), Protocol::Grpc).await?;
            locks::run_on_held_locks(spec.workload, clients, holders, names, control)
                .await
                .map_err(RunError::Setup)
        }
        WorkloadKind::Stock => {
            let initial = if spec.workload == Workload::SoldOut { 0 } else { INITIAL_STOCK };
            let expected_stock = Rc::new(ExpectedStock::new(names, initial));
            run_with_fixture(
                spec,
                StockFixture { client: RpcClient::connect(&sidecars[0]).await?, expected_stock },
                clients,
                control,
            )
            .await
        }
    }
}

async fn run_with_fixture(
    spec: &WorkloadSpec,
    mut fixture: StockFixture,
    clients: Vec<RpcClient>,
    control: &RunControl,
) -> Result<Report, RunError> {
    let run = async {
        fixture.create().await?;
        if spec.workload == Workload::Limited {
            fixture.set_buyer_limits().await?;
        }
        let mut report = stock::run_stock_workload(spec, clients, &fixture.expected_stock, control).await;
        report.outcome.record(fixture.verify().await);
        Ok(report)
    };
    let result = run.await;
    let deletion = fixture.delete().await;
    let mut report = result.map_err(RunError::Setup)?;
    if deletion.is_err() {
        report.outcome.undeleted_prefix = Some(fixture.expected_stock.names.prefix.clone());
    }
    report.outcome.record(deletion);
    Ok(report)
}

async fn run_preflight(sidecar: &Connector, name: String) -> Result<(), RunError> {
    let mut client = RpcClient::connect(sidecar).await?;
    let acquire_and_release = async {
        let lease = locks::acquire(&mut client, name).await?;
        locks::release(&mut client, lease.lease_id).await
    };
    let result = with_timeout(PREFLIGHT_TIMEOUT, acquire_and_release).await;
    result.map_err(|cause| RunError::Preflight { address: sidecar.address.clone(), cause })
}
