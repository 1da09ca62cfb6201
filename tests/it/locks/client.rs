//! Request builders, sidecar setup, and a lock client that tracks lease validity on its own clock.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst},
    time::{Duration, Instant},
};

use lockusher::proto::{
    AcquireRequest, HoldRequest, HoldResponse, Holder, InspectLockRequest, InspectLockResponse, Lease,
    LockMode, RenewRequest, lock_service_client::LockServiceClient,
};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming, transport::Channel};
use zookeeper_client::{Acls, CreateMode};

use crate::{
    servers::Proxy,
    support::{
        Reason, Sidecar, SidecarBuilder, TEST_TIMEOUT, TestEnvironment, get_reason, millis, seconds,
        to_duration, wait_for_value, wait_until, with_timeout,
    },
};

/// For tests that wait for a session or a lease to expire.
pub const SHORT_SESSION_TIMEOUT: &str = "4s";
/// No lease expires during a test, so a grant to the next waiter implies a release.
pub const LONG_SESSION_TIMEOUT: &str = "20m";

pub fn configure_long_session(environment: &TestEnvironment) -> SidecarBuilder {
    environment.sidecar_builder().flag("--session-timeout", LONG_SESSION_TIMEOUT)
}

pub fn configure_short_session(environment: &TestEnvironment) -> SidecarBuilder {
    environment.sidecar_builder().flag("--session-timeout", SHORT_SESSION_TIMEOUT)
}

pub async fn start_sidecars<const N: usize>(builder: SidecarBuilder) -> [Sidecar; N] {
    let started = futures_util::future::join_all((0..N).map(|_| builder.start())).await;
    started.try_into().unwrap_or_else(|_| unreachable!("N were started"))
}

/// A sidecar that reaches ZooKeeper through a proxy.
pub async fn start_with_proxy(environment: &TestEnvironment, builder: SidecarBuilder) -> (Sidecar, Proxy) {
    let proxy = environment.zookeeper_proxy().await;
    (builder.flag("--zk", proxy.address()).start().await, proxy)
}

pub fn build_exclusive(name: &str) -> AcquireRequest {
    AcquireRequest { name: name.into(), wait: seconds(TEST_TIMEOUT.as_secs()), ..Default::default() }
}

pub fn build_shared(name: &str) -> AcquireRequest {
    AcquireRequest { mode: LockMode::Shared.into(), ..build_exclusive(name) }
}

pub fn build_semaphore(name: &str, permits: i32) -> AcquireRequest {
    AcquireRequest { permits: Some(permits), ..build_exclusive(name) }
}

pub fn build_multi_lock(names: &[&str]) -> AcquireRequest {
    AcquireRequest { names: names.iter().map(|&name| name.into()).collect(), ..build_exclusive("") }
}

pub fn build_with_owner(name: &str, owner: &str) -> AcquireRequest {
    AcquireRequest { owner: owner.into(), ..build_exclusive(name) }
}

pub fn with_zero_wait(request: AcquireRequest) -> AcquireRequest {
    AcquireRequest { wait: millis(0), ..request }
}

/// A lease and its validity on the caller's monotonic clock.
#[derive(Clone, Debug)]
pub struct Grant {
    pub lease: Lease,
    pub received_at: Instant,
    pub valid_until: Instant,
}

impl Grant {
    fn new(lease: Option<Lease>, sent_at: Instant) -> Self {
        let lease = lease.expect("a grant has a lease");
        let valid_until = sent_at + to_duration(lease.elapsed) + to_duration(lease.ttl);
        Self { lease, received_at: Instant::now(), valid_until }
    }

    #[track_caller]
    pub fn assert_granted_after(&self, earlier: &Grant) {
        let overlap = earlier.valid_until.saturating_duration_since(self.received_at);
        assert_eq!(overlap, Duration::ZERO, "granted while the earlier lease was valid");
        assert!(self.lease.fencing_token > earlier.lease.fencing_token, "{self:?} after {earlier:?}");
    }
}

/// A pending `Acquire`. Dropping it cancels the call.
pub struct Waiter(AbortOnDropHandle<Result<Grant, Status>>);

impl Waiter {
    pub async fn wait_for_result(self) -> Result<Grant, Status> {
        with_timeout("a waiter's response", self.0).await.unwrap()
    }

