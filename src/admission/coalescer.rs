//! Queues reads with bounded concurrency, and gives one result to all callers that queued for the same key.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::yield_before_bulk_step;
use crate::model::{Reason, RequestError};

/// The permit is returned once every caller has copied the value, which bounds the values in memory.
type SharedResult<Value> = Result<Arc<(Value, OwnedSemaphorePermit)>, RequestError>;
type Callers<Value> = Vec<oneshot::Sender<SharedResult<Value>>>;

pub struct ReadCoalescer<Key, Value> {
    /// Only reads that have not started. A caller that joined a running read could miss its own write.
    queued_reads: Mutex<HashMap<Key, Callers<Value>>>,
    permits: Arc<Semaphore>,
}

impl<Key, Value> ReadCoalescer<Key, Value>
where
    Key: Clone + Eq + Hash + Send + 'static,
    Value: Clone + Send + Sync + 'static,
{
    pub fn new(max_concurrent_reads: usize) -> Arc<Self> {
        Arc::new(Self {
            queued_reads: Mutex::default(),
            permits: Arc::new(Semaphore::new(max_concurrent_reads)),
        })
    }

    /// Returns the result of a read of `key` that started after this call.
    pub async fn read<Read>(
        self: &Arc<Self>,
        key: Key,
        start_read: impl FnOnce(Key) -> Read + Send + 'static,
    ) -> Result<Value, RequestError>
    where
        Read: Future<Output = Result<Value, RequestError>> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        (self.lock_queue().entry(key))
            .or_insert_with_key(|key| {
                tokio::spawn(self.clone().run_read(key.clone(), start_read));
                Vec::new()
            })
            .push(sender);
        let shared = receiver.await.map_err(|_| RequestError::shutting_down())??;
        yield_before_bulk_step().await;
        Ok(shared.0.clone())
    }

    async fn run_read<Read>(self: Arc<Self>, key: Key, start_read: impl FnOnce(Key) -> Read)
    where
        Read: Future<Output = Result<Value, RequestError>>,
    {
        let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let mut callers = self.lock_queue().remove(&key).unwrap_or_default();
        if callers.iter().all(oneshot::Sender::is_closed) {
            return;
        }
        // Boxed, so that a queued read holds no memory for it.
        let result = Box::pin(start_read(key)).await.map(|value| Arc::new((value, permit)));
        // Otherwise the queued reads would each wait for their own timeout, one after another.
        if result.as_ref().is_err_and(|error| error.reason == Reason::ZookeeperUnavailable) {
            callers.extend(self.lock_queue().drain().flat_map(|(_, callers)| callers));
        }
        for caller in callers {
            _ = caller.send(result.clone());
        }
    }

    fn lock_queue(&self) -> MutexGuard<'_, HashMap<Key, Callers<Value>>> {
        self.queued_reads.lock().expect("a panic ends the process")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::future::join_all;
    use tokio::sync::Notify;

    use super::*;

    #[tokio::test]
    async fn callers_share_a_queued_read_but_never_a_running_one() {
        static READ_COUNT: AtomicUsize = AtomicUsize::new(0);
        static FIRST_READ_STARTED: Notify = Notify::const_new();
        let coalescer = ReadCoalescer::new(1);
        let read = || {
            coalescer.read("door", async |_| {
                let read_index = READ_COUNT.fetch_add(1, Ordering::Relaxed);
                FIRST_READ_STARTED.notify_one();
                tokio::task::yield_now().await;
                Ok(read_index)
            })
        };
        let (first, later) = tokio::join!(read(), async {
            FIRST_READ_STARTED.notified().await;
            join_all((0..10).map(|_| read())).await
        });
        assert_eq!((first, later), (Ok(0), vec![Ok(1); 10]));
    }
}
