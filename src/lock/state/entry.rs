//! A queue entry: the local callers that share one ephemeral sequential node in each of their locks.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::lock_node::{LockNode, NodeState};
use crate::{
    lock::{
        data::MAX_CALLERS_PER_ENTRY,
        queue::is_conflict,
        request::{CallerId, LockRequest},
    },
    model::{Mode, Owner},
};

/// Divided by the entry's lock count, since one request publishes all holders in each lock node.
const MAX_CALLERS_PER_SHARED_ENTRY: usize = 64;
const SEQUENCE_DIGITS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Regular,
    /// For one cached lease. Its holder is not published, and is notified of contention.
    Cached,
    /// Like `Cached`, for one catalog lease. It has a seller node, and no lock node.
    Catalog,
}

/// When the nodes of a regular entry are deleted, relative to the response to its last `Release`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReleaseMode {
    /// The delete precedes the response.
    Synchronous,
    /// The delete is sent at the time of the response, since another sidecar competes for the lock.
    Immediate,
    /// The delete waits briefly for the next create.
    Batched,
    /// The nodes remain for the next local caller.
    Retained,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryState {
    Unsent,
    /// The create is in flight, or its outcome is unknown and the nodes are being recovered.
    Creating {
        sent_at: Instant,
    },
    /// `zxid` is the `czxid` of all the entry's nodes.
    Created {
        sent_at: Instant,
        zxid: i64,
    },
}

/// Whether further callers may join an entry.
#[derive(Clone, Copy)]
enum Membership {
    /// `join_count` includes callers that have since left.
    Open {
        join_count: usize,
    },
    Closed,
}

pub struct QueueEntry {
    /// The lock nodes, sorted by lock path, and then the catalog nodes. One multi creates them all.
    nodes: Vec<LockNode>,
    lock_count: usize,
    /// The start of each node's name, which contains the entry's UUID.
    prefix: String,
    mode: Mode,
    owner: Owner,
    kind: EntryKind,
    state: EntryState,
    membership: Membership,
    waiters: VecDeque<CallerId>,
    holders: BTreeSet<CallerId>,
    next_token_index: usize,
    /// The fencing tokens in the nodes' data.
    published_tokens: Vec<i64>,
    /// Whether a conflicting contender has been seen. Not tracked for [`EntryKind::Regular`].
    is_contended: bool,
    release_mode: ReleaseMode,
}

impl QueueEntry {
    pub fn new(
        mut nodes: Vec<LockNode>,
        catalog_nodes: Vec<LockNode>,
        prefix: String,
        request: &LockRequest,
        kind: EntryKind,
        release_mode: ReleaseMode,
    ) -> Self {
        debug_assert!(nodes.is_sorted_by_key(|node| &node.lock));
        let lock_count = nodes.len();
        nodes.extend(catalog_nodes);
        Self {
            nodes,
            lock_count,
            release_mode,
            prefix,
            mode: request.mode,
            owner: request.owner.clone(),
            kind,
            state: EntryState::Unsent,
            membership: Membership::Open { join_count: 0 },
            waiters: VecDeque::new(),
            holders: BTreeSet::new(),
            next_token_index: 0,
            published_tokens: Vec::new(),
            is_contended: false,
        }
    }

    /// The entry's node in each of its locks.
    pub fn nodes(&self) -> &[LockNode] {
        &self.nodes[..self.lock_count]
    }

    /// The entry's intents, or its seller node. They are in no queue, and their `lock` is their directory.
    pub fn catalog_nodes(&self) -> &[LockNode] {
        &self.nodes[self.lock_count..]
    }

    pub fn all_nodes(&self) -> &[LockNode] {
        &self.nodes
    }

