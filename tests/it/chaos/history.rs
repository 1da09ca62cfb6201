//! The record of a run, which the checks read.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::{deployment::SIDECAR_COUNT, schedule::InjectedFault};

/// The time since the start of the run, on the monotonic clock.
pub type Timestamp = Duration;
pub type Item = &'static str;

#[derive(Default)]
pub struct History {
    pub lease_intervals: Vec<LeaseInterval>,
    /// An order's index is its request id.
    pub orders: Vec<Order>,
    /// For each line of an order that was changed: the log entries that must follow its reservation, with their
    /// changes to the counter.
    pub order_changes: BTreeMap<(usize, Item), Vec<(LogOperation, i64)>>,
    /// The intervals in which an item's count changed although a caller held its lock exclusively.
    pub recount_conflicts: Vec<(Item, Timestamp, Timestamp)>,
    pub log: Vec<LogEntry>,
    /// The items' state after the callers have stopped.
    pub final_items: Vec<ItemState>,
    pub orphaned_znodes: Vec<String>,
    pub invalid_responses: Vec<String>,
    /// The sales on the lossy Redis that had a definite result, in order of completion.
    pub lossy_sales: Vec<LossySale>,
    pub lossy_restarts: Vec<LossyRestart>,
    pub rounds: Vec<FaultRound>,
    /// Each sidecar's resident bytes, or `None` while it is not running.
    pub memory_samples: Vec<(Timestamp, [Option<u64>; SIDECAR_COUNT])>,
    /// The number of successful operations of each kind.
    pub operation_counts: BTreeMap<&'static str, u64>,
    pub failure_counts: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Exclusive,
    Shared,
    Semaphore(usize),
}

/// One grant of one lock, with its renewals and re-entries.
#[derive(Clone, Debug)]
pub struct LeaseInterval {
    pub lock: &'static str,
    pub mode: Mode,
    pub token: i64,
    #[expect(dead_code, reason = "printed in a violation")]
    pub sidecar: usize,
    pub requested_at: Timestamp,
    /// When the grant arrived.
    pub granted_at: Timestamp,
    /// When the caller released the lease, or else when its last ttl expired.
    pub ends_at: Timestamp,
}

impl LeaseInterval {
    /// False if the lease had expired before the grant arrived.
    pub fn was_valid(&self) -> bool {
        self.granted_at < self.ends_at
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrderKind {
    Sale,
    Reservation,
    /// The initial count, a restock, a write-off or a recount.
    Adjustment,
}

/// An order's outcome, according to the responses that its caller received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Applied,
    /// A reservation that is still open at the end of the run.
    Reserved,
    /// Acknowledged, then refunded, cancelled or expired.
    Reverted,
    Rejected,
    /// The responses don't distinguish the two.
    RejectedOrReverted,
    /// No attempt had a definite result.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct OrderLine {
    pub item: Item,
    /// The value that it first adds to the counter. 0 for a line that an update added.
    pub change: i64,
    /// The `remaining` of the first response.
    pub remaining: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Order {
    pub kind: OrderKind,
    pub lines: Vec<OrderLine>,
    pub buyer: usize,
    #[expect(dead_code, reason = "printed in a violation")]
    pub created_at: Timestamp,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogOperation {
    Apply,
    Update,
    Confirm,
    Revert,
}

/// An entry of the sale log.
#[derive(Clone, Debug)]
pub struct LogEntry {
    pub order: usize,
    pub item: Item,
    pub operation: LogOperation,
    pub change: i64,
    pub remaining: i64,
}

#[derive(Clone, Debug)]
pub struct ItemState {
    pub item: Item,
    pub remaining: i64,
    pub reserved: i64,
    pub buyer_limit: Option<i64>,
}

/// An attempt to sell one unit on the lossy Redis.
#[derive(Clone, Debug)]
pub struct LossySale {
    pub sidecar: usize,
    /// The number of `SetStock` calls before it. None runs concurrently with a sale.
    pub generation: usize,
    pub sent_at: Timestamp,
    pub completed_at: Timestamp,
    pub result: LossySaleResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossySaleResult {
    Sold { remaining: i64 },
    RolledBack,
}

impl LossySale {
    pub fn is_sold(&self) -> bool {
        self.result != LossySaleResult::RolledBack
    }
}

/// A restart or failover of the lossy Redis.
#[derive(Clone, Debug)]
pub struct LossyRestart {
    /// The [`LossySale::generation`] when the primary stopped.
    pub generation: usize,
    /// The next primary lacks every write that was sent after this time. `None` if it has all writes.
    pub loses_writes_after: Option<Timestamp>,
    /// When the previous primary had exited.
    pub stopped_at: Timestamp,
    /// The next primary was unreachable before this time.
    pub restarted_at: Timestamp,
    /// The sidecar that was terminated first, if it logged that it could not save its checkpoint.
    pub unsaved_sidecar: Option<usize>,
}

/// Faults that overlapped, and the recovery from them.
#[derive(Clone, Debug)]
pub struct FaultRound {
    pub faults: Vec<InjectedFault>,
    pub started_at: Timestamp,
    /// When the last fault was removed, or the last killed process restarted.
    pub healed_at: Timestamp,
    /// When every server had rejoined its ensemble or replication group.
    pub recovered_at: Timestamp,
    /// The time from `healed_at` until every sidecar had granted the locks in use. `None` on a timeout.
    pub lock_recovery: Option<Duration>,
    /// The same, until every sidecar of the durable Redis had made a sale.
    pub sale_recovery: Option<Duration>,
    /// The same for the sidecars of the lossy Redis, including any recount.
    pub lossy_sale_recovery: Option<Duration>,
}

impl FaultRound {
    pub fn is_stalled(&self) -> bool {
        self.lock_recovery.is_none() || self.sale_recovery.is_none() || self.lossy_sale_recovery.is_none()
    }
}

impl fmt::Display for FaultRound {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = Vec::from_iter(self.faults.iter().map(InjectedFault::to_string)).join("; ");
        let [lock_time, sale_time, lossy_time] =
            [self.lock_recovery, self.sale_recovery, self.lossy_sale_recovery]
                .map(|time| time.map_or("timed out".into(), |time| format!("{time:.1?}")));
        write!(formatter, "{:.1?} to {:.1?}: {faults}. ", self.started_at, self.healed_at)?;
        write!(formatter, "Recovery: locks {lock_time}, sales {sale_time}, lossy sales {lossy_time}")
    }
}
