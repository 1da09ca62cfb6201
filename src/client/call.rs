//! A unary call: a request that is sent, with retries, when it is awaited.

use std::time::Duration;

use futures_util::{TryFutureExt, future::BoxFuture};
use http::uri::PathAndQuery;
use prost::Message;
use tokio::time::{Instant, timeout};
use tonic::{Request, Status, client::Grpc};
use tonic_prost::ProstCodec;

use super::{
    Client, Connection, Error,
    retry::{Effect, RetryPolicy},
};
use crate::model::limits::DEFAULT_WAIT;

/// A request message of a unary RPC. It is not exported, so other crates can't implement it.
pub trait Rpc: Message + Clone + 'static {
    type Response: Message + Default + 'static;
    const PATH: &'static str;
    const EFFECT: Effect;

    /// Returns how long the sidecar may queue the request for a lock, or `None` if it needs no lock.
    fn get_wait(&self) -> Option<Duration> {
        None
    }

    /// Generates the idempotency key if the request needs one and has none. Returns the key.
    fn ensure_id(&mut self) -> Option<String> {
        None
    }
}

/// Implements [`Rpc`]. The optional block overrides its provided methods.
macro_rules! impl_rpc {
    ($service:ident / $method:ident ($request:ident) -> $response:ident, $effect:ident $({ $($item:item)* })?) => {
        impl $crate::client::call::Rpc for $crate::proto::$request {
            type Response = $crate::proto::$response;
            const PATH: &'static str = concat!("/lockusher.v1.", stringify!($service), "/", stringify!($method));
            const EFFECT: $crate::client::retry::Effect = $crate::client::retry::Effect::$effect;
            $($($item)*)?
        }
    };
}
pub(super) use impl_rpc;

/// Returns the effective value of a request's `wait` field.
pub fn resolve_wait(wait: Option<prost_types::Duration>) -> Duration {
    wait.map_or(DEFAULT_WAIT, |wait| wait.try_into().unwrap_or_default())
}

/// A call whose methods set its options. `.await` sends it, and returns the RPC's response.
///
/// A cancelled write may still apply. To be able to repeat or refund it, give it a `request_id`.
#[must_use = "a call is not sent until it is awaited"]
pub struct Call<R> {
    client: Client,
    request: Result<R, Error>,
    total_timeout: Duration,
}

impl<R> Call<R> {
    pub(super) fn new(client: &Client, request: R) -> Self {
        Self { client: client.clone(), request: Ok(request), total_timeout: Duration::MAX }
    }

    /// Limits the call with its retries. Default: no limit. When it elapses, a read fails with
    /// [`Error::SidecarUnavailable`], and a write with [`Error::OutcomeUnknown`], which has the request id.
    pub fn total_timeout(self, total_timeout: Duration) -> Self {
        Self { total_timeout, ..self }
    }

    pub(super) fn update_request(mut self, update: impl FnOnce(&mut R)) -> Self {
        if let Ok(request) = &mut self.request {
            update(request);
        }
        self
    }

    /// Makes the call fail with `error` instead of being sent.
    pub(super) fn reject(self, error: Error) -> Self {
        Self { request: Err(error), ..self }
    }
}

impl<R: Rpc> IntoFuture for Call<R> {
    type Output = Result<R::Response, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (client, mut request) = (self.client, self.request?);
            let wait = request.get_wait();
            let start_time = Instant::now();
            _ = timeout(self.total_timeout, client.pending_releases.flush_before_try_once(wait)).await;
            let policy = RetryPolicy {
                method: R::PATH.rsplit_once('/').map_or(R::PATH, |(_, method)| method),
                effect: R::EFFECT,
                request_id: request.ensure_id(),
                wait: Some(wait.unwrap_or_default()),
                total_timeout: self.total_timeout.saturating_sub(start_time.elapsed()),
            };
            let start_attempt = || send_request(client.connection.clone(), request.clone()).err_into();
            client.run_with_retries(policy, start_attempt).await
        })
    }
}

/// Makes one attempt, with no timeout.
pub async fn send_request<R: Rpc>(connection: Connection, request: R) -> Result<R::Response, Status> {
    // The response to a large `BatchStock` can exceed tonic's default limit.
    let mut grpc = Grpc::new(connection).max_decoding_message_size(usize::MAX);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let response =
        grpc.unary(Request::new(request), PathAndQuery::from_static(R::PATH), ProstCodec::default());
    Ok(response.await?.into_inner())
}
