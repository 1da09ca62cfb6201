//! Splits a read into `multiRead` requests that the server accepts.
//!
//! Current servers return `BadArguments` above `zookeeper.multiRead.maxOps` (1,000 by default) or
//! `maxResponseBytes` (64 MiB). A client can't query either setting, so the limit is learned from rejections.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use zookeeper_client::Error;

use super::{Query, ReadResult};

const INITIAL_MAX_OPS: usize = 512;
/// A server closes the connection on a request over 1 MiB.
const MAX_PATH_BYTES: usize = 128 << 10;

/// Holds one session's limit on the operations in a `multiRead`. Clones share it.
#[derive(Clone)]
pub struct MultiReadSplitter {
    max_ops: Arc<AtomicUsize>,
}

impl Default for MultiReadSplitter {
    fn default() -> Self {
        Self { max_ops: Arc::new(AtomicUsize::new(INITIAL_MAX_OPS)) }
    }
}

impl MultiReadSplitter {
    /// Returns a result for each of `queries`, in order. Calls `send_chunk` for every chunk before it returns,
    /// and again for the parts of a rejected chunk, which therefore execute after requests that were sent later.
    pub fn read_chunks<S, F>(
        &self,
        queries: Vec<Query>,
        send_chunk: S,
    ) -> impl Future<Output = Result<Vec<ReadResult>, Error>> + use<S, F>
    where
        S: Fn(&[Query]) -> F,
        F: Future<Output = Result<Vec<ReadResult>, Error>>,
    {
        let splitter = self.clone();
        let mut pending = VecDeque::new();
        splitter.send_range(&queries, 0..queries.len(), &send_chunk, &mut pending);
        async move {
            let mut results = vec![ReadResult::Missing; queries.len()];
            while let Some((range, response)) = pending.pop_front() {
                match response.await {
                    Ok(chunk) if chunk.len() == range.len() => _ = results.splice(range, chunk),
                    Ok(chunk) => {
                        let message = format!("{} results for {} operations", chunk.len(), range.len());
                        return Err(Error::UnexpectedError(message));
                    }
                    Err(Error::BadArguments(_)) if range.len() > 1 => {
                        splitter.lower_limit(range.len() / 2);
                        splitter.send_range(&queries, range, &send_chunk, &mut pending);
                    }
                    Err(error) => return Err(error),
                }
            }
            Ok(results)
        }
    }

    fn send_range<F>(
        &self,
        queries: &[Query],
        mut remaining: Range<usize>,
        send_chunk: &impl Fn(&[Query]) -> F,
        pending: &mut VecDeque<(Range<usize>, F)>,
    ) {
        let max_ops = self.max_ops.load(Relaxed);
        while !remaining.is_empty() {
            let mut path_bytes = 0;
            let chunk = queries[remaining.clone()].iter().take(max_ops).take_while(|query| {
                let has_capacity = path_bytes < MAX_PATH_BYTES;
                path_bytes += query.path().len();
                has_capacity
            });
            let range = remaining.start..remaining.start + chunk.count();
            remaining.start = range.end;
            pending.push_back((range.clone(), send_chunk(&queries[range])));
        }
    }

    fn lower_limit(&self, max_ops: usize) {
        if self.max_ops.fetch_min(max_ops, Relaxed) > max_ops {
            tracing::info!(max_ops, "ZooKeeper rejected a multiRead as too large; sending smaller ones");
        }
    }
}
