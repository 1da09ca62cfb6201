//! Bounds the lock requests that jobs have pending, so that no class of jobs delays another.
//!
//! Requests that wait for a held lock can fill their queue for a long time. A job that finds it full makes a
//! try-once first, from a queue that drains in one round trip, and joins the backlog only if its lock is busy.

use std::{collections::VecDeque, mem};

use super::job::{Job, JobClass};
use crate::model::limits::MAX_PENDING_LOCK_REQUESTS;

/// The other classes get this fraction of the capacity, which keeps ZooKeeper's request batches short.
const NON_INTERACTIVE_DIVISOR: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum WaitMode {
    UntilGranted,
    TryOnce,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RequestKind {
    TryOnce,
    WaitingItem,
    /// Carts that wait for one locked item must not fill the queue of single items.
    WaitingCart,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct QueueId(JobClass, RequestKind);

impl QueueId {
    pub fn new(class: JobClass, wait_mode: WaitMode, key_count: usize) -> Self {
        let kind = match (wait_mode, key_count) {
            (WaitMode::TryOnce, _) => RequestKind::TryOnce,
            (WaitMode::UntilGranted, ..=1) => RequestKind::WaitingItem,
            (WaitMode::UntilGranted, _) => RequestKind::WaitingCart,
        };
        Self(class, kind)
    }

    pub fn list_all() -> impl Iterator<Item = Self> {
        let kinds = [RequestKind::WaitingItem, RequestKind::WaitingCart, RequestKind::TryOnce];
        JobClass::ALL.into_iter().flat_map(move |class| kinds.map(|kind| Self(class, kind)))
    }

    fn get_max_key_count(self) -> usize {
        match self.0 {
            JobClass::Interactive => MAX_PENDING_LOCK_REQUESTS,
            JobClass::Bulk | JobClass::Expiry => MAX_PENDING_LOCK_REQUESTS / NON_INTERACTIVE_DIVISOR,
        }
    }
}

#[derive(Default)]
struct Queue {
    pending_key_count: usize,
    /// Jobs that wait for capacity to request their locks.
    backlog: VecDeque<Job>,
}

#[derive(Default)]
pub(super) struct LockAdmission {
    queues: [[Queue; 3]; JobClass::ALL.len()],
}

impl LockAdmission {
    /// Whether a new job may request its locks without passing one in the backlog.
    pub fn is_open(&self, id: QueueId) -> bool {
        self.get_queue(id).backlog.is_empty() && self.has_capacity(id)
    }

    pub fn has_backlog(&self) -> bool {
        self.queues.as_flattened().iter().any(|queue| !queue.backlog.is_empty())
    }

    pub fn add_pending_keys(&mut self, id: QueueId, key_count: usize) {
        self.get_queue_mut(id).pending_key_count += key_count;
    }

    pub fn remove_pending_keys(&mut self, id: QueueId, key_count: usize) {
        self.get_queue_mut(id).pending_key_count -= key_count;
    }

    pub fn push_backlog(&mut self, id: QueueId, job: Job) {
        self.get_queue_mut(id).backlog.push_back(job);
    }

    /// Returns the first job of the backlog, if the queue has capacity for it.
    pub fn pop_backlog(&mut self, id: QueueId) -> Option<Job> {
        self.has_capacity(id).then(|| self.get_queue_mut(id).backlog.pop_front())?
    }

    /// Removes the jobs that match `predicate` from all backlogs.
    pub fn extract_backlog_if(&mut self, mut predicate: impl FnMut(&mut Job) -> bool) -> Vec<Job> {
        let mut extracted = Vec::new();
        for queue in self.queues.as_flattened_mut() {
            let mut backlog = Vec::from(mem::take(&mut queue.backlog));
            extracted.extend(backlog.extract_if(.., &mut predicate));
            queue.backlog = backlog.into();
        }
        extracted
    }

    fn has_capacity(&self, id: QueueId) -> bool {
        self.get_queue(id).pending_key_count < id.get_max_key_count()
    }

    fn get_queue(&self, QueueId(class, kind): QueueId) -> &Queue {
        &self.queues[class as usize][kind as usize]
    }

    fn get_queue_mut(&mut self, QueueId(class, kind): QueueId) -> &mut Queue {
        &mut self.queues[class as usize][kind as usize]
    }
}
