//! Waits for conditions, and converts protobuf durations.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// The timeout of every wait in a test. It far exceeds any expected time, so that a loaded machine passes.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Panics with `description` if `future` does not complete within [`TEST_TIMEOUT`].
pub async fn with_timeout<T>(description: &str, future: impl IntoFuture<Output = T>) -> T {
    timeout(TEST_TIMEOUT, future)
        .await
        .unwrap_or_else(|_| panic!("timed out after {TEST_TIMEOUT:?} waiting for: {description}"))
}

/// Polls `condition` until it is true. Panics with `description` after [`TEST_TIMEOUT`].
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || condition().await.then_some(())).await
}

pub async fn wait_for_value<T>(description: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    with_timeout(description, async {
        loop {
            if let Some(value) = poll().await {
                return value;
            }
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// Builds a request's duration field, as in `wait: millis(0)`.
pub fn millis(count: u64) -> Option<prost_types::Duration> {
    Some(Duration::from_millis(count).try_into().unwrap())
}

pub fn seconds(count: u64) -> Option<prost_types::Duration> {
    millis(count * 1000)
}

/// Converts a response's duration field, as in `to_duration(lease.ttl)`.
pub fn to_duration(field: Option<prost_types::Duration>) -> Duration {
    field.expect("the duration is set").try_into().unwrap()
}
