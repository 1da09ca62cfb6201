//! Follows the holders of locks. All `WatchLock` streams of one lock share one task and its reads.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant, SystemTime},
};

use futures_util::{FutureExt, future};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{
    queue::Queue,
    snapshot::{Snapshot, get_children},
};
use crate::{
    admission::{BUDGET, MemoryClass, Reservation, cost, yield_before_bulk_step},
    model::RequestError,
    proto::Holder,
    zookeeper::{ChangeFuture, Observer, Query},
};

/// The minimum time between two reads, which bounds the cost of watching a lock that changes often.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(50);
/// How long a stream waits for a holder to be published before it reports one without a token.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(500);
/// The number of holders whose data is watched. With more holders, the stream also polls.
const MAX_WATCHED_HOLDERS: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Each read holds a lock's whole queue.
const MAX_CONCURRENT_READS: usize = 16;

/// `None` until the first read.
type LatestUpdate = Option<Result<Arc<Update>, RequestError>>;

struct Update {
    holders: Vec<Holder>,
    /// Changes when the holders do, apart from their ages.
    version: u64,
    read_started_at: Instant,
    _memory: Reservation,
}

/// The watched locks, by path.
pub(super) struct HolderWatches {
    observer: Observer,
    watches: Mutex<HashMap<String, Weak<SharedWatch>>>,
    read_permits: Semaphore,
}

/// Dropped with the lock's last stream.
struct SharedWatch {
    registry: Arc<HolderWatches>,
    path: String,
    updates: watch::Receiver<LatestUpdate>,
    read_requested: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct Subscription {
    updates: watch::Receiver<LatestUpdate>,
    subscribed_at: Instant,
    sent_version: Option<u64>,
    _watch: Arc<SharedWatch>,
    _permit: OwnedSemaphorePermit,
}

impl HolderWatches {
    pub fn new(observer: Observer) -> Arc<Self> {
        Arc::new(Self {
            observer,
            watches: Mutex::default(),
            read_permits: Semaphore::new(MAX_CONCURRENT_READS),
        })
    }

    pub fn subscribe(self: &Arc<Self>, path: String, _permit: OwnedSemaphorePermit) -> Subscription {
        let subscribed_at = Instant::now();
        let existing =
            self.watches.lock().expect("a panic ends the process").get(&path).and_then(Weak::upgrade);
        // After an error, the task has ended and the channel is closed.
        let watch = match existing.filter(|watch| watch.updates.has_changed().is_ok()) {
            Some(watch) => {
                watch.read_requested.notify_one();
                watch
            }
            None => self.start_watch(path),
        };
        Subscription {
            updates: watch.updates.clone(),
            subscribed_at,
            sent_version: None,
            _watch: watch,
            _permit,
        }
    }

