//! Groups mutations into `multi` requests, and maps a failed op back to its mutation.

use std::mem::take;

use super::{
    entry::EntryKind,
    ids::{EntryId, LockPath},
};
use crate::{lock::request::CallerId, zookeeper::WriteOp};

/// ZooKeeper closes the connection on a request over 1 MiB.
const MAX_BATCH_BYTES: usize = 128 << 10;

/// The lock nodes of one removed entry, or one orphaned node, to be deleted together.
pub struct Deletion {
    pub nodes: Vec<NodeToDelete>,
    pub kind: EntryKind,
    /// The caller whose `Release` response is pending until the nodes are deleted.
    pub releaser: Option<CallerId>,
}

pub struct NodeToDelete {
    pub lock: LockPath,
    pub path: String,
    /// The bytes to return to the path budget after the delete.
    pub reserved_bytes: usize,
}

/// A group of ops that is always sent in one `multi`.
pub enum Mutation {
    DeleteNodes(Deletion),
    CreateNodes(EntryId),
    /// With the fencing tokens that it publishes.
    PublishHolders(EntryId, Vec<i64>),
    DeleteParent(LockPath),
}

/// What one op of a mutation applies to.
#[derive(Clone, Copy)]
pub struct OpTarget {
    /// The index among the mutation's lock nodes.
    pub node_index: usize,
    /// Whether the op creates that node's parent.
    pub is_parent_create: bool,
}

/// A mutation, with a target for each of its ops.
pub struct SentMutation {
    pub mutation: Mutation,
    pub targets: Vec<OpTarget>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteMode {
    /// All mutations share one `multi`.
    #[default]
    Combined,
    /// Each mutation has its own `multi`, so that an error in one lock does not delay the others.
    Isolated,
}

#[derive(Default)]
pub struct WriteBatch {
    mutations: Vec<(Mutation, Vec<WriteOp>)>,
    bytes: usize,
}

impl WriteBatch {
    pub fn has_capacity(&self) -> bool {
        self.bytes < MAX_BATCH_BYTES
    }

    pub fn count_mutations(&self) -> usize {
        self.mutations.len()
    }

    pub fn count_ops(&self) -> usize {
        self.mutations.iter().map(|(_, ops)| ops.len()).sum()
    }

    pub fn push(&mut self, mutation: Mutation, ops: Vec<WriteOp>) {
        self.bytes += ops.iter().map(WriteOp::estimate_bytes).sum::<usize>();
        self.mutations.push((mutation, ops));
    }

    /// Returns the ops and the mutations of each `multi`.
    pub fn into_multis(self, mode: WriteMode) -> Vec<(Vec<WriteOp>, Vec<SentMutation>)> {
        let (mut multis, mut ops, mut sent) = (Vec::new(), Vec::new(), Vec::new());
        let mutation_count = self.mutations.len();
        for (index, (mutation, mutation_ops)) in self.mutations.into_iter().enumerate() {
            let mut node_index = 0;
            let targets = mutation_ops.iter().map(|op| {
                let is_parent_create = matches!(op, WriteOp::CreateParent { .. });
                let target = OpTarget { node_index, is_parent_create };
                node_index += usize::from(!is_parent_create);
                target
            });
            sent.push(SentMutation { mutation, targets: targets.collect() });
            ops.extend(mutation_ops);
            if mode == WriteMode::Isolated || index + 1 == mutation_count {
                multis.push((take(&mut ops), take(&mut sent)));
            }
        }
        multis
    }
}
