//! Accepts connections, and serves HTTP/1 and HTTP/2 on them.

use std::{convert::Infallible, error::Error, pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::{Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};

use super::{
    connection_limit::ConnectionLimit,
    layers::limits::configure_connection_buffers,
    listener::Listener,
    peer::{KeepAlive, Peer},
};
use crate::{model::limits::MAX_LOCK_CALLERS, telemetry::METRICS};

/// Keeps the accept loop from spinning on an error, such as exhausted file descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// Closes an HTTP/1 connection between requests, and any connection before its first request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// An overflow connection is then asked to close, so that other holders can connect.
const OVERFLOW_LIFETIME: Duration = Duration::from_secs(1);
/// Closes an overflow connection whose client has not done so. It exceeds the timeout of a stock write.
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(10);
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

type BoxError = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub struct HttpServer {
    builder: Arc<auto::Builder<TokioExecutor>>,
    keep_alive: KeepAlive,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl HttpServer {
    pub fn new(keep_alive: KeepAlive) -> Self {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        configure_connection_buffers(&mut builder);
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(keep_alive.interval)
            .keep_alive_timeout(keep_alive.timeout)
            .auto_date_header(false)
            // A stream limit would queue `Release` behind waiting `Acquire` calls. The lock and stock tasks
            // limit their own callers.
            .max_concurrent_streams(None)
            // Closing a connection after a burst of cancellations would end its `Hold` calls.
            .max_pending_accept_reset_streams(MAX_LOCK_CALLERS)
            .max_local_error_reset_streams(None);
        Self {
            builder: builder.into(),
            keep_alive,
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Serves `listener` in the background until [`Self::close`]. `get_tls_acceptor` runs for each connection, so
    /// that a rotated certificate takes effect.
    pub fn spawn_accept_loop<ResponseFuture, Body>(
        &self,
        listener: Listener,
        limit: ConnectionLimit,
        get_tls_acceptor: impl Fn() -> Option<TlsAcceptor> + Send + 'static,
        handler: impl Fn(Request<Incoming>, &Arc<Peer>) -> ResponseFuture + Clone + Send + 'static,
    ) where
        ResponseFuture: Future<Output = Result<Response<Body>, Infallible>> + Send + 'static,
        Body: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let server = self.clone();
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(async move {
            loop {
                let socket = match listener.accept().await {
                    Ok(socket) => socket,
                    Err(error) => {
                        tracing::warn!(%error, "can't accept a connection");
                        sleep(ACCEPT_BACKOFF).await;
                        continue;
                    }
                };
                let tls_acceptor = get_tls_acceptor();
                let permit = limit.wait_for_permit(tls_acceptor.is_some()).await;
                METRICS.connections.inc();
                let connection = server.clone().serve_connection(
                    socket,
                    tls_acceptor,
                    permit.is_overflow(),
                    handler.clone(),
                );
                server.tasks.spawn(connection.map(move |result| {
                    METRICS.connections.dec();
                    drop(permit);
                    if let Err(error) = result {
                        tracing::debug!(error = error.to_string(), "a connection failed");
                    }
                }));
            }
        }));
    }

    /// Stops accepting, and waits up to `flush_timeout` for the remaining responses to be sent.
    pub async fn close(self, flush_timeout: Duration) {
        self.closing.cancel();
        self.tasks.close();
        _ = timeout(flush_timeout, self.tasks.wait()).await;
    }

    async fn serve_connection<ResponseFuture, Body>(
        self,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        tls_acceptor: Option<TlsAcceptor>,
        is_overflow: bool,
        handler: impl Fn(Request<Incoming>, &Arc<Peer>) -> ResponseFuture + Send + 'static,
    ) -> Result<(), BoxError>
    where
        ResponseFuture: Future<Output = Result<Response<Body>, Infallible>> + Send + 'static,
        Body: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let peer = Peer::new(self.keep_alive, is_overflow);
        let socket = peer.monitor_socket(socket);
        let stream = match tls_acceptor {
            Some(acceptor) => {
                let handshake = timeout(TLS_HANDSHAKE_TIMEOUT, Box::pin(acceptor.accept(socket)));
                Either::Left(Box::new(handshake.await??))
            }
            None => Either::Right(socket),
        };
        let service_peer = peer.clone();
        let service = service_fn(move |request| {
            service_peer.record_request();
            handler(request, &service_peer)
        });
        let mut connection = pin!(self.builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            result = &mut connection => return result,
            () = self.closing.cancelled() => {}
            () = sleep(OVERFLOW_LIFETIME), if is_overflow => {}
            () = peer.wait_for_initial_idle_timeout(IDLE_TIMEOUT) => {
                return Err("the client sent no request before the idle timeout".into());
            }
        }
        connection.as_mut().graceful_shutdown();
        if is_overflow { timeout(OVERFLOW_TIMEOUT, connection).await? } else { connection.await }
    }
}
