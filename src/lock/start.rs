//! Creates the lock task and its handles.

use std::time::Instant;

use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};

use super::{
    driver::Driver, engine::Engine, handle::Locks, inspect::Inspector, namespace::Namespace,
    output::LockStatus,
};
use crate::{
    config::{Ensemble, LockConfig, ZooKeeperConfig},
    zookeeper::{self, SettingsError},
};

/// Starts the lock task, which connects in the background and ends when the last [`Locks`] is dropped.
pub fn start(
    ensemble: &Ensemble,
    zookeeper: &ZooKeeperConfig,
    config: &LockConfig,
) -> Result<(Locks, Inspector, JoinHandle<()>), SettingsError> {
    let connector = zookeeper::Connector::new(ensemble, zookeeper)?;
    if config.has_default_root() {
        connector.enable_root_marker();
    }
    let namespace = Namespace::new(&ensemble.chroot, config);
    let inspector =
        Inspector::new(zookeeper::Observer::new(connector.clone(), namespace.root()), namespace.clone());

    let (message_sender, messages) = mpsc::unbounded_channel();
    let store = zookeeper::Store::default();
    let session =
        zookeeper::maintain_session(connector, namespace.root().into(), store.clone(), message_sender);
    let engine = Engine::new(
        namespace.clone(),
        config.fairness_window,
        zookeeper.session_timeout,
        rand::make_rng(),
        Instant::now(),
    );
    let (command_sender, commands) = mpsc::unbounded_channel();
    let (status_sender, status) = watch::channel(LockStatus::default());
    let (unready_cause_sender, unready_cause) = watch::channel(engine.get_unready_cause());
    // The session and the driver share one task, so that a panic in either ends both.
    let task = tokio::spawn(async move {
        tokio::select! {
            biased;
            never = session => match never {},
            () = Driver::new(engine, status_sender, unready_cause_sender).run(commands, messages) => {}
        }
    });
    Ok((Locks::new(command_sender, status, unready_cause, store, namespace.into()), inspector, task))
}
