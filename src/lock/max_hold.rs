//! The timer of `max_hold`.

use std::time::Duration;

use tokio::{sync::watch, time::sleep};

use super::request::LockEvent;

/// Returns true when `max_hold` has elapsed since the first of `events`, or false if they end before that.
pub(super) async fn wait_for_max_hold(
    mut events: watch::Receiver<Option<LockEvent>>,
    max_hold: Duration,
) -> bool {
    if events.wait_for(Option::is_some).await.is_err() {
        return false;
    }
    tokio::select! {
        () = sleep(max_hold) => true,
        () = async { while events.changed().await.is_ok() {} } => false,
    }
}
