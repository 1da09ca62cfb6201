//! The state that a proxy shares with its connections.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::watch;

use super::{fault::FaultState, pattern::Pattern};

pub(super) struct State {
    pub target: SocketAddr,
    pub new_connection_faults: FaultState,
    pub open: Vec<watch::Sender<FaultState>>,
    pub accepted: usize,
    pub last_source: Option<SocketAddr>,
    pub patterns: Vec<Pattern>,
    pub rewrite: Option<(String, String)>,
}

#[derive(Clone)]
pub(super) struct SharedState(pub Arc<Mutex<State>>);

impl SharedState {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().expect("the mutex is not poisoned");
        state.open.retain(|connection| !connection.is_closed());
        state
    }
}
