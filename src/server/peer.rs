//! Distinguishes a client that closed its connection from one that went silent and may still be using its lock.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::read_throttle;

/// Lets a client on a busy machine acknowledge a ping, however short the session timeout is.
const MIN_PING_TIMEOUT: Duration = Duration::from_secs(1);

/// HTTP/2 pings, scaled so that a paused client keeps a lock about as long as a crashed sidecar does.
#[derive(Clone, Copy, Debug)]
pub struct KeepAlive {
    pub interval: Duration,
    pub timeout: Duration,
}

impl KeepAlive {
    pub fn from_session_timeout(session_timeout: Duration) -> Self {
        Self { interval: session_timeout / 6, timeout: MIN_PING_TIMEOUT.max(session_timeout / 3) }
    }
}

/// The client side of one connection.
#[derive(Debug)]
pub struct Peer {
    /// Whether the connection was accepted beyond the limit, for holders only.
    pub is_overflow: bool,
    /// When the client last sent bytes, closed the connection or reset it.
    last_activity_at: Mutex<Instant>,
    has_sent_request: AtomicBool,
    keep_alive: KeepAlive,
}

impl Peer {
    pub fn new(keep_alive: KeepAlive, is_overflow: bool) -> Arc<Self> {
        Arc::new(Self {
            is_overflow,
            last_activity_at: Mutex::new(Instant::now()),
            has_sent_request: false.into(),
            keep_alive,
        })
    }

    /// Wraps the connection's socket, below any TLS, to record the client's activity.
    pub fn monitor_socket<S>(self: &Arc<Self>, socket: S) -> impl AsyncRead + AsyncWrite + Unpin + use<S>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        MonitoredSocket { socket, peer: self.clone() }
    }

    pub fn record_request(&self) {
        self.has_sent_request.store(true, Ordering::Relaxed);
    }

    /// Returns only if the client is silent for `idle_timeout` before its first request. hyper has no timeout
    /// until it has detected the HTTP version.
    pub async fn wait_for_initial_idle_timeout(&self, idle_timeout: Duration) {
        // A live HTTP/2 client acknowledges a ping in each keep-alive interval.
        let timeout = idle_timeout + self.keep_alive.interval;
        while let Some(remaining) = timeout.checked_sub(self.get_idle_duration()) {
            tokio::time::sleep(remaining).await;
            if self.has_sent_request.load(Ordering::Relaxed) {
                return std::future::pending().await;
            }
        }
    }

    /// Meaningful while a call is being dropped: a cancellation or a close has just been read from the socket,
    /// whereas a ping timeout follows `keep_alive.timeout` without activity.
    pub fn is_silent(&self) -> bool {
        self.get_idle_duration() > self.keep_alive.timeout / 2
    }

    fn get_idle_duration(&self) -> Duration {
        self.last_activity_at.lock().expect("a panic ends the process").elapsed()
    }

    fn record_activity(&self) {
        *self.last_activity_at.lock().expect("a panic ends the process") = Instant::now();
    }

    fn record_if_reset(&self, error: &io::Error) {
        if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) {
            self.record_activity();
        }
    }
}

struct MonitoredSocket<S> {
    socket: S,
    peer: Arc<Peer>,
}

impl<S: AsyncRead + Unpin> AsyncRead for MonitoredSocket<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(read_throttle::poll_read_quota(cx));
        let previous_length = buf.filled().len();
        let result = ready!(Pin::new(&mut self.socket).poll_read(cx, buf));
        read_throttle::record_read(buf.filled().len() - previous_length);
        match &result {
            Ok(()) => self.peer.record_activity(),
            Err(error) => self.peer.record_if_reset(error),
        }
        Poll::Ready(result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MonitoredSocket<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, bufs));
        Poll::Ready(result.inspect_err(|error| self.peer.record_if_reset(error)))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
