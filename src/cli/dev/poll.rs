//! Polling with a timeout.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::error::{LaunchError, Result, STARTUP_TIMEOUT};

/// Calls `poll` until it returns a value or an error, for at most [`STARTUP_TIMEOUT`].
pub async fn poll_until<T, F>(description: &str, mut poll: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(value) = poll().await? {
            return Ok(value);
        }
        sleep(Duration::from_millis(20)).await;
    }
    Err(LaunchError::TimedOut(description.into()))
}
