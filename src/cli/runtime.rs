//! The async runtime of every command.

/// Runs `future` on a single-threaded runtime. Remaining tasks are not polled again, so none of them can
/// close the ZooKeeper session.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    runtime.shutdown_background();
    result
}
