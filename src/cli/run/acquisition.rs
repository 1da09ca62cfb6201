//! Waits for the lock. After a sidecar's restart or a proxy's timeout, it resends the same request.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Status;

use super::{args::Args, held_leases::find_parent_lease_id};
use crate::{
    cli::{
        client::{RESPONSE_TIMEOUT, call_with_timeout},
        diagnostics::print_error,
    },
    client::Connection,
    model::{Reason, limits::MAX_WAIT, status::parse_request_error},
    proto::{
        AcquireRequest, Lease, LockMode, ReleaseRequest, lock_service_client::LockServiceClient,
        to_proto_duration,
    },
};

/// The minimum time between two attempts.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How long a waiting `run` tolerates an unreachable sidecar.
const MAX_OUTAGE: Duration = Duration::from_secs(300);
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);

pub type Service = LockServiceClient<Connection>;

pub struct Acquisition {
    service: Service,
    request: AcquireRequest,
    /// When `--wait` elapses.
    deadline: Option<Instant>,
}

impl Acquisition {
    pub fn new(service: Service, args: &Args) -> Self {
        let (name, names) = match &args.names[..] {
            [name] => (name.clone(), Vec::new()),
            names => (String::new(), names.into()),
        };
        let request = AcquireRequest {
            name,
            names,
            mode: if args.shared { LockMode::Shared } else { LockMode::Exclusive }.into(),
            wait: Some(to_proto_duration(args.wait.unwrap_or(MAX_WAIT))),
            owner: args.owner.clone().unwrap_or_default(),
            permits: args.permits,
            parent_lease_id: find_parent_lease_id(args).unwrap_or_default(),
            request_id: uuid::Uuid::new_v4().to_string(),
            min_hold: args.min_hold.map(to_proto_duration),
            ttl: None,
        };
        // The sidecar rejects a `wait` over the limit.
        Self { service, request, deadline: args.wait.map(|wait| Instant::now() + wait.min(MAX_WAIT)) }
    }

    /// Returns the lease, and the time at which its call was sent.
    pub async fn wait_for_grant(&mut self) -> Result<(Instant, Option<Lease>), Status> {
        // A wrong address or TLS setting fails here, so a later transport error is worth a retry.
        self.probe_sidecar().await?;
        let mut is_resend = false;
        loop {
            let (sent_at, wait) = (Instant::now(), self.get_remaining_wait());
            let call = self.service.acquire(self.request.clone());
            let status = match call_with_timeout(wait + RESPONSE_TIMEOUT, call).await {
                Ok(response) => return Ok((sent_at, response.lease)),
                Err(status) => status,
            };
            match get_reason(&status) {
                Some(Reason::LockBusy) if self.deadline.is_none() => {}
                Some(Reason::LeaseLost) if !self.request.parent_lease_id.is_empty() => {
                    print_error("the enclosing `run` has no lease at this sidecar, so this one is queued");
                    self.request.parent_lease_id.clear();
                }
                None | Some(Reason::ShuttingDown) if !(is_resend && wait.is_zero()) => {
                    sleep_until(sent_at + RETRY_INTERVAL).await;
                    self.wait_for_sidecar().await?;
                    is_resend = true;
                }
                _ => return Err(status),
            }
            self.request.wait = Some(to_proto_duration(self.get_remaining_wait()));
        }
    }

    /// Ends a cancelled request, which would otherwise keep its queue position for the grace period.
    pub async fn withdraw_request(mut self) {
        // If the lock is free, this call acquires it, and must not start a `min_hold`.
        if self.request.min_hold.is_some() {
            return;
        }
        let request = AcquireRequest { wait: Some(Default::default()), ..self.request };
        let withdrawal = async {
            let lease_id = self.service.acquire(request).await.ok()?.into_inner().lease?.lease_id;
            self.service.release(ReleaseRequest { lease_id }).await.ok()
        };
        _ = timeout(WITHDRAWAL_TIMEOUT, withdrawal).await;
    }

    fn get_remaining_wait(&self) -> Duration {
        self.deadline.map_or(MAX_WAIT, |deadline| deadline.saturating_duration_since(Instant::now()))
    }

    async fn wait_for_sidecar(&mut self) -> Result<(), Status> {
        let deadline = Instant::now() + self.get_remaining_wait().min(MAX_OUTAGE);
        loop {
            match self.probe_sidecar().await {
                Err(status) if get_reason(&status).is_none() && Instant::now() < deadline => {
                    sleep(RETRY_INTERVAL).await;
                }
                result => return result,
            }
        }
    }

    /// A `Release` of no lease changes nothing, needs no ZooKeeper, and is served during a drain.
    async fn probe_sidecar(&mut self) -> Result<(), Status> {
        let call = self.service.release(ReleaseRequest { lease_id: "none".into() });
        call_with_timeout(RESPONSE_TIMEOUT, call).await.map(drop)
    }
}

/// Returns `None` for an error that did not come from a sidecar.
pub fn get_reason(status: &Status) -> Option<Reason> {
    parse_request_error(status).map(|error| error.reason)
}
