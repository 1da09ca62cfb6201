//! Limits a session's watches to what its client can restore after a reconnect. Further znodes are polled.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use zookeeper_client::{Client, Error, OneshotWatcher};

use super::{MultiReadSplitter, Query, ReadResult, WatchPriority, reads};

/// The client can't restore more than 128 KiB of watched paths after a reconnect.
pub const MAX_WATCHED_PATH_BYTES: usize = 120 << 10;
/// The interval between reads of a znode that has no watch.
pub const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Completes when the result of a read may have changed. Dropping it removes the watch.
pub type ChangeFuture = BoxFuture<'static, ()>;

/// A query's path counts once for all its watchers, since the client restores it once.
#[derive(Default)]
struct Usage {
    path_bytes: usize,
    watcher_counts: HashMap<Query, usize>,
}

#[derive(Clone, Default)]
pub(super) struct WatchBudget(Arc<Mutex<Usage>>);

/// One watcher's part of the budget, which is released on drop.
struct Reservation(WatchBudget, Query);

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self(budget, query) = self;
        let mut usage = budget.0.lock().expect("no holder of the mutex panics");
        let watcher_count = usage.watcher_counts.get_mut(query).expect("each reservation is counted");
        *watcher_count -= 1;
        if *watcher_count == 0 {
            usage.watcher_counts.remove(query);
            usage.path_bytes -= query.path().len();
        }
    }
}

impl WatchBudget {
    /// Sends the read immediately. If the znode is missing, the future completes after [`POLL_INTERVAL`].
    pub fn watch_query<'a>(
        &self,
        client: &'a Client,
        query: &Query,
        priority: WatchPriority,
    ) -> BoxFuture<'a, Result<(ReadResult, ChangeFuture), Error>> {
        match self.reserve_path(query, priority) {
            Some(reservation) => reads::read_and_watch(client, query)
                .map_ok(|(result, watcher)| {
                    (
                        result,
                        watcher.map_or_else(wait_for_poll, |watcher| wait_for_event(watcher, reservation)),
                    )
                })
                .boxed(),
            // A single query is never split, so the session's limit does not matter.
            None => reads::read_queries(client, &MultiReadSplitter::default(), vec![query.clone()])
                .map_ok(|mut results| (results.remove(0), wait_for_poll()))
                .boxed(),
        }
    }

    /// Like [`Self::watch_query`], but watches a missing znode for its creation.
    pub async fn watch_query_or_creation(
        &self,
        client: &Client,
        query: &Query,
    ) -> Result<(ReadResult, ChangeFuture), Error> {
        let (result, change) = self.watch_query(client, query, WatchPriority::High).await?;
        let reservation =
            (result == ReadResult::Missing).then(|| self.reserve_path(query, WatchPriority::High)).flatten();
        let Some(reservation) = reservation else { return Ok((result, change)) };
        // The result does not wait for this second request.
        let client = client.clone();
        let creation = async move {
            match client.check_and_watch_stat(reservation.1.path()).await {
                Ok((None, watcher)) => wait_for_event(watcher, reservation).await,
                Ok((Some(_), _)) => {}
                Err(_) => wait_for_poll().await,
            }
        };
        Ok((result, creation.boxed()))
    }

    fn reserve_path(&self, query: &Query, priority: WatchPriority) -> Option<Reservation> {
        let max_bytes = match priority {
            WatchPriority::High => MAX_WATCHED_PATH_BYTES,
            WatchPriority::Low => MAX_WATCHED_PATH_BYTES / 2,
        };
        let mut usage = self.0.lock().expect("no holder of the mutex panics");
        if !usage.watcher_counts.contains_key(query) {
            usage.path_bytes =
                Some(usage.path_bytes + query.path().len()).filter(|&bytes| bytes <= max_bytes)?;
        }
        *usage.watcher_counts.entry(query.clone()).or_default() += 1;
        Some(Reservation(self.clone(), query.clone()))
    }
}

fn wait_for_event(watcher: OneshotWatcher, reservation: Reservation) -> ChangeFuture {
    watcher.changed().map(|_| drop(reservation)).boxed()
}

fn wait_for_poll() -> ChangeFuture {
    tokio::time::sleep(POLL_INTERVAL).boxed()
}
