//! The calls that inspect locks, and force-release.

use futures_util::{
    FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::watch;

use super::{Call, Client, Error, Pages, call::impl_rpc};
use crate::proto::{
    ForceReleaseRequest, InspectLockRequest, ListLocksRequest, WatchLockRequest, WatchLockResponse,
    lock_service_client::LockServiceClient,
};

impl_rpc!(LockService / InspectLock(InspectLockRequest) -> InspectLockResponse, None);
impl_rpc!(LockService / ListLocks(ListLocksRequest) -> ListLocksResponse, None);
impl_rpc!(LockService / ForceRelease(ForceReleaseRequest) -> ForceReleaseResponse, NonIdempotentWrite);

impl Client {
    /// Returns a lock's holders and queue.
    pub fn inspect_lock(&self, name: impl Into<String>) -> Call<InspectLockRequest> {
        Call::new(self, InspectLockRequest { name: name.into() })
    }

    /// Lists the locks that are in use and whose names start with `prefix`.
    pub fn list_locks(&self, prefix: impl Into<String>) -> Pages<ListLocksRequest> {
        Pages::new(self, ListLocksRequest { prefix: prefix.into(), ..Default::default() })
    }

    /// Yields a lock's holders now and after each change. It yields an error and ends if the connection breaks.
    /// A slow reader skips to the latest holders.
    pub fn watch_lock(
        &self,
        name: impl Into<String>,
    ) -> BoxStream<'static, Result<WatchLockResponse, Error>> {
        let mut locks = LockServiceClient::new(self.connection.clone());
        let request = WatchLockRequest { name: name.into() };
        let stream = async move { locks.watch_lock(request).await.map(tonic::Response::into_inner) };
        async move { spawn_reader(stream.try_flatten_stream().err_into().boxed()) }.flatten_stream().boxed()
    }

    /// Revokes the lease of the holder that has `fencing_token`.
    pub fn force_release(&self, name: impl Into<String>, fencing_token: i64) -> Call<ForceReleaseRequest> {
        Call::new(self, ForceReleaseRequest { name: name.into(), fencing_token, ..Default::default() })
    }
}

/// Reads `source` in a task, until the returned stream is dropped, and retains only the latest item.
/// Unread DATA frames would make h2 close the shared connection, which frees all of the client's locks.
fn spawn_reader<T: Clone + Send + Sync + 'static>(
    mut source: BoxStream<'static, T>,
) -> impl Stream<Item = T> {
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        while let Some(item) = tokio::select! { item = source.next() => item, () = sender.closed() => None } {
            sender.send_replace(Some(item));
        }
    });
    stream::unfold(receiver, |mut receiver| async move {
        receiver.changed().await.ok()?;
        let item = receiver.borrow_and_update().clone()?;
        Some((item, receiver))
    })
}

impl Call<ForceReleaseRequest> {
    /// Sets the reason, for the sidecars' logs.
    pub fn reason(self, reason: impl Into<String>) -> Self {
        self.update_request(|request| request.reason = reason.into())
    }

    /// Sets who makes the request, for the same logs. Default: the sidecar's host name.
    pub fn requester(self, requester: impl Into<String>) -> Self {
        self.update_request(|request| request.requester = requester.into())
    }
}
