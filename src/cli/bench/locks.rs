//! The lock workloads.

use std::rc::Rc;

use futures_util::future::try_join_all;
use tonic::Status;

use super::{
    client::RpcClient,
    driver::{CALL_TIMEOUT, Caller, LOCK_WAIT, RunControl, run_callers, with_timeout},
    failure::Failure,
    grpc::ResponseStream,
    lock_checker::{LockClient, run_lock_clients},
    names::Names,
    report::Report,
    workload::{Workload, WorkloadSpec},
};
use crate::proto::{
    AcquireRequest, ForceReleaseRequest, HoldRequest, HoldResponse, InspectLockRequest, Lease,
    ListLocksRequest, LockMode, ReleaseRequest, RenewRequest, WatchLockRequest, WatchLockResponse,
};

/// In the `read-write` workload, one of every `CALLERS_PER_WRITER` callers takes the exclusive lock.
const CALLERS_PER_WRITER: usize = 10;

/// Acquires the exclusive lock `name`.
pub async fn acquire(client: &mut RpcClient, name: String) -> Result<Lease, Status> {
    let request = AcquireRequest { name, wait: Some(LOCK_WAIT), ..Default::default() };
    Ok(client.call(&request).await?.lease.unwrap_or_default())
}

/// Releases a lease. Fails if the lease had already ended.
pub async fn release(client: &mut RpcClient, lease_id: String) -> Result<(), Failure> {
    let released = client.call(&ReleaseRequest { lease_id }).await?.released();
    if released { Ok(()) } else { Err(Failure::call("the lease ended before Release was called")) }
}

/// Runs a workload in which callers repeatedly acquire and release locks.
pub(super) async fn run_acquire_release(
    spec: &WorkloadSpec,
    clients: Vec<RpcClient>,
    names: Names,
    control: &RunControl,
) -> Report {
    let lock_clients = clients.into_iter().enumerate().map(|(caller_index, client)| {
        let mut request = AcquireRequest { wait: Some(LOCK_WAIT), ..Default::default() };
        match spec.workload {
            Workload::ReadWrite if caller_index % CALLERS_PER_WRITER == 0 => {}
            Workload::Shared | Workload::ReadWrite => request.set_mode(LockMode::Shared),
            Workload::Counted => request.permits = Some(spec.size() as i32),
            _ => {}
        }
        SidecarLockClient { client, workload: spec.workload, request, lease: Lease::default(), stream: None }
    });
    run_lock_clients(lock_clients.collect(), names, control).await
}

struct SidecarLockClient {
    client: RpcClient,
    workload: Workload,
    request: AcquireRequest,
    lease: Lease,
    stream: Option<ResponseStream>,
}

impl LockClient for SidecarLockClient {
    async fn acquire(&mut self, names: &[String], tokens: &mut Vec<i64>) -> Result<(), Failure> {
        match names {
            [name] => self.request.name.clone_from(name),
            _ => names.clone_into(&mut self.request.names),
        }
        if self.workload == Workload::Hold {
            let held = HeldLock::acquire(&mut self.client, self.request.name.clone()).await?;
            (self.lease, self.stream) = (held.lease, Some(held.stream));
        } else {
            self.lease = self.client.call(&self.request).await?.lease.unwrap_or_default();
        }
        match names {
            [_] => tokens.push(self.lease.fencing_token),
            _ => tokens.extend(names.iter().map(|name| self.lease.fencing_tokens.get(name).unwrap_or(&0))),
        }
        Ok(())
    }

    async fn release(&mut self) -> Result<(), Failure> {
        let Lease { lease_id, name, fencing_token, .. } = std::mem::take(&mut self.lease);
        match self.workload {
            Workload::Hold => self.stream = None,
            Workload::ForceRelease => {
                let forced = self
                    .client
                    .call(&ForceReleaseRequest { name, fencing_token, ..Default::default() })
                    .await;
                self.client.call(&ReleaseRequest { lease_id }).await?;
                let released_token = forced?.holder.unwrap_or_default().fencing_token;
                Failure::ensure(
                    released_token == fencing_token,
                    format_args!("ForceRelease ended token {released_token}, expected {fencing_token}"),
                )?;
            }
            _ => release(&mut self.client, lease_id).await?,
        }
        Ok(())
    }

