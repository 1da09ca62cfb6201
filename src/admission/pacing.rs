//! Keeps CPU-heavy steps from stalling other calls, which run on the same thread.

use tokio::sync::Mutex;

/// Lets one caller continue per poll of the sockets, in arrival order. Call it before a step that takes
/// milliseconds, so that many such steps don't run back to back.
pub async fn yield_before_bulk_step() {
    static QUEUE: Mutex<()> = Mutex::const_new(());
    let _guard = QUEUE.lock().await;
    tokio::task::yield_now().await;
}

/// Runs a step that takes tens of milliseconds on another thread. One runs at a time, which bounds their memory.
pub async fn run_blocking<T: Send + 'static>(step: impl FnOnce() -> T + Send + 'static) -> T {
    static QUEUE: Mutex<()> = Mutex::const_new(());
    let guard = QUEUE.lock().await;
    let task = tokio::task::spawn_blocking(move || {
        let _guard = guard;
        step()
    });
    task.await.expect("a panic ends the process")
}
