//! Reads the sale log with a consumer group, as an order service would.

use std::{cell::Cell, collections::HashMap, time::Duration};

use redis::RedisResult;
use tokio::time::{sleep, timeout};

use super::{
    callers::ITEMS,
    history::{LogEntry, LogOperation},
    run::ChaosRun,
};
use crate::support::wait_until;

const GROUP: &str = "orders";

type StreamReply = Option<Vec<(String, Vec<(String, HashMap<String, String>)>)>>;

pub struct SaleLogConsumer<'a> {
    run: &'a ChaosRun,
    key: String,
    /// The id of the last recorded entry. An `XACK` can be lost, so an entry can be delivered again.
    last_id: Cell<(u64, u64)>,
    empty_read_count: Cell<u64>,
}

impl<'a> SaleLogConsumer<'a> {
    pub async fn start(run: &'a ChaosRun, key: String) -> Self {
        let primary = &run.deployment.redis.servers()[run.deployment.redis.wait_for_primary().await];
        primary.query::<()>(&["XGROUP", "CREATE", &key, GROUP, "0"]).await.unwrap();
        Self { run, key, last_id: Cell::default(), empty_read_count: Cell::default() }
    }

    pub async fn consume_forever(&self) {
        loop {
            // If a fault interrupts the read, the entries remain pending for the next one.
            let _ = timeout(Duration::from_secs(3), self.read_entries()).await;
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Waits until a read that started after this call has returned no entries.
    pub async fn wait_until_consumed(&self) {
        let target_count = self.empty_read_count.get() + 2;
        wait_until("the end of the sale log", async || self.empty_read_count.get() >= target_count).await;
    }

    async fn read_entries(&self) -> RedisResult<()> {
        let (redis, key) = (&self.run.deployment.redis, self.key.as_str());
        let connection = &mut redis.servers()[redis.wait_for_primary().await].connect().await?;
        let mut pipeline = redis::pipe();
        // The first read makes the new entries pending, and the second returns all that are.
        pipeline.cmd("XREADGROUP").arg(&["GROUP", GROUP, "checker", "STREAMS", key, ">"]).ignore();
        pipeline.cmd("XREADGROUP").arg(&["GROUP", GROUP, "checker", "STREAMS", key, "0"]);
        // A failover can drop an entry that the replica lacks. `WAIT` applies only after a write.
        pipeline.incr("reads", 1).ignore().cmd("WAIT").arg(1).arg(1000);
        let (reply, replica_count): (StreamReply, u8) = pipeline.query_async(connection).await?;
        let entries = Vec::from_iter(reply.into_iter().flatten().flat_map(|(_, entries)| entries));
        if replica_count == 0 {
            return Ok(());
        } else if entries.is_empty() {
            self.empty_read_count.update(|count| count + 1);
            return Ok(());
        }
        entries.iter().for_each(|(id, fields)| self.record_entry(id, fields));
        let ids = Vec::from_iter(entries.iter().map(|(id, _)| id));
        redis::cmd("XACK").arg(key).arg(GROUP).arg(ids).query_async(connection).await
    }

    fn record_entry(&self, id: &str, fields: &HashMap<String, String>) {
        let (millis, sequence) = id.split_once('-').expect("a stream id has two parts");
        let id = (millis.parse().unwrap(), sequence.parse().unwrap());
        if id <= self.last_id.get() {
            return;
        }
        self.last_id.set(id);
        let operation = match fields["operation"].as_str() {
            "sale" | "reserve" | "restock" | "set" | "adjust" => LogOperation::Apply,
            "update" => LogOperation::Update,
            "confirm" => LogOperation::Confirm,
            "refund" | "cancel" => LogOperation::Revert,
            "lapse" => {
                self.run.count_operation("stock: expiry");
                LogOperation::Revert
            }
            _ => {
                return self
                    .run
                    .record_invalid_response(format!("unexpected operation in the log: {fields:?}"));
            }
        };
        let order = &fields[if fields["request_id"].is_empty() { "buyer" } else { "request_id" }];
        let (item, ..) =
            ITEMS.into_iter().find(|(item, ..)| *item == fields["stock_id"]).expect("a known item");
        let [change, remaining] = ["change", "remaining"].map(|field| fields[field].parse().unwrap());
        self.run.borrow_history().log.push(LogEntry {
            order: order.parse().unwrap(),
            item,
            operation,
            change,
            remaining,
        });
    }
}
