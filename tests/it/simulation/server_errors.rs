//! The model's server errors: the `multiRead` limit, and requests that fail on a working connection.

use std::future::ready;

use futures_util::FutureExt;
use lockusher::zookeeper::{ErrorKind, MultiReadSplitter, Query, ReadResult, Request, ZooKeeperError};
use zookeeper_client::Error;

use super::{
    Coverage,
    tree::{SessionId, Tree},
    world::World,
};

/// Runs the session's real `splitter` against a server that rejects a `multiRead` of more than `max_ops`.
pub fn read_with_limit(
    tree: &Tree,
    splitter: &MultiReadSplitter,
    queries: &[Query],
    max_ops: usize,
) -> Vec<ReadResult> {
    let results = splitter.read_chunks(queries.to_vec(), |chunk| {
        ready(if chunk.len() > max_ops {
            Err(Error::BadArguments(&"server error"))
        } else {
            Ok(chunk.iter().map(|query| tree.read(query)).collect())
        })
    });
    results.now_or_never().unwrap().expect("a read over the limit is split")
}

impl World<'_> {
    pub fn inject_server_error(
        &mut self,
        sidecar: usize,
        session: SessionId,
        request: &Request,
    ) -> Option<ZooKeeperError> {
        let is_failing = self.sidecars[sidecar].connection.errors_until.is_some_and(|until| self.now < until);
        if !is_failing || !self.is_injecting_faults() || self.rng.one_in(2) {
            return None;
        }
        self.record_coverage(Coverage::ServerError);
        let kind = self.rng.pick(&[ErrorKind::Rejected, ErrorKind::OutcomeUnknown]);
        if let (Request::Write(ops), ErrorKind::OutcomeUnknown) = (request, kind)
            && self.rng.one_in(2)
        {
            let first_index = self.created_nodes.len();
            self.commit(session, ops);
            self.created_nodes[first_index..]
                .iter_mut()
                .for_each(|created_node| created_node.is_outcome_unknown = true);
        }
        Some(ZooKeeperError::new(kind, "injected error"))
    }
}