    pub fn release_mode(&self) -> ReleaseMode {
        self.release_mode
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    pub fn kind(&self) -> EntryKind {
        self.kind
    }

    pub fn state(&self) -> EntryState {
        self.state
    }

    pub fn waiters(&self) -> &VecDeque<CallerId> {
        &self.waiters
    }

    pub fn holders(&self) -> &BTreeSet<CallerId> {
        &self.holders
    }

    pub fn next_token_index(&self) -> usize {
        self.next_token_index
    }

    pub fn published_tokens(&self) -> &[i64] {
        &self.published_tokens
    }

    pub fn is_contended(&self) -> bool {
        self.is_contended
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.holders.is_empty()
    }

    pub fn is_created(&self) -> bool {
        matches!(self.state, EntryState::Created { .. })
    }

    pub fn is_semaphore(&self) -> bool {
        matches!(self.mode, Mode::Semaphore(_))
    }

    /// Whether the entry has acquired all its locks.
    pub fn is_acquired(&self) -> bool {
        self.nodes.iter().all(|node| node.state == NodeState::Acquired)
    }

    /// Whether a later entry with `mode` must wait until this entry's callers release it. A cached lease with
    /// deferred release is released for such an entry.
    pub fn blocks_until_released(&self, mode: Mode) -> bool {
        is_conflict(self.mode, mode)
            && (self.kind == EntryKind::Regular || self.release_mode == ReleaseMode::Synchronous)
    }

    /// The `czxid` of the entry's nodes.
    pub fn get_zxid(&self) -> Option<i64> {
        if let EntryState::Created { zxid, .. } = self.state { Some(zxid) } else { None }
    }

    /// When the create was sent.
    pub fn get_sent_at(&self) -> Option<Instant> {
        match self.state {
            EntryState::Unsent => None,
            EntryState::Creating { sent_at } | EntryState::Created { sent_at, .. } => Some(sent_at),
        }
    }

    pub fn get_node(&self, lock: &str) -> &LockNode {
        &self.nodes[self.find_node_index(lock)]
    }

    fn get_node_mut(&mut self, lock: &str) -> &mut LockNode {
        let index = self.find_node_index(lock);
        &mut self.nodes[index]
    }

    fn find_node_index(&self, lock: &str) -> usize {
        self.nodes()
            .binary_search_by(|node| (*node.lock).cmp(lock))
            .expect("the entry has a node in this lock")
    }

    /// The length of the node's full path, which is known before the node is created.
    pub fn get_path_bytes(&self, node: &LockNode) -> usize {
        node.lock.len() + 1 + self.prefix.len() + node.suffix.len() + SEQUENCE_DIGITS
    }

    pub fn get_total_path_bytes(&self) -> usize {
        self.nodes.iter().map(|node| self.get_path_bytes(node)).sum()
    }

    /// Whether `request`, which must be for the same locks, may share this entry.
    pub fn can_join(&self, request: &LockRequest, fairness_window: Duration, now: Instant) -> bool {
        let Membership::Open { join_count } = self.membership else { return false };
        let capacity = match self.mode {
            // Such a node can't publish its holders, so its initial data must identify the only one.
            _ if self.nodes.iter().any(|node| !node.recipe.allows_data_changes()) => 1,
            Mode::Exclusive => MAX_CALLERS_PER_ENTRY,
            Mode::Shared => MAX_CALLERS_PER_SHARED_ENTRY.div_ceil(self.nodes.len()),
            // An entry is one permit.
            Mode::Semaphore(_) => 1,
        };
        // Every successor was created after `sent_at`, so `age` bounds how far `request` overtakes one.
        let age = self.get_sent_at().map_or(Duration::ZERO, |sent_at| now - sent_at);
        // A request with `wait == 0` needs a `getChildren` sent after it arrived.
        let is_try_once = request.wait == Some(Duration::ZERO);
        let needs_newer_listing = is_try_once && self.state != EntryState::Unsent && !self.is_acquired();
        // The holder of a try-once must make other try-onces fail without a delay.
        let needs_unmarked_node = is_try_once && self.release_mode != ReleaseMode::Synchronous;
        self.kind == EntryKind::Regular
            && self.mode == request.mode
            && join_count < capacity
            && age < fairness_window
            && !needs_newer_listing
            && !needs_unmarked_node
    }

    /// Prevents further callers from joining.
    pub fn close(&mut self) {
        self.membership = Membership::Closed;
    }

    pub fn add_waiter(&mut self, caller: CallerId) {
        let Membership::Open { join_count } = &mut self.membership else {
            unreachable!("`can_join` is false for a closed entry");
        };
        *join_count += 1;
        self.waiters.push_back(caller);
    }

    pub fn remove_waiter(&mut self, caller: CallerId) {
        let index = self.waiters.iter().position(|&other| other == caller);
        self.waiters.remove(index.expect("a waiter is in its entry"));
    }

    /// The first waiter and the entry's zxid, if the entry has acquired its locks and has capacity for a holder.
    pub fn get_grantable_waiter(&self) -> Option<(CallerId, i64)> {
        let (&caller, EntryState::Created { zxid, .. }) = (self.waiters.front()?, self.state) else {
            return None;
        };
        let has_capacity = self.mode == Mode::Shared || self.holders.is_empty();
        (has_capacity && self.is_acquired()).then_some((caller, zxid))
    }

    /// Records that a fencing token has been issued. A reentrant lease issues none.
    pub fn record_grant(&mut self) {
        self.next_token_index += 1;
    }

    pub fn add_holder(&mut self, caller: CallerId) {
        self.holders.insert(caller);
    }

    pub fn remove_holder(&mut self, caller: CallerId) {
        self.holders.remove(&caller);
    }

    /// Entries that are created in one `multi` have one zxid, so each starts its tokens at its own index.
    pub fn set_token_offset(&mut self, offset: usize) {
        self.next_token_index = offset;
    }

    pub fn mark_creating(&mut self, now: Instant) {
        assert_eq!(self.state, EntryState::Unsent, "an entry has one create at a time");
        self.state = EntryState::Creating { sent_at: now };
    }

    /// `paths` has one path for each node, in order.
    pub fn mark_created(&mut self, paths: Vec<String>, zxid: i64) {
        let EntryState::Creating { sent_at } = self.state else { unreachable!("no create was sent") };
        self.state = EntryState::Created { sent_at, zxid };
        self.set_node_paths(paths.into_iter().map(Some));
    }

    /// Records that the last create, if any, did not produce a usable set of nodes.
    pub fn mark_unsent(&mut self) {
        assert!(!self.is_created(), "a created entry is replaced, not sent again");
        self.state = EntryState::Unsent;
    }

    /// Records which nodes exist, so that they are deleted with the entry.
    pub fn set_node_paths(&mut self, paths: impl IntoIterator<Item = Option<String>>) {
        self.nodes.iter_mut().zip(paths).for_each(|(node, path)| node.path = path);
    }

    pub fn replace_prefix(&mut self, prefix: String) {
        assert_eq!(prefix.len(), self.prefix.len(), "the reserved path bytes depend on the prefix length");
        self.prefix = prefix;
    }

    pub fn set_node_state(&mut self, lock: &str, state: NodeState) {
        let node = self.get_node_mut(lock);
        assert_ne!(node.state, NodeState::Acquired, "an acquired node does not change state");
        node.state = state;
    }

    pub fn set_catalog_state(&mut self, state: NodeState) {
        self.nodes[self.lock_count..].iter_mut().for_each(|node| node.state = state);
    }

    /// Changes the release mode to `max_mode`, unless it already deletes the nodes earlier.
    pub fn limit_release_mode(&mut self, max_mode: ReleaseMode) {
        self.release_mode = self.release_mode.min(max_mode);
    }

    /// Records that a caller arrived just after a release of the lock.
    pub fn mark_reacquired(&mut self) {
        if self.release_mode == ReleaseMode::Batched {
            self.release_mode = ReleaseMode::Retained;
        }
    }

    pub fn mark_contended(&mut self) {
        self.is_contended = true;
    }

    /// Records a successful `setData` on the entry's nodes.
    pub fn mark_published(&mut self, tokens: Vec<i64>) {
        self.published_tokens = tokens;
        for node in &mut self.nodes[..self.lock_count] {
            node.version = node.version.map(|version| version.wrapping_add(1));
        }
    }

    /// Records a `BadVersion` error. `write_index` counts only nodes whose recipe allows data changes.
    pub fn invalidate_version(&mut self, write_index: usize) {
        let mut writable_nodes = self.nodes.iter_mut().filter(|node| node.recipe.allows_data_changes());
        writable_nodes.nth(write_index).expect("each write has its lock node").version = None;
    }

    /// Records a read of the node's data. Returns whether the version had been invalidated.
    pub fn handle_node_data(&mut self, lock: &str, version: i32, tokens: impl Iterator<Item = i64>) -> bool {
        let was_invalid = self.get_node_mut(lock).version.replace(version).is_none();
        if was_invalid {
            // A `setData` with an unknown outcome may have been applied.
            self.published_tokens = tokens.collect();
        }
        was_invalid
    }
}
