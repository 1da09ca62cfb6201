//! The state that the monitor publishes to the tasks that send commands.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use tokio::sync::Notify;

use super::{error::RedisError, replicas::ReplicaRequirement, slot_map::SlotMap};
use crate::stock::keys::Keys;

pub struct Redis {
    pub keys: Keys,
    pub replicas: ReplicaRequirement,
    /// Wakes the monitor before its next periodic check.
    pub refresh: Arc<Notify>,
    slot_map: Mutex<Arc<SlotMap>>,
}

impl Redis {
    pub fn new(keys: Keys, replicas: ReplicaRequirement) -> Self {
        let slot_map = SlotMap::without_primary(RedisError::NotConnected, Instant::now());
        Self { keys, replicas, refresh: Arc::default(), slot_map: Mutex::new(Arc::new(slot_map)) }
    }

    pub fn get_slot_map(&self) -> Arc<SlotMap> {
        self.slot_map.lock().expect("no holder panics").clone()
    }

    pub fn set_slot_map(&self, slot_map: SlotMap) {
        *self.slot_map.lock().expect("no holder panics") = Arc::new(slot_map);
    }

    pub fn request_refresh(&self) {
        self.refresh.notify_one();
    }
}
