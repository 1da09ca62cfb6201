//! Concurrent `ListStock` calls for one page share a read.

use std::sync::Arc;

use crate::{admission::ReadCoalescer, proto::ListStockResponse};

/// Further pages are queued, which bounds the memory of listings and their share of Redis's time.
const MAX_CONCURRENT_PAGES: usize = 2;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PageQuery {
    pub prefix: String,
    pub page_size: usize,
    pub primary: usize,
    pub cursor: u64,
}

pub(super) type PageReads = ReadCoalescer<PageQuery, ListStockResponse>;

pub(super) fn create_page_reads() -> Arc<PageReads> {
    ReadCoalescer::new(MAX_CONCURRENT_PAGES)
}
