//! A loopback TCP proxy that injects faults.

mod connection;
mod fault;
mod pattern;
mod state;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use fault::FaultState;
pub use fault::{Direction, Fault};
pub use pattern::MatchCounter;
use pattern::Pattern;
use state::{SharedState, State};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::Port;

/// A proxy on the runtime that started it. Dropping it closes the listener and every connection.
pub struct Proxy {
    address: SocketAddr,
    shared: SharedState,
    _acceptor: AbortOnDropHandle<()>,
    _port: Option<Port>,
}

impl Proxy {
    pub async fn start(target: SocketAddr) -> io::Result<Self> {
        let port = Port::reserve()?;
        let proxy = Self::listen(port.address(), target).await?;
        Ok(Self { _port: Some(port), ..proxy })
    }

    pub(super) async fn listen(address: SocketAddr, target: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let state = State {
            target,
            new_connection_faults: FaultState::default(),
            open: vec![],
            accepted: 0,
            last_source: None,
            patterns: vec![],
            rewrite: None,
        };
        let shared = SharedState(Arc::new(Mutex::new(state)));
        let acceptor = AbortOnDropHandle::new(tokio::spawn(accept_connections(listener, shared.clone())));
        Ok(Self { address, shared, _acceptor: acceptor, _port: None })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Applies a fault to the open connections and to new ones, until [`Self::heal`].
    pub fn inject(&self, fault: Fault) {
        self.shared.lock().new_connection_faults.apply(fault);
        self.inject_open(fault);
    }

    /// Applies a fault to the open connections only, so that a client which reconnects is unaffected.
    pub fn inject_open(&self, fault: Fault) {
        self.shared
            .lock()
            .open
            .iter()
            .for_each(|connection| connection.send_modify(|faults| faults.apply(fault)));
    }

    /// Closes the open connections.
    pub fn close_connections(&self) {
        self.inject_open(Fault::Cut);
    }

    /// Closes the open connections, and each new one at once, until [`Self::heal`].
    pub fn reject_connections(&self) {
        self.inject(Fault::Cut);
    }

    /// Clears all faults, and delivers the held data.
    pub fn heal(&self) {
        let mut state = self.shared.lock();
        state.new_connection_faults = FaultState::default();
        state.open.iter().for_each(|connection| connection.send_modify(FaultState::heal));
    }

    /// Heals, and waits until the server has read the held requests of half-closed connections and closed
    /// them.
    pub async fn deliver_held_data(&self) {
        let mut connections = self.shared.lock().open.clone();
        connections.retain(|connection| connection.borrow().is_half_closed);
        self.heal();
        for connection in connections {
            connection.closed().await;
        }
    }

    /// Forwards new connections to `target`. Open connections are unaffected.
    pub fn retarget(&self, target: SocketAddr) {
        self.shared.lock().target = target;
    }

    /// Replaces `old` with `new`, which must be of equal length, where `old` is complete in the buffer.
    pub(super) fn rewrite(&self, old: String, new: String) {
        assert_eq!(old.len(), new.len());
        self.shared.lock().rewrite = Some((old, new));
    }

    /// Applies `fault` once, to the next connection whose request contains `bytes`, before forwarding the
    /// request.
    pub fn on_request(&self, bytes: impl AsRef<[u8]>, fault: Fault) -> MatchCounter {
        self.add_pattern(Direction::Requests, bytes.as_ref(), Some(fault))
    }

    /// Counts the occurrences of `bytes` from now on.
    pub fn count_matches(&self, direction: Direction, bytes: impl AsRef<[u8]>) -> MatchCounter {
        self.add_pattern(direction, bytes.as_ref(), None)
    }

    fn add_pattern(&self, direction: Direction, bytes: &[u8], fault: Option<Fault>) -> MatchCounter {
        let (pattern, counter) = Pattern::new(direction, bytes, fault);
        self.shared.lock().patterns.push(pattern);
        counter
    }

    /// A connection is open until both sides have closed it and its held data is delivered.
    pub fn open_connections(&self) -> usize {
        self.shared.lock().open.len()
    }

    /// The source address of the newest connection, as the server sees it.
    pub fn last_source(&self) -> Option<SocketAddr> {
        self.shared.lock().last_source
    }

    pub fn accepted_connections(&self) -> usize {
        self.shared.lock().accepted
    }
}

async fn accept_connections(listener: TcpListener, shared: SharedState) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((client, _)) = listener.accept().await else { continue };
        while connections.try_join_next().is_some() {}
        let mut state = shared.lock();
        let (faults_sender, fault_receiver) = watch::channel(state.new_connection_faults);
        state.accepted += 1;
        state.open.push(faults_sender.clone());
        connections.spawn(connection::forward_connection(
            client,
            state.target,
            faults_sender,
            fault_receiver,
            shared.clone(),
        ));
    }
}
