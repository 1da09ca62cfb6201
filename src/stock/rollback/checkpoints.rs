//! This sidecar's checkpoints, and their copies in ZooKeeper, which outlive it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::timeout};

use crate::{
    lock::namespace::escape_name,
    stock::ticks::sleep_until_tick,
    zookeeper::{Store, StoreError},
};

/// The persistent znode under the root whose children are the saved records.
const DIRECTORY: &str = "%checkpoints";
/// Bounds a record at about 15 kB, and a cluster at 64 records.
const SLOTS_PER_RECORD: u16 = 256;
/// Together they bound the sidecar's write traffic to ZooKeeper.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const RECORDS_PER_SAVE: usize = 2;
const FINAL_SAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Identifies an acknowledged write batch of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[i64; 3]", into = "[i64; 3]")]
pub struct Checkpoint {
    pub sequence: i64,
    pub dataset_id: i64,
    /// The latest server run that is known to have had the batch.
    pub replication_id: i64,
}

impl From<[i64; 3]> for Checkpoint {
    fn from([sequence, dataset_id, replication_id]: [i64; 3]) -> Self {
        Self { sequence, dataset_id, replication_id }
    }
}

impl From<Checkpoint> for [i64; 3] {
    fn from(checkpoint: Checkpoint) -> Self {
        [checkpoint.sequence, checkpoint.dataset_id, checkpoint.replication_id]
    }
}

/// A checkpoint to verify.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub checkpoint: Checkpoint,
    /// Whether it was saved for our Redis address and key prefix. Any other may be another database's, and
    /// counts only if its `dataset_id` matches.
    pub is_own_address: bool,
}

/// Checkpoints by slot. As JSON, the data of a saved record.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    slots: BTreeMap<u16, Checkpoint>,
    /// The last checkpoint from before Redis was emptied, since a backup of that dataset may be restored.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    superseded: BTreeMap<u16, Checkpoint>,
}

impl Record {
    /// Returns whether the record changed.
    fn merge(&mut self, slot: u16, checkpoint: Checkpoint) -> bool {
        if self.slots.get(&slot).is_some_and(|known| known.sequence > checkpoint.sequence) {
            return false;
        }
        let replaced = self.slots.insert(slot, checkpoint);
        if let Some(replaced) = replaced.filter(|replaced| replaced.dataset_id != checkpoint.dataset_id) {
            insert_if_newer(&mut self.superseded, slot, replaced);
        }
        replaced != Some(checkpoint)
    }
}

fn insert_if_newer(checkpoints: &mut BTreeMap<u16, Checkpoint>, slot: u16, checkpoint: Checkpoint) {
    if checkpoints.get(&slot).is_none_or(|known| known.sequence < checkpoint.sequence) {
        checkpoints.insert(slot, checkpoint);
    }
}

#[derive(Default)]
struct State {
    latest: Record,
    /// Saved checkpoints of other server runs that this sidecar overwrote, possibly before verifying them.
    overwritten: BTreeMap<u16, Checkpoint>,
    /// The indexes of the records that have unsaved checkpoints, oldest first.
    unsaved: VecDeque<u16>,
}

pub struct Checkpoints {
    store: Store,
    /// The start of the names of our records.
    name_prefix: String,
    state: Mutex<State>,
    changed: Notify,
}

impl Checkpoints {
    /// `stock_address` identifies the Redis database and the key prefix.
    pub fn new(store: Store, stock_address: &str) -> Self {
        let name_prefix = format!("{}#", escape_name(stock_address));
        Self { store, name_prefix, state: Mutex::default(), changed: Notify::new() }
    }

    pub fn get(&self, slot: u16) -> Option<Checkpoint> {
        self.lock_state().latest.slots.get(&slot).copied()
    }

    pub fn list_slots(&self) -> Vec<u16> {
        self.lock_state().latest.slots.keys().copied().collect()
    }

    pub fn record(&self, slot: u16, checkpoint: Checkpoint) {
        let mut state = self.lock_state();
        if state.latest.merge(slot, checkpoint) {
            self.mark_unsaved(&mut state, slot / SLOTS_PER_RECORD);
        }
    }