    pub async fn wait_for_grant(self) -> Grant {
        self.wait_for_result().await.unwrap()
    }

    /// Makes a ZooKeeper round trip first, so that a grant in flight arrives before the assertion.
    pub async fn assert_pending(&self, sidecar: &Sidecar) {
        sidecar.release(&sidecar.acquire("round-trip").await).await;
        assert!(!self.0.is_finished(), "the waiter is no longer pending");
    }
}

/// A `Hold` that has been granted. Dropping it cancels the call.
pub struct HoldStream {
    messages: Streaming<HoldResponse>,
    sent_at: Instant,
    pub latest: Grant,
    pub was_at_risk: bool,
}

impl HoldStream {
    pub async fn start(channel: Channel, request: AcquireRequest) -> Result<Self, Status> {
        let AcquireRequest { name, mode, wait, owner, permits, names, .. } = request;
        let request = HoldRequest { name, mode, wait, owner, permits, names, ..Default::default() };
        Self::start_with(channel, request).await
    }

    pub async fn start_with(channel: Channel, request: HoldRequest) -> Result<Self, Status> {
        let sent_at = Instant::now();
        let mut messages = LockServiceClient::new(channel).hold(request).await?.into_inner();
        let first =
            with_timeout("a hold's grant", messages.message()).await?.expect("a hold ends with a status");
        Ok(Self { messages, sent_at, latest: Grant::new(first.lease, sent_at), was_at_risk: first.at_risk })
    }

    pub async fn receive_update(&mut self) -> Result<(), Status> {
        let message = with_timeout("the next Hold message", self.messages.message()).await?;
        let message = message.expect("a hold ends with a status");
        self.was_at_risk |= message.at_risk;
        self.latest = Grant::new(message.lease, self.sent_at);
        Ok(())
    }

    pub async fn wait_for_error(&mut self) -> Result<(), Status> {
        loop {
            self.receive_update().await?;
        }
    }

    /// Receives renewals until `valid_until` is after `time`. Panics if the stream fails.
    pub async fn wait_until_valid_past(&mut self, time: Instant) {
        while self.latest.valid_until <= time {
            self.receive_update().await.unwrap();
        }
    }
}

impl Sidecar {
    pub(super) fn spawn_acquire(&self, request: AcquireRequest) -> Waiter {
        let mut locks = self.locks();
        Waiter(AbortOnDropHandle::new(tokio::spawn(async move {
            let sent_at = Instant::now();
            Ok(Grant::new(locks.acquire(request).await?.into_inner().lease, sent_at))
        })))
    }

    /// Returns once the call has a znode of its own in the lock's queue.
    pub(super) async fn enqueue_waiter(
        &self,
        environment: &TestEnvironment,
        request: AcquireRequest,
    ) -> Waiter {
        let name = request.names.first().unwrap_or(&request.name).clone();
        let length = environment.list_lock_nodes(&name).await.len();
        // Exceeds the fairness window, within which the call would share the previous call's znode.
        sleep(Duration::from_millis(11)).await;
        let waiter = self.spawn_acquire(request);
        environment.wait_for_queue_length(&name, length + 1).await;
        waiter
    }

    pub(super) async fn acquire_grant(&self, request: AcquireRequest) -> Grant {
        self.spawn_acquire(request).wait_for_grant().await
    }

    pub(super) async fn start_hold(&self, request: AcquireRequest) -> HoldStream {
        HoldStream::start(self.channel.clone(), request).await.unwrap()
    }

    pub(super) async fn renew_with_ttl(
        &self,
        lease: &Lease,
        ttl: Option<prost_types::Duration>,
    ) -> Result<Grant, Status> {
        let sent_at = Instant::now();
        let reply = self.locks().renew(RenewRequest { lease_id: lease.lease_id.clone(), ttl }).await?;
        Ok(Grant::new(reply.into_inner().lease, sent_at))
    }

    pub(super) async fn renew_lease(&self, lease: &Lease) -> Result<Grant, Status> {
        self.renew_with_ttl(lease, None).await
    }

    /// Renews repeatedly until `LEASE_LOST`. Returns the last successful renewal and each error reason.
    pub(super) async fn renew_until_lost(&self, mut latest: Grant) -> (Grant, Vec<Reason>) {
        let mut reasons = Vec::new();
        wait_until("the lease to be lost", async || {
            match self.renew_lease(&latest.lease).await {
                Ok(renewed) => latest = renewed,
                Err(status) => reasons.push(get_reason(&status).expect("an error reason")),
            }
            reasons.last() == Some(&Reason::LeaseLost)
        })
        .await;
        (latest, reasons)
    }