    fn permits(&self) -> u32 {
        match self.request.mode() {
            LockMode::Shared => u32::MAX,
            _ => self.request.permits.map_or(1, i32::cast_unsigned),
        }
    }
}

/// A lock that is held by a `Hold` stream until this value is dropped.
struct HeldLock {
    lease: Lease,
    stream: ResponseStream,
}

impl HeldLock {
    async fn acquire(client: &mut RpcClient, name: String) -> Result<Self, Status> {
        let mut stream = client.open_stream(&HoldRequest { name, ..Default::default() }).await?;
        Ok(Self { lease: stream.next::<HoldResponse>().await?.lease.unwrap_or_default(), stream })
    }
}

/// Runs a workload on locks that are held for the whole run. `holders` has one gRPC client per name.
pub(super) async fn run_on_held_locks(
    workload: Workload,
    clients: Vec<RpcClient>,
    mut holders: Vec<RpcClient>,
    names: Names,
    control: &RunControl,
) -> Result<Report, Failure> {
    let acquisitions = holders
        .iter_mut()
        .enumerate()
        .map(|(index, client)| HeldLock::acquire(client, names.get_name(index)));
    let held = with_timeout(CALL_TIMEOUT, try_join_all(acquisitions)).await?;
    let held_leases =
        Rc::new(HeldLeases { names, leases: held.iter().map(|held| held.lease.clone()).collect() });
    let callers = clients.into_iter().enumerate();
    let callers = callers.map(|(caller_index, client)| HeldLockCaller {
        client,
        caller_index,
        workload,
        held_leases: held_leases.clone(),
    });
    let mut report = run_callers(callers.collect(), control).await;

    // Cancelling a stream has no response, so call `Release` to confirm that the locks are free.
    let releases =
        holders.iter_mut().zip(&held).map(|(client, held)| release(client, held.lease.lease_id.clone()));
    report.outcome.record(with_timeout(CALL_TIMEOUT, try_join_all(releases)).await.map(drop));
    Ok(report)
}

struct HeldLeases {
    names: Names,
    leases: Vec<Lease>,
}

struct HeldLockCaller {
    client: RpcClient,
    caller_index: usize,
    workload: Workload,
    held_leases: Rc<HeldLeases>,
}

impl Caller for HeldLockCaller {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        let HeldLeases { names, leases } = &*self.held_leases;
        let lease = &leases[names.select_index(self.caller_index)];
        let name = lease.name.clone();
        let check_same_token = |other: &Lease| {
            let (before, after) = (lease.fencing_token, other.fencing_token);
            Failure::ensure(
                before == after,
                format_args!("the lease's fencing token changed from {before} to {after}"),
            )
        };
        let check_holder_count = |actual: usize, expected: usize| {
            Failure::ensure(
                actual == expected,
                format_args!("the response has {actual} holders, expected {expected}"),
            )
        };
        let result = match self.workload {
            Workload::Renew => {
                let request = RenewRequest { lease_id: lease.lease_id.clone(), ttl: None };
                check_same_token(&self.client.call(&request).await?.lease.unwrap_or_default())
            }
            Workload::Reenter => {
                let request =
                    AcquireRequest { name, parent_lease_id: lease.lease_id.clone(), ..Default::default() };
                let child = self.client.call(&request).await?.lease.unwrap_or_default();
                check_same_token(&child).and(release(&mut self.client, child.lease_id).await)
            }
            Workload::Inspect => {
                check_holder_count(self.client.call(&InspectLockRequest { name }).await?.holders.len(), 1)
            }
            Workload::Watch => {
                let mut changes = self.client.open_stream(&WatchLockRequest { name }).await?;
                check_holder_count(changes.next::<WatchLockResponse>().await?.holders.len(), 1)
            }
            _ => {
                let mut request = ListLocksRequest { prefix: names.prefix.clone(), ..Default::default() };
                let mut listed_count = 0;
                loop {
                    let page = self.client.call(&request).await?;
                    listed_count += page.locks.len();
                    request.page_token = page.next_page_token;
                    if request.page_token.is_empty() || listed_count > leases.len() {
                        break check_holder_count(listed_count, leases.len());
                    }
                }
            }
        };
        result.map(|()| 1)
    }
}
