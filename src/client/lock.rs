//! Acquires locks, and elects a leader.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{
    Call, Client, Error, Lease, LockGuard,
    call::impl_rpc,
    guard::release_lease,
    retry::{Effect, RetryPolicy, get_backoff},
};
use crate::{
    model::RequestError,
    proto::{
        AcquireRequest, HoldRequest, LockMode, lock_service_client::LockServiceClient, to_proto_duration,
    },
};

/// Bounds how long the lease of a cancelled or failed re-entry keeps the lock.
/// It fits the shortest session timeout.
const REENTRY_TTL: Duration = Duration::from_millis(50);

// Only for re-entry.
impl_rpc!(LockService / Acquire(AcquireRequest) -> AcquireResponse, None);

impl Client {
    /// Requests the lock `name`. By default it is exclusive, and the wait has no limit.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # async fn write_report(fencing_token: i64) {}
    /// # async fn example(client: lockusher::client::Client) -> Result<(), lockusher::client::Error> {
    /// let guard = client.lock("report").wait(Duration::from_secs(5)).await?;
    /// guard.run(write_report(guard.fencing_token())).await?;
    /// guard.release().await
    /// # }
    /// ```
    pub fn lock(&self, name: impl Into<String>) -> LockRequest {
        LockRequest::new(self, HoldRequest { name: name.into(), ..Default::default() })
    }

    /// Requests several locks, which are acquired atomically under one lease.
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl Into<String>>) -> LockRequest {
        let names = names.into_iter().map(Into::into).collect();
        LockRequest::new(self, HoldRequest { names, ..Default::default() })
    }

    /// [`LockRequest::run`] with the default options.
    pub async fn with_lock<T>(
        &self,
        name: impl Into<String>,
        work: impl AsyncFnOnce(Lease) -> T,
    ) -> Result<T, Error> {
        self.lock(name).run(work).await
    }

    /// Runs `work` under the lock `name`, and again after each loss or outage, until it completes as the leader.
    /// Observers see `owner` in [`Client::watch_lock`].
    // With `AsyncFnMut`, the compiler can't prove that the returned future is `Send`.
    pub async fn run_as_leader<T, Work: Future<Output = T>>(
        &self,
        name: impl Into<String>,
        owner: impl Into<String>,
        mut work: impl FnMut(Lease) -> Work,
    ) -> Result<T, Error> {
        let request = self.lock(name).owner(owner);
        loop {
            match request.clone().run(async |lease| work(lease).await).await {
                Err(error) if error.is_transient() || matches!(error, Error::LeaseLost(_)) => {}
                result => return result,
            }
            tokio::time::sleep(get_backoff(1)).await;
        }
    }
}

/// A lock request whose methods set its options. `.await` returns a [`LockGuard`], and dropping that future
/// leaves the lock's queue.
#[derive(Clone, Debug)]
#[must_use = "a lock is not requested until this is awaited"]
pub struct LockRequest {
    client: Client,
    request: HoldRequest,
    parent: Option<Lease>,
}

impl LockRequest {
    fn new(client: &Client, request: HoldRequest) -> Self {
        Self { client: client.clone(), request, parent: None }
    }

    /// Fails with [`Error::LockBusy`] after `wait`. Zero tries once.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait = Some(to_proto_duration(wait));
        self
    }

    /// Excludes only exclusive holders.
    pub fn shared(mut self) -> Self {
        self.request.set_mode(LockMode::Shared);
        self
    }

    /// Makes the lock a semaphore with this many permits.
    pub fn permits(mut self, permits: i32) -> Self {
        self.request.permits = Some(permits);
        self
    }

    /// Sets the holder's label. Default: the sidecar's host name.
    pub fn owner(mut self, owner: impl Into<String>) -> Self {
        self.request.owner = owner.into();
        self
    }

    /// Keeps the lock for this long after the grant, even after a release.
    /// The request is then not retried after [`Error::SidecarUnavailable`], because it may have been granted.
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.request.min_hold = Some(to_proto_duration(min_hold));
        self
    }

    /// Revokes the lease this long after the grant.
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.request.max_hold = Some(to_proto_duration(max_hold));
        self
    }

    /// Re-enters a lock that `parent` holds. The new guard shares that lease, and loses it when `parent` does.
    pub fn parent(mut self, parent: &Lease) -> Self {
        self.parent = Some(parent.clone());
        self
    }

    /// Acquires the lock, runs `work` as [`Lease::run`] does, and releases the lock.
    pub async fn run<T>(self, work: impl AsyncFnOnce(Lease) -> T) -> Result<T, Error> {
        let guard = self.await?;
        let result = guard.run(work(guard.clone())).await;
        // `result` already reports a loss during the work.
        _ = guard.release().await;
        result
    }
}

impl IntoFuture for LockRequest {
    type Output = Result<LockGuard, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, request, parent } = self;
        Box::pin(async move {
            let guard = match parent {
                Some(parent) => reenter_lock(&client, request, parent).await?,
                None => acquire_lock(&client, request).await?,
            };
            guard.check().map(|()| guard)
        })
    }
}

async fn acquire_lock(client: &Client, request: HoldRequest) -> Result<LockGuard, Error> {
    let wait = request.wait.and_then(|wait| wait.try_into().ok());
    client.pending_releases.flush_before_try_once(wait).await;
    // A failed `Hold` leaves no lease, but its `min_hold` may have started.
    let has_min_hold = request.min_hold.is_some_and(|min_hold| min_hold != Default::default());
    let effect = if has_min_hold { Effect::NonIdempotentLock } else { Effect::None };
    let policy = RetryPolicy { method: "Hold", effect, request_id: None, wait, total_timeout: Duration::MAX };
    client.run_with_retries(policy, || start_hold(client, request.clone())).await
}

async fn start_hold(client: &Client, request: HoldRequest) -> Result<LockGuard, Error> {
    let start_time = Instant::now();
    let mut stream = LockServiceClient::new(client.connection.clone()).hold(request).await?.into_inner();
    let grant = stream.message().await?.and_then(|message| message.lease);
    let grant = grant.ok_or_else(|| Error::sidecar_unavailable("the Hold stream ended without a grant"))?;
    Ok(LockGuard::new(client, Lease::new(grant, start_time), stream))
}

/// The sidecar verifies that `parent` covers the request. The lease that it grants is not needed after that.
async fn reenter_lock(client: &Client, request: HoldRequest, parent: Lease) -> Result<LockGuard, Error> {
    let HoldRequest { name, names, mode, permits, min_hold, max_hold, .. } = request;
    if min_hold.or(max_hold).is_some() {
        return Err(RequestError::invalid("parent", "can't be combined with min_hold or max_hold").into());
    }
    let (parent_lease_id, ttl) = (parent.lease_id().into(), Some(to_proto_duration(REENTRY_TTL)));
    let request = AcquireRequest { name, names, mode, permits, parent_lease_id, ttl, ..Default::default() };
    let grant = Call::new(client, request).await?.lease.unwrap_or_default();
    release_lease(client.connection.clone(), &grant.lease_id).await;
    Ok(LockGuard::share_lease(parent.reenter(grant)))
}
