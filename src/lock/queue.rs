//! A lock's queue, parsed from its children, and the rule that decides which contenders hold the lock.

use std::num::NonZeroU32;

use crate::model::{Mode, recipe::NodeType};

/// Leaves 147 million sequence numbers for other clients and for creates that are in flight.
const EXHAUSTED_SEQUENCE: u32 = 2_000_000_000;

/// A child's sequence number, in queue order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sequence {
    /// The counter had wrapped. Other clients sort such a child first, so it precedes all others.
    Overflowed,
    Number(u32),
    /// The counter had stopped at `i32::MAX`. Such children follow all others, in no defined order.
    Saturated,
}

impl Sequence {
    /// Whether the parent must be deleted to reset its counter.
    pub fn is_exhausted(self) -> bool {
        !matches!(self, Self::Number(..EXHAUSTED_SEQUENCE))
    }
}

/// A child whose name ends in a sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contender<'a> {
    pub name: &'a str,
    pub sequence: Sequence,
    pub node_type: NodeType,
}

impl<'a> Contender<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        // ZooKeeper appends a signed 32-bit number, padded to ten characters.
        let digit_count = name.bytes().rev().take_while(u8::is_ascii_digit).take(10).count();
        let (prefix, number) = name.split_at(name.len() - digit_count);
        let sequence = match (digit_count, number.parse::<i32>()) {
            (9, _) if prefix.ends_with('-') => Sequence::Overflowed,
            (..10, _) => return None,
            _ if prefix.ends_with("--") || prefix.ends_with("_-") => Sequence::Overflowed,
            (_, Ok(i32::MAX)) => Sequence::Saturated,
            (_, Ok(number)) => Sequence::Number(number.unsigned_abs()),
            _ => Sequence::Overflowed,
        };
        Some(Self { name, sequence, node_type: NodeType::parse(prefix) })
    }

    pub fn mode(&self) -> Mode {
        self.node_type.mode
    }

    /// From Curator 5.5, a writer's read node reuses the sequence number of its write node, and follows it.
    fn get_sort_key(&self) -> (Sequence, bool, &'a str) {
        (self.sequence, self.mode() == Mode::Shared, self.name)
    }
}

/// Whether a contender holds the lock, and otherwise what it waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContenderState<'a> {
    Acquired,
    /// The state can't change until this child is deleted or its data changes.
    WaitingForPredecessor(&'a str),
    /// The first waiter of a semaphore, which acquires when any holder releases.
    WaitingForAnyHolder,
    /// The semaphore is in use with this other number of permits.
    PermitsMismatch(NonZeroU32),
}

/// A lock's contenders, in sequence order.
pub struct Queue<'a>(Vec<Contender<'a>>);

impl<'a> Queue<'a> {
    pub fn new(children: &'a [String]) -> Self {
        let mut contenders: Vec<_> = children.iter().filter_map(|name| Contender::parse(name)).collect();
        contenders.sort_unstable_by_key(Contender::get_sort_key);
        Self(contenders)
    }

    pub fn contenders(&self) -> &[Contender<'a>] {
        &self.0
    }

    pub fn find_index(&self, name: &str) -> Option<usize> {
        let key = Contender::parse(name)?.get_sort_key();
        self.0.binary_search_by(|contender| contender.get_sort_key().cmp(&key)).ok()
    }

    pub fn get_state(&self, index: usize) -> ContenderState<'a> {
        let (sequence, mode) = (self.0[index].sequence, self.0[index].mode());
        // Children with equal sequence numbers have no defined order, so each counts as a predecessor.
        let ties = self.0[index + 1..].iter().take_while(|other| other.sequence == sequence);
        let predecessors = &self.0[..index];

        if let Mode::Semaphore(permits) = mode
            && let Some(Mode::Semaphore(existing_permits)) =
                predecessors.iter().map(Contender::mode).find(|mode| matches!(mode, Mode::Semaphore(_)))
            && existing_permits != permits
        {
            return ContenderState::PermitsMismatch(existing_permits);
        }
        if let Some(other) =
            ties.chain(predecessors.iter().rev()).find(|other| is_conflict(mode, other.mode()))
        {
            return ContenderState::WaitingForPredecessor(other.name);
        }
        match mode {
            Mode::Semaphore(permits) if index == permits.get() as usize => {
                ContenderState::WaitingForAnyHolder
            }
            // The predecessor changes its data when it acquires, which makes this contender the first waiter.
            Mode::Semaphore(permits) if index > permits.get() as usize => {
                ContenderState::WaitingForPredecessor(predecessors[index - 1].name)
            }
            _ => ContenderState::Acquired,
        }
    }

    /// Whether each contender that blocks the one at `index` may have been released already, or is released on
    /// contention: at most one exclusive holder with deferred release, and cached leases.
    pub fn is_blocked_only_by_deferred(&self, index: usize) -> bool {
        let mode = self.0[index].mode();
        let mut blockers = self.0[..index]
            .iter()
            .enumerate()
            .filter(|(_, other)| is_conflict(mode, other.mode()))
            .peekable();
        blockers.peek().is_some()
            && blockers.all(|(other_index, other)| {
                other.node_type.is_deferred && (other_index == 0 || other.mode() == Mode::Shared)
            })
    }

    /// The exclusive holder whose release or publish decides whether the lock is busy for the contender at
    /// `index`, even if cached leases are queued in between.
    pub fn find_deferred_holder(&self, index: usize) -> Option<&'a str> {
        let first = self.0[0];
        (first.mode() == Mode::Exclusive && self.is_blocked_only_by_deferred(index)).then_some(first.name)
    }

    /// The number of contenders that hold the lock. They are always a prefix of the queue.
    pub fn count_holders(&self) -> usize {
        let Some(first) = self.0.first() else { return 0 };
        let is_holder = |other: &&Contender<'_>| {
            let is_writers_read_node = other.sequence == first.sequence && other.mode() == Mode::Shared;
            is_writers_read_node || !is_conflict(first.mode(), other.mode())
        };
        let compatible_count = 1 + self.0[1..].iter().take_while(is_holder).count();
        match first.mode() {
            Mode::Semaphore(permits) => compatible_count.min(permits.get() as usize),
            _ => compatible_count,
        }
    }
}

/// Whether two modes exclude each other, regardless of the number of holders.
pub fn is_conflict(first: Mode, second: Mode) -> bool {
    first == Mode::Exclusive || first != second
}
