//! Lists items by scanning for their counters, so that those created with `redis-cli` are included.

use super::{
    batch::create_unavailable_error,
    handle::{AdmissionClass, Stock},
    job::JobClass,
    operation::{Action, Operation, StockResponse},
    page_reads::PageQuery,
    scan::scan_stock_ids,
};
use crate::{
    model::{Reason, RequestError},
    proto::{GetStockResponse, ListStockResponse, StockSummary},
};

/// Bounds the latency of a page whose prefix matches few keys.
const MAX_SCANS_PER_PAGE: usize = 100;

impl Stock {
    /// A page token is a primary's index and its `SCAN` cursor.
    pub async fn list(
        &self,
        prefix: &str,
        page_size: usize,
        token: &str,
    ) -> Result<ListStockResponse, RequestError> {
        let position =
            token.split_once('-').and_then(|(primary, cursor)| primary.parse().ok().zip(cursor.parse().ok()));
        let (primary, cursor) = position.or(token.is_empty().then_some((0, 0))).ok_or_else(|| {
            RequestError::invalid("page_token", "is not the next_page_token of an earlier page")
        })?;
        let (query, stock) = (PageQuery { prefix: prefix.into(), page_size, primary, cursor }, self.clone());
        self.page_reads.read(query, async move |query| stock.read_page(query).await).await
    }

    async fn read_page(&self, query: PageQuery) -> Result<ListStockResponse, RequestError> {
        let PageQuery { prefix, page_size, mut primary, mut cursor } = query;
        let (keys, slot_map) = (&self.redis.keys, self.redis.get_slot_map());
        let mut ids = Vec::new();
        for _ in 0..MAX_SCANS_PER_PAGE {
            let Some(node) = slot_map.primaries.get(primary).filter(|_| ids.len() < page_size) else { break };
            let node = node.as_ref().map_err(create_unavailable_error)?;
            let stock_ids;
            (cursor, stock_ids) = scan_stock_ids(node, keys, &prefix, cursor, page_size)
                .await
                .map_err(create_unavailable_error)?;
            ids.extend(stock_ids);
            primary += usize::from(cursor == 0);
        }
        ids.sort_unstable();
        ids.dedup();

        let reads = ids.iter().map(|id| Ok(Operation::for_item(Action::Get, id.clone()))).collect();
        let results = self.admit_and_run_all(reads, AdmissionClass::Listing, JobClass::Bulk, None).await?;
        let mut items = Vec::new();
        for (stock_id, result) in ids.into_iter().zip(results) {
            match result {
                Ok(StockResponse::Get(item)) => {
                    let GetStockResponse { remaining, reserved, buyer_limit, shortfall, .. } = item;
                    items.push(StockSummary {
                        stock_id,
                        remaining,
                        reserved,
                        buyer_limit,
                        shortfall,
                        corrupt: false,
                    });
                }
                Err(error) if error.reason == Reason::StockCorrupt => {
                    items.push(StockSummary { stock_id, corrupt: true, ..Default::default() });
                }
                Err(error) if error.reason != Reason::UnknownStock => return Err(error),
                // Deleted since the scan.
                _ => {}
            }
        }
        let next_page_token =
            if primary < slot_map.primaries.len() { format!("{primary}-{cursor}") } else { String::new() };
        Ok(ListStockResponse { items, next_page_token })
    }
}
