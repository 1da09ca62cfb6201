//! Errors of starting a server.

use std::{io, time::Duration};

/// Long enough for a JVM to start on a loaded machine.
pub const STARTUP_TIMEOUT: Duration = Duration::from_secs(90);

pub type Result<T> = std::result::Result<T, LaunchError>;

#[derive(thiserror::Error)]
pub enum LaunchError {
    #[error("{name} was not found. {install_hint}")]
    NotFound { name: String, install_hint: &'static str },
    #[error("{name} exited before it was ready. Its log:\n{log}")]
    Exited { name: String, log: String },
    #[error("timed out after {STARTUP_TIMEOUT:?} waiting for {0}")]
    TimedOut(String),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Redis(#[from] ::redis::RedisError),
}

/// Delegates to `Display`, so that `unwrap` prints a server's log with its line breaks.
impl std::fmt::Debug for LaunchError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{self}")
    }
}