    fn start_watch(self: &Arc<Self>, path: String) -> Arc<SharedWatch> {
        let ((sender, updates), read_requested) = (watch::channel(None), Arc::new(Notify::new()));
        let reader = HolderReader {
            registry: self.clone(),
            path: path.clone(),
            read_requested: read_requested.clone(),
            unpublished_since: None,
            changes: Vec::new(),
        };
        let _task = AbortOnDropHandle::new(tokio::spawn(async move {
            let Err(error) = reader.publish_updates(&sender).await;
            sender.send_replace(Some(Err(error)));
        }));
        let watch = Arc::new(SharedWatch {
            registry: self.clone(),
            path: path.clone(),
            updates,
            read_requested,
            _task,
        });
        self.watches.lock().expect("a panic ends the process").insert(path, Arc::downgrade(&watch));
        watch
    }
}

impl Drop for SharedWatch {
    fn drop(&mut self) {
        let mut watches = self.registry.watches.lock().expect("a panic ends the process");
        // The entry may be a newer watch, which replaced this one after an error.
        if watches.get(&self.path).is_some_and(|watch| watch.strong_count() == 0) {
            watches.remove(&self.path);
        }
    }
}

impl Subscription {
    /// Returns the holders as soon as they differ from the last result.
    pub async fn wait_for_change(&mut self) -> Result<Vec<Holder>, RequestError> {
        // A read that started before the subscription could miss the subscriber's own write.
        let is_new = |update: &Update| {
            update.read_started_at >= self.subscribed_at && Some(update.version) != self.sent_version
        };
        let latest = (self.updates)
            .wait_for(|latest| latest.as_ref().is_some_and(|result| result.as_deref().map_or(true, is_new)))
            .await
            .ok()
            .and_then(|latest| latest.clone());
        let update = latest.ok_or_else(RequestError::shutting_down)??;
        self.sent_version = Some(update.version);
        if update.holders.len() > MAX_WATCHED_HOLDERS {
            yield_before_bulk_step().await;
        }
        Ok(update.holders.clone())
    }
}

struct HolderReader {
    registry: Arc<HolderWatches>,
    path: String,
    read_requested: Arc<Notify>,
    /// Since when every read has shown the lock as held, but with no published holder.
    unpublished_since: Option<Instant>,
    changes: Vec<ChangeFuture>,
}

impl HolderReader {
    async fn publish_updates(
        mut self,
        sender: &watch::Sender<LatestUpdate>,
    ) -> Result<std::convert::Infallible, RequestError> {
        let (mut version, mut last_holders, mut has_new_subscriber) = (0, None, false);
        loop {
            if !self.changes.is_empty() {
                tokio::select! {
                    _ = future::select_all(std::mem::take(&mut self.changes)) => {}
                    () = self.read_requested.notified() => has_new_subscriber = true,
                }
                tokio::time::sleep(MIN_READ_INTERVAL).await;
            }
            // This read also serves those who subscribed during the sleep.
            has_new_subscriber |= self.read_requested.notified().now_or_never().is_some();
            let read_started_at = Instant::now();
            let Some(holders) = self.read_published_holders().await? else { continue };
            let without_ages =
                Vec::from_iter(holders.iter().map(|holder| Holder { age: None, ..holder.clone() }));
            let has_changed = last_holders.replace(without_ages) != last_holders;
            if std::mem::take(&mut has_new_subscriber) || has_changed {
                version += u64::from(has_changed);
                let holder_bytes: usize =
                    holders.iter().map(|holder| cost::WATCHED_HOLDER_BYTES + 2 * holder.owner.len()).sum();
                let _memory = BUDGET.reserve(MemoryClass::Read, cost::WATCHED_LOCK_BYTES + holder_bytes)?;
                sender.send_replace(Some(Ok(Arc::new(Update {
                    holders,
                    version,
                    read_started_at,
                    _memory,
                }))));
            }
        }
    }

    /// Returns `None` while a holder still has time to be published.
    async fn read_published_holders(&mut self) -> Result<Option<Vec<Holder>>, RequestError> {
        let mut holders = self.read_and_watch().await?;
        let is_published = |holder: &Holder| holder.foreign || holder.fencing_token != 0;
        if holders.is_empty() || holders.iter().any(is_published) {
            self.unpublished_since = None;
            holders.retain(is_published);
        } else {
            let deadline = *self.unpublished_since.get_or_insert_with(Instant::now) + PUBLISH_TIMEOUT;
            if Instant::now() < deadline {
                self.changes.push(Box::pin(tokio::time::sleep_until(deadline.into())));
                return Ok(None);
            }
        }
        Ok(Some(holders))
    }

    /// Sets each watch before the corresponding read, so that no change is missed.
    async fn read_and_watch(&mut self) -> Result<Vec<Holder>, RequestError> {
        let HolderWatches { observer, read_permits, .. } = &*self.registry;
        let _permit = read_permits.acquire().await.expect("the semaphore is never closed");
        let (listing, change) = observer.watch_query(&Query::Children(self.path.clone())).await?;
        self.changes.push(change);
        let queue = Queue::new(get_children(&listing));
        let holding = &queue.contenders()[..queue.count_holders()];
        for holder in holding.iter().take(MAX_WATCHED_HOLDERS) {
            let (_, change) =
                observer.watch_query(&Query::Data(format!("{}/{}", self.path, holder.name))).await?;
            self.changes.push(change);
        }
        if holding.len() > MAX_WATCHED_HOLDERS {
            self.changes.push(Box::pin(tokio::time::sleep(POLL_INTERVAL)));
        }
        let snapshot = Snapshot::read(observer, &self.path, &listing, 0).await?;
        Ok(snapshot.iter_holders(SystemTime::now()).collect())
    }
}