    /// Returns a channel to the sidecar, and the fault proxy that it connects through.
    pub(super) async fn connect_through_proxy(&self) -> (Channel, Proxy) {
        let proxy = Proxy::start(self.address.parse().unwrap()).await.unwrap();
        (Channel::from_shared(format!("http://{}", proxy.address())).unwrap().connect_lazy(), proxy)
    }

    pub(super) async fn inspect_lock(&self, name: &str) -> InspectLockResponse {
        self.locks().inspect_lock(InspectLockRequest { name: name.into() }).await.unwrap().into_inner()
    }

    /// Waits until a holder's token is published in the lock's znodes, and returns that holder.
    pub(super) async fn wait_for_published_holder(&self, name: &str) -> Holder {
        let find_published_holder =
            async || self.inspect_lock(name).await.holders.pop().filter(|holder| holder.fencing_token > 0);
        wait_for_value("a holder to be published", find_published_holder).await
    }

    pub async fn wait_for_gauge(&self, gauge: &str, value: usize) {
        let series = format!("lockusher_{gauge}");
        wait_until(&format!("{value} {gauge}"), async || self.get_metric(&series).await == value as f64).await
    }

    pub(super) async fn get_session_count(&self) -> f64 {
        self.get_metric("lockusher_zookeeper_sessions_total").await
    }
}

/// A counter with a non-atomic increment, which detects concurrent holders.
#[derive(Default)]
pub struct GuardedCounter {
    count: AtomicUsize,
    last_token: AtomicI64,
    is_in_use: AtomicBool,
}

impl GuardedCounter {
    pub async fn increment_under_lock(&self, sidecar: &Sidecar, request: AcquireRequest) {
        let lease = sidecar.acquire_with(request).await.unwrap();
        assert!(
            self.last_token.swap(lease.fencing_token, SeqCst) < lease.fencing_token,
            "the fencing token did not increase"
        );
        self.increment().await;
        assert!(sidecar.release(&lease).await);
    }

    pub async fn increment(&self) {
        assert!(!self.is_in_use.swap(true, SeqCst), "two holders");
        let count = self.get_count();
        sleep(Duration::from_millis(1)).await;
        self.count.store(count + 1, SeqCst);
        self.is_in_use.store(false, SeqCst);
    }

    pub fn get_count(&self) -> usize {
        self.count.load(SeqCst)
    }
}

/// Creates a child of `lock` as another ZooKeeper client would, and returns its path.
pub async fn create_foreign_node(
    environment: &TestEnvironment,
    lock: &str,
    name: &str,
    mode: CreateMode,
) -> String {
    let (zk, path) = (environment.get_zookeeper_client().await, format!("{}/{name}", environment.path(lock)));
    zk.mkdir(&environment.path(lock), &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
    let (_, sequence) =
        zk.create(&path, b"foreign-owner", &mode.with_acls(Acls::anyone_all())).await.unwrap();
    if mode == CreateMode::EphemeralSequential { format!("{path}{sequence}") } else { path }
}

/// Deletes the znode at `index` in the lock's queue, bypassing the sidecar.
pub async fn delete_lock_node(environment: &TestEnvironment, lock: &str, index: usize) {
    let path = format!("{}/{}", environment.path(lock), environment.list_lock_nodes(lock).await[index]);
    environment.get_zookeeper_client().await.delete(&path, None).await.unwrap();
}

/// Waits until at least `sessions` sessions have a data watch on each lock node in `indexes`.
pub async fn wait_for_watches(
    environment: &TestEnvironment,
    lock: &str,
    indexes: std::ops::Range<usize>,
    sessions: usize,
) {
    let children = environment.list_lock_nodes(lock).await;
    wait_until("the watches to be set", async || {
        let report = environment.zookeeper.send_four_letter_command("wchp").await.unwrap_or_default();
        children[indexes.clone()].iter().all(|child| {
            let watchers = report.lines().skip_while(|line| !line.ends_with(child)).skip(1);
            watchers.take_while(|line| line.starts_with('\t')).count() >= sessions
        })
    })
    .await
}
