//! The requests of the current batch that have no response yet. ZooKeeper responds in request order.

use std::{collections::VecDeque, time::Instant};

use super::{
    ids::{EntryId, LockPath},
    watch_registry::WatchTarget,
    write_batch::{Mutation, SentMutation},
};
use crate::{lock::request::CallerId, zookeeper::Query};

/// The context that is needed to handle a request's response.
pub enum SentRequest {
    Heartbeat {
        sent_at: Instant,
    },
    Write(Vec<SentMutation>),
    /// One purpose for each query.
    Read(Vec<ReadPurpose>),
    Watch(Query, WatchTarget),
    /// Lists the entry's locks after a create with an unknown outcome.
    RecoveryListing(EntryId),
    /// Reads the `czxid` of the entry's recovered nodes, which have these paths.
    ZxidRead(EntryId, Vec<String>),
    OrphanScan,
    /// Reads the `czxid` of the seller nodes that have these paths.
    SellerReads(Vec<String>),
}

pub enum ReadPurpose {
    Listing(LockPath),
    Intents,
    Sellers,
    /// The holder's `owner`, for the `LOCK_BUSY` errors of these callers.
    Owner(Vec<CallerId>),
    /// The entry's own node in this lock.
    Poll(EntryId, LockPath),
}

pub struct InFlightRequests {
    requests: VecDeque<SentRequest>,
    batch_sent_at: Instant,
}

impl InFlightRequests {
    pub fn new(now: Instant) -> Self {
        Self { requests: VecDeque::new(), batch_sent_at: now }
    }

    pub fn begin_batch(&mut self, now: Instant) {
        assert!(self.is_empty(), "one batch is in flight at a time");
        self.batch_sent_at = now;
    }

    /// The send time of the current batch, or of the last one if none is in flight.
    pub fn batch_sent_at(&self) -> Instant {
        self.batch_sent_at
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn push(&mut self, request: SentRequest) {
        self.requests.push_back(request);
    }

    pub fn pop_oldest(&mut self) -> SentRequest {
        self.requests.pop_front().expect("each response has its request")
    }

    pub fn clear(&mut self) {
        self.requests.clear();
    }

    pub fn iter_mutations(&self) -> impl Iterator<Item = &Mutation> {
        let multis = self.requests.iter().filter_map(|request| match request {
            SentRequest::Write(mutations) => Some(mutations),
            _ => None,
        });
        multis.flatten().map(|sent| &sent.mutation)
    }

    /// The entries whose create or recovery request is in flight.
    pub fn iter_creating_entries(&self) -> impl Iterator<Item = EntryId> {
        let creates = self.iter_mutations().filter_map(|mutation| match mutation {
            Mutation::CreateNodes(id) => Some(*id),
            _ => None,
        });
        creates.chain(self.requests.iter().filter_map(|request| match request {
            SentRequest::RecoveryListing(id) | SentRequest::ZxidRead(id, _) => Some(*id),
            _ => None,
        }))
    }
}
