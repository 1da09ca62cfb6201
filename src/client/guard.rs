//! The guard of a held lock, and the task that follows its `Hold` stream and releases it.

use std::{collections::HashSet, ops::Deref, time::Duration};

use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
};
use tonic::Streaming;

use super::{
    Client, Connection, Error, Lease,
    call::{impl_rpc, send_request},
};
use crate::proto::{HoldResponse, ReleaseRequest};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

impl_rpc!(LockService / Release(ReleaseRequest) -> ReleaseResponse, IdempotentWrite);

/// A held lock, which dereferences to its [`Lease`]. Dropping it releases the lock in the background.
///
/// The guard does not stop any work by itself: use [`Lease::run`], [`Lease::lost`] or [`Lease::check`].
#[derive(Debug)]
#[must_use = "the lock is released when the guard is dropped"]
pub struct LockGuard {
    lease: Lease,
    /// `None` for a re-entry, which shares its parent's lease.
    hold_task: Option<HoldTask>,
}

#[derive(Debug)]
struct HoldTask {
    release_sender: oneshot::Sender<PendingRelease>,
    pending_releases: PendingReleases,
    handle: JoinHandle<()>,
}

impl LockGuard {
    pub(super) fn new(client: &Client, lease: Lease, stream: Streaming<HoldResponse>) -> Self {
        let (release_sender, release_receiver) = oneshot::channel();
        let hold = Hold { lease: lease.clone(), stream };
        let handle = tokio::spawn(hold.run(client.connection.clone(), release_receiver));
        let pending_releases = client.pending_releases.clone();
        Self { lease, hold_task: Some(HoldTask { release_sender, pending_releases, handle }) }
    }

    pub(super) fn share_lease(lease: Lease) -> Self {
        Self { lease, hold_task: None }
    }

    /// Releases the lock, and waits up to 2 s for the sidecar to confirm it.
    /// Fails with [`Error::LeaseLost`] if the lease was lost before this call.
    pub async fn release(mut self) -> Result<(), Error> {
        let result = self.check();
        if let Some(task) = self.start_release() {
            _ = task.await;
        }
        result
    }

    fn start_release(&mut self) -> Option<JoinHandle<()>> {
        let task = self.hold_task.take()?;
        self.lease.mark_lost("it was released");
        _ = task.release_sender.send(task.pending_releases.register());
        Some(task.handle)
    }
}

impl Deref for LockGuard {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        self.start_release();
    }
}

/// A lease and its stream. The sidecar releases the lock when the stream is dropped.
struct Hold {
    lease: Lease,
    stream: Streaming<HoldResponse>,
}

impl Hold {
    /// A loss leaves the stream open, because cancelling it would free the lock before the work has stopped.
    async fn run(mut self, connection: Connection, mut release_receiver: oneshot::Receiver<PendingRelease>) {
        let _pending_release = tokio::select! {
            pending_release = &mut release_receiver => pending_release,
            () = self.apply_renewals() => release_receiver.await,
        };
        release_lease(connection, self.lease.lease_id()).await;
    }

    async fn apply_renewals(&mut self) {
        loop {
            match self.stream.message().await {
                Ok(Some(message)) => self.lease.handle_renewal(&message.lease.unwrap_or_default()),
                Ok(None) => return self.lease.mark_lost("the Hold stream ended"),
                Err(status) => return self.lease.mark_lost(Error::from(status).to_string()),
            }
        }
    }
}

/// A guard on another thread can outlive the runtime.
impl Drop for Hold {
    fn drop(&mut self) {
        self.lease.mark_lost("the Tokio runtime shut down");
    }
}

/// Ignores a failure, because the lease also ends with its stream or its `ttl`.
pub async fn release_lease(connection: Connection, lease_id: &str) {
    let request = ReleaseRequest { lease_id: lease_id.into() };
    _ = tokio::time::timeout(RELEASE_TIMEOUT, send_request(connection, request)).await;
}

/// The releases that a client's guards have started and that have not completed.
#[derive(Clone, Debug, Default)]
pub struct PendingReleases(watch::Sender<HashSet<uuid::Uuid>>);

/// An entry of [`PendingReleases`], which is removed on drop.
#[derive(Debug)]
struct PendingRelease {
    releases: PendingReleases,
    id: uuid::Uuid,
}

impl PendingReleases {
    /// If `wait` is zero, waits for the releases that are pending now. `Drop` can't await a release, so a
    /// try-once request could otherwise overtake it and fail with `LOCK_BUSY`.
    pub async fn flush_before_try_once(&self, wait: Option<Duration>) {
        if wait == Some(Duration::ZERO) {
            let earlier_ids = self.0.borrow().clone();
            _ = self.0.subscribe().wait_for(|ids| ids.is_disjoint(&earlier_ids)).await;
        }
    }

    fn register(self) -> PendingRelease {
        let id = uuid::Uuid::new_v4();
        self.0.send_if_modified(|ids| ids.insert(id));
        PendingRelease { releases: self, id }
    }
}

impl Drop for PendingRelease {
    fn drop(&mut self) {
        self.releases.0.send_if_modified(|ids| ids.remove(&self.id));
    }
}