    /// Reads the saved checkpoints of all sidecars under the root, by slot.
    pub async fn load_saved(&self) -> Result<BTreeMap<u16, Vec<Candidate>>, StoreError> {
        let names = self.store.list_children(DIRECTORY).await?;
        let records = try_join_all(names.iter().map(|name| self.store.read(DIRECTORY, name))).await?;
        let mut candidates = BTreeMap::<u16, Vec<Candidate>>::new();
        let mut add_candidates = |checkpoints: &BTreeMap<u16, Checkpoint>, is_own_address| {
            for (&slot, &checkpoint) in checkpoints {
                candidates.entry(slot).or_default().push(Candidate { checkpoint, is_own_address });
            }
        };
        for (name, data) in names.iter().zip(records) {
            let is_own_address =
                name.strip_prefix(&self.name_prefix).is_some_and(|index| index.parse::<u16>().is_ok());
            let record = parse_record(name, &data);
            add_candidates(&record.slots, is_own_address);
            add_candidates(&record.superseded, false);
        }
        add_candidates(&self.lock_state().overwritten, true);
        Ok(candidates)
    }

    /// Saves a new checkpoint at once, and further ones once in each [`SAVE_INTERVAL`].
    pub async fn save_periodically(&self) {
        let mut is_failing = false;
        loop {
            self.changed.notified().await;
            let result = self.save_records(RECORDS_PER_SAVE).await;
            if let Err(error) = &result
                && !is_failing
            {
                tracing::warn!(%error, "can't save stock checkpoints in ZooKeeper; retrying");
            }
            is_failing = result.is_err();
            sleep_until_tick(SAVE_INTERVAL).await;
        }
    }

    /// Saves every checkpoint, including those of a periodic save that is still in flight.
    pub async fn save_all(&self) {
        for slot in self.list_slots() {
            self.mark_unsaved(&mut self.lock_state(), slot / SLOTS_PER_RECORD);
        }
        let result = timeout(FINAL_SAVE_TIMEOUT, self.save_records(usize::MAX)).await;
        if let Err(error) = result.unwrap_or(Err(StoreError::Timeout)) {
            tracing::warn!(%error, "exiting without saving the stock checkpoints in ZooKeeper");
        }
    }

    async fn save_records(&self, max_count: usize) -> Result<(), StoreError> {
        let indexes = {
            let unsaved = &mut self.lock_state().unsaved;
            let indexes = Vec::from_iter(unsaved.drain(..max_count.min(unsaved.len())));
            if !unsaved.is_empty() {
                self.changed.notify_one();
            }
            indexes
        };
        join_all(indexes.into_iter().map(|index| self.save_record(index))).await.into_iter().collect()
    }

    async fn save_record(&self, index: u16) -> Result<(), StoreError> {
        let name = format!("{}{index}", self.name_prefix);
        let slots = index * SLOTS_PER_RECORD..(index + 1) * SLOTS_PER_RECORD;
        let ours =
            Vec::from_iter(self.lock_state().latest.slots.range(slots).map(|(&slot, &ours)| (slot, ours)));
        let merge = |data: &[u8]| {
            let mut record = parse_record(&name, data);
            let mut is_changed = false;
            for &(slot, checkpoint) in &ours {
                let saved =
                    record.slots.get(&slot).filter(|saved| saved.replication_id != checkpoint.replication_id);
                if let Some(&saved) = saved.filter(|saved| saved.sequence < checkpoint.sequence) {
                    insert_if_newer(&mut self.lock_state().overwritten, slot, saved);
                }
                is_changed |= record.merge(slot, checkpoint);
            }
            is_changed.then(|| serde_json::to_vec(&record).expect("a record has only numbers"))
        };
        let result = self.store.update(DIRECTORY, &name, merge).await;
        result.inspect_err(|_| self.mark_unsaved(&mut self.lock_state(), index))
    }

    fn mark_unsaved(&self, state: &mut State, index: u16) {
        if !state.unsaved.contains(&index) {
            state.unsaved.push_back(index);
            self.changed.notify_one();
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

fn parse_record(name: &str, data: &[u8]) -> Record {
    if data.is_empty() {
        return Record::default();
    }
    serde_json::from_slice(data).unwrap_or_else(|error| {
        tracing::warn!(name, %error, "ignoring an invalid checkpoint record in ZooKeeper");
        Record::default()
    })
}
