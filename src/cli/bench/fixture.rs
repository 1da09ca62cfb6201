//! Creates a run's items before it starts, and verifies and deletes them afterwards.

use std::rc::Rc;

use super::{
    client::RpcClient,
    driver::{CALL_TIMEOUT, LOCK_WAIT, with_timeout},
    expected_stock::{ExpectedStock, INITIAL_STOCK},
    failure::Failure,
};
use crate::proto::{
    BatchStockRequest, DeleteStockRequest, GetStockRequest, SetBuyerLimitRequest, SetStockRequest,
    StockOperation, stock_operation::Operation, stock_result::Result as OperationResult,
};

/// Small enough that the item locks of one batch fit in one ZooKeeper session with the longest names.
const ITEMS_PER_CALL: usize = 200;

pub struct StockFixture {
    pub client: RpcClient,
    pub expected_stock: Rc<ExpectedStock>,
}

impl StockFixture {
    /// Creates the items. Fails if one already exists.
    pub async fn create(&mut self) -> Result<(), Failure> {
        let quantity = self.expected_stock.initial;
        let set =
            |stock_id| SetStockRequest { stock_id, quantity, wait: Some(LOCK_WAIT), ..Default::default() };
        self.apply_to_all_items(|id| Operation::Set(set(id))).await.map(drop)
    }

    /// Sets a buyer limit that no buyer reaches, so that the sidecar counts each buyer's purchases.
    pub async fn set_buyer_limits(&mut self) -> Result<(), Failure> {
        let limit = |stock_id| SetBuyerLimitRequest { stock_id, limit: INITIAL_STOCK, ..Default::default() };
        self.apply_to_all_items(|id| Operation::SetBuyerLimit(limit(id))).await.map(drop)
    }

    /// Compares each counter with its expected range.
    pub async fn verify(&mut self) -> Result<(), Failure> {
        let results =
            self.apply_to_all_items(|stock_id| Operation::Get(GetStockRequest { stock_id })).await?;
        results.iter().enumerate().try_for_each(|(item, result)| match result {
            OperationResult::Get(response) => self.expected_stock.verify(item, response.remaining()),
            _ => Err(Failure::Check("a Get operation in BatchStock returned another result type".into())),
        })
    }

    pub async fn delete(&mut self) -> Result<(), Failure> {
        let delete = |stock_id| DeleteStockRequest { stock_id, wait: Some(LOCK_WAIT), ..Default::default() };
        self.apply_to_all_items(|id| Operation::Delete(delete(id))).await.map(drop)
    }

    async fn apply_to_all_items(
        &mut self,
        operation: impl Fn(String) -> Operation,
    ) -> Result<Vec<OperationResult>, Failure> {
        let names = &self.expected_stock.names;
        let mut results = Vec::new();
        for first in (0..names.count()).step_by(ITEMS_PER_CALL) {
            let items = (first..names.count()).take(ITEMS_PER_CALL);
            let operations = items.map(|item| operation(names.get_name(item)));
            results.extend(with_timeout(CALL_TIMEOUT, send_batch(&mut self.client, operations)).await?);
        }
        Ok(results)
    }
}

/// Sends one `BatchStock`. Fails if any operation is rejected.
pub async fn send_batch(
    client: &mut RpcClient,
    operations: impl Iterator<Item = Operation>,
) -> Result<Vec<OperationResult>, Failure> {
    let operations: Vec<_> =
        operations.map(|operation| StockOperation { operation: Some(operation) }).collect();
    let operation_count = operations.len();
    let results = client.call(&BatchStockRequest { operations }).await?.results;
    let results = results.into_iter().filter_map(|result| result.result).map(|result| match result {
        OperationResult::Refusal(error) => Err(Failure::Call(format!("{}: {}", error.reason, error.message))),
        result => Ok(result),
    });
    let results = results.collect::<Result<Vec<_>, _>>()?;
    Failure::ensure(
        results.len() == operation_count,
        format_args!("BatchStock with {operation_count} operations returned {} results", results.len()),
    )?;
    Ok(results)
}
