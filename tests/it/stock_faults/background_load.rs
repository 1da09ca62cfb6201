//! Continuous sales during fault injection, and verification of their responses.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;

use super::fixture::{UnitBuyer, get_counter};
use crate::{
    servers::Redis,
    support::{Sidecar, wait_until},
};

/// The counter's required value when the load starts.
pub const INITIAL_STOCK: i64 = 10_000_000;
const WORKERS_PER_SIDECAR: usize = 8;

/// A sale's request id and `remaining`.
type SaleRecord = (String, i64);

pub struct BackgroundLoad {
    workers: JoinSet<Vec<SaleRecord>>,
    sale_counts: Vec<Arc<AtomicUsize>>,
    is_stopped: Arc<AtomicBool>,
    replay_client: UnitBuyer,
}

impl BackgroundLoad {
    /// Returns once every worker has completed a sale.
    pub async fn start(sidecars: &[&Sidecar]) -> Self {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (mut workers, mut sale_counts) = (JoinSet::new(), Vec::new());
        for (index, sidecar) in sidecars.iter().cycle().take(sidecars.len() * WORKERS_PER_SIDECAR).enumerate()
        {
            let (client, is_stopped, sales) =
                (UnitBuyer::new(sidecar), is_stopped.clone(), Arc::new(AtomicUsize::new(0)));
            sale_counts.push(sales.clone());
            workers.spawn(async move {
                let mut records = Vec::new();
                while !is_stopped.load(Relaxed) {
                    let request_id = format!("order-{index}-{}", records.len());
                    let remaining = client.sell_with_retry(&request_id).await.remaining();
                    records.push((request_id, remaining));
                    sales.fetch_add(1, Relaxed);
                }
                records
            });
        }
        let mut background_load =
            Self { workers, sale_counts, is_stopped, replay_client: UnitBuyer::new(sidecars[0]) };
        background_load.wait_for_progress().await;
        background_load
    }

    /// Waits until every worker has completed three more sales.
    pub async fn wait_for_progress(&mut self) {
        let target_counts: Vec<_> = self.sale_counts.iter().map(|sales| sales.load(Relaxed) + 3).collect();
        wait_until("further sales", async || {
            if let Some(ended) = self.workers.try_join_next() {
                panic!("a worker exited: {ended:?}");
            }
            self.sale_counts
                .iter()
                .zip(&target_counts)
                .all(|(sales, target_count)| sales.load(Relaxed) >= *target_count)
        })
        .await;
    }

    /// Stops the load, and asserts that each sale applied exactly once and can be replayed.
    pub async fn stop_and_verify(self, primary: &Redis) {
        self.is_stopped.store(true, Relaxed);
        let mut records = self.workers.join_all().await.concat();
        records.sort_by_key(|(_, remaining)| -remaining);
        for (index, (request_id, remaining)) in (0..).zip(&records) {
            assert_eq!(
                *remaining,
                INITIAL_STOCK - index - 1,
                "a sale was lost or applied twice before {request_id}"
            );
        }
        let replay_client = &self.replay_client;
        let replays = stream::iter(&records).for_each_concurrent(200, async |(request_id, remaining)| {
            let replay = replay_client.sell_with_retry(request_id).await;
            assert_eq!((replay.replayed, replay.remaining()), (true, *remaining), "{request_id}");
        });
        replays.await;
        assert_eq!(get_counter(primary).await, INITIAL_STOCK - records.len() as i64);
    }
}
