//! The requests for one order. Each is retried through any sidecar until it has a definite result.

use std::{collections::HashMap, time::Duration};

use lockusher::{
    model::Reason,
    proto::{
        BatchStockRequest, CancelReservationRequest, ConfirmReservationRequest, DecrStockRequest,
        IncrStockRequest, RefundOutcome, RefundStockRequest, ReserveStockRequest, StockLine, StockOperation,
        stock_operation::Operation, stock_result::Result as StockResponse,
        stock_service_client::StockServiceClient,
    },
};
use tokio::time::timeout;
use tonic::transport::Channel;

use super::caller::{CALL_TIMEOUT, CallResult, Caller, is_retryable};
use crate::{
    chaos::{
        deployment::REQUEST_ID_TTL,
        history::{Item, Order, OrderKind, OrderLine, Outcome},
    },
    support::millis,
};

/// The buyer changes with the order index, so that some buyers are at their limit and some are not.
const ORDERS_PER_BUYER: usize = 40;

/// The result of a request's last attempt.
pub(super) struct RetryResult {
    pub result: CallResult<StockResponse>,
    /// Whether an earlier attempt may have applied, or may still apply.
    pub may_have_applied: bool,
}

impl Caller<'_> {
    /// Adds an order to the history, and returns its index.
    pub fn create_order(&self, kind: OrderKind, lines: &[(Item, i64)]) -> usize {
        let lines = lines.iter().map(|&(item, change)| OrderLine { item, change, remaining: None }).collect();
        let orders = &mut self.run.borrow_history().orders;
        let buyer = orders.len() / ORDERS_PER_BUYER;
        orders.push(Order { kind, lines, buyer, created_at: self.run.now(), outcome: Outcome::Unknown });
        orders.len() - 1
    }

    pub fn set_outcome(&self, order: usize, outcome: Outcome) {
        self.run.borrow_history().orders[order].outcome = outcome;
    }

    /// Builds the request that applies a sale or a restock.
    pub fn build_apply_operation(&self, order: usize) -> Operation {
        let Order { kind, lines, buyer, .. } = &self.run.borrow_history().orders[order];
        let (request_id, wait) = (order.to_string(), millis(2000));
        let (stock_id, quantity) = (lines[0].item.to_owned(), lines[0].change.abs());
        if *kind == OrderKind::Adjustment {
            return Operation::Incr(IncrStockRequest {
                stock_id,
                quantity,
                request_id,
                wait,
                ..Default::default()
            });
        }
        let sale = DecrStockRequest { request_id, wait, buyer: buyer.to_string(), ..Default::default() };
        let line = |line: &OrderLine| StockLine { stock_id: line.item.into(), quantity: -line.change };
        Operation::Decr(match lines.len() {
            1 => DecrStockRequest { stock_id, quantity, ..sale },
            _ => DecrStockRequest { items: lines.iter().map(line).collect(), ..sale },
        })
    }

    pub fn build_reservation(&self, order: usize, ttl: Duration) -> Operation {
        let Operation::Decr(sale) = self.build_apply_operation(order) else {
            panic!("a restock can't be reserved")
        };
        let DecrStockRequest { stock_id, quantity, request_id, wait, lease_id, buyer, items } = sale;
        let ttl = ttl.try_into().ok();
        Operation::Reserve(ReserveStockRequest {
            stock_id,
            quantity,
            request_id,
            wait,
            lease_id,
            buyer,
            items,
            ttl,
        })
    }

    /// Returns a random item of the order, and its request id.
    fn choose_reference(&mut self, order: usize) -> (String, String) {
        let items =
            Vec::from_iter(self.run.borrow_history().orders[order].lines.iter().map(|line| line.item));
        (self.choose(&items).into(), order.to_string())
    }

    pub fn build_refund(&mut self, order: usize) -> Operation {
        let (stock_id, request_id) = self.choose_reference(order);
        Operation::Refund(RefundStockRequest { stock_id, request_id, ..Default::default() })
    }

    pub fn build_cancellation(&mut self, order: usize) -> Operation {
        let (stock_id, request_id) = self.choose_reference(order);
        Operation::Cancel(CancelReservationRequest { stock_id, request_id, ..Default::default() })
    }

    pub fn build_confirmation(&mut self, order: usize) -> Operation {
        let (stock_id, request_id) = self.choose_reference(order);
        Operation::Confirm(ConfirmReservationRequest { stock_id, request_id, ..Default::default() })
    }

    pub fn get_stock_client(&self, sidecar: usize) -> StockServiceClient<Channel> {
        StockServiceClient::new(self.get_sidecar(sidecar).channel.clone())
    }

    /// Sends `operation` once, through its own RPC.
    pub async fn send(&self, sidecar: usize, operation: Operation) -> CallResult<StockResponse> {
        let stock = &mut self.get_stock_client(sidecar);
        match operation {
            Operation::Decr(request) => {
                self.await_response(stock.decr_stock(request)).await.map(StockResponse::Decr)
            }
            Operation::Incr(request) => {
                self.await_response(stock.incr_stock(request)).await.map(StockResponse::Incr)
            }
            Operation::Set(request) => {
                self.await_response(stock.set_stock(request)).await.map(StockResponse::Set)
            }
            Operation::Get(request) => {
                self.await_response(stock.get_stock(request)).await.map(StockResponse::Get)
            }
            Operation::Refund(request) => {
                self.await_response(stock.refund_stock(request)).await.map(StockResponse::Refund)
            }
            Operation::Reserve(request) => {
                self.await_response(stock.reserve_stock(request)).await.map(StockResponse::Reserve)
            }
            Operation::Confirm(request) => {
                self.await_response(stock.confirm_reservation(request)).await.map(StockResponse::Confirm)
            }
            Operation::Cancel(request) => {
                self.await_response(stock.cancel_reservation(request)).await.map(StockResponse::Cancel)
            }
            Operation::Update(request) => {
                self.await_response(stock.update_reservation(request)).await.map(StockResponse::Update)
            }
            Operation::Adjust(request) => {
                self.await_response(stock.adjust_stock(request)).await.map(StockResponse::Adjust)
            }
            Operation::SetBuyerLimit(request) => {
                self.await_response(stock.set_buyer_limit(request)).await.map(StockResponse::SetBuyerLimit)
            }
            other => panic!("no caller sends {other:?}"),
        }
    }

    /// Sends `operations` once, in one `BatchStock` call.
    pub async fn send_batch(&self, operations: &[Operation]) -> Vec<CallResult<StockResponse>> {
        let to_stock_operation =
            |operation: &Operation| StockOperation { operation: Some(operation.clone()) };
        let batch = BatchStockRequest { operations: operations.iter().map(to_stock_operation).collect() };
        let Ok(results) =
            self.await_response(self.get_stock_client(self.home_sidecar).batch_stock(batch)).await
        else {
            return vec![Err(None); operations.len()];
        };
        self.run.count_operation("stock: batch");
        assert_eq!(results.results.len(), operations.len(), "a batch has one result for each operation");
        let to_call_result = |result| match result {
            StockResponse::Refusal(error) => Err(Some(error.reason.parse().expect("a known reason"))),
            response => Ok(response),
        };
        results
            .results
            .into_iter()
            .map(|result| to_call_result(result.result.expect("the result is set")))
            .collect()
    }

    pub async fn send_with_retries(&mut self, mut sidecar: usize, operation: &Operation) -> RetryResult {
        // After the deadline the request id could expire, and the request would correctly apply again.
        let deadline = self.run.now() + REQUEST_ID_TTL / 2;
        let mut may_have_applied = false;
        while self.run.now() < deadline {
            // With the short timeout, the retry races with the previous attempt.
            let call_timeout = if self.sample_one_in(3) { Duration::from_millis(400) } else { CALL_TIMEOUT };
            match timeout(call_timeout, self.send(sidecar, operation.clone())).await.unwrap_or(Err(None)) {
                Err(reason) if is_retryable(reason) => may_have_applied = true,
                result => return RetryResult { result, may_have_applied },
            }
            self.run.count_operation("stock: retry");
            sidecar = self.choose_sidecar();
            self.sleep_random(20..200).await;
        }
        self.run.record_invalid_response(format!("no sidecar returned a definite result for {operation:?}"));
        RetryResult { result: Err(None), may_have_applied }
    }

    /// Records the result of the request that applies an order. Returns whether the order applied.
    pub async fn record_result(&mut self, order: usize, retry_result: RetryResult) -> bool {
        match retry_result.result {
            Ok(response) => {
                if self.record_remaining(order, response) && !retry_result.may_have_applied {
                    self.run.record_invalid_response(format!(
                        "the first attempt at order {order} returned a replay"
                    ));
                }
                self.set_outcome(order, Outcome::Applied);
                return true;
            }
            Err(Some(Reason::InsufficientStock)) => self.run.count_operation("stock: sold out"),
            Err(Some(Reason::BuyerLimitReached)) => self.run.count_operation("stock: buyer at the limit"),
            // A reservation can expire between two attempts.
            Err(Some(Reason::SaleCancelled)) if retry_result.may_have_applied => {}
            Err(reason) => {
                self.run.record_invalid_response(format!("order {order} was rejected with {reason:?}"))
            }
        }
        if retry_result.may_have_applied {
            // An error covers only its own attempt. A refund prevents a delayed attempt from applying.
            let refund = self.build_refund(order);
            self.revert_order(order, &refund).await;
        } else {
            self.set_outcome(order, Outcome::Rejected);
        }
        false
    }

    /// Records the `remaining` of each line, and returns whether the response was a replay.
    pub fn record_remaining(&self, order: usize, response: StockResponse) -> bool {
        let (remaining, by_item, replayed) = match response {
            StockResponse::Decr(response) => {
                (response.remaining, response.remaining_by_item, response.replayed)
            }
            StockResponse::Reserve(response) => {
                (response.remaining, response.remaining_by_item, response.replayed)
            }
            StockResponse::Incr(response) => (response.remaining, HashMap::new(), response.replayed),
            StockResponse::Adjust(response) => (response.remaining, HashMap::new(), response.replayed),
            StockResponse::Set(response) => (response.remaining, HashMap::new(), response.replayed),
            other => panic!("order {order} returned {other:?}"),
        };
        let mut differs = false;
        for line in &mut self.run.borrow_history().orders[order].lines {
            let line_remaining = remaining.unwrap_or_else(|| by_item[line.item]);
            differs |= *line.remaining.get_or_insert(line_remaining) != line_remaining;
        }
        if differs {
            self.run.record_invalid_response(format!(
                "the replay of order {order} differs from its first response"
            ));
        }
        replayed
    }

    /// Sends a refund or a cancellation.
    pub async fn revert_order(&mut self, order: usize, operation: &Operation) {
        let sidecar = self.choose_sidecar();
        let outcome = match self.send_with_retries(sidecar, operation).await.result {
            Ok(StockResponse::Refund(response)) => response.outcome(),
            Ok(StockResponse::Cancel(response)) => response.outcome(),
            other => return self.run.record_invalid_response(format!("{operation:?} returned {other:?}")),
        };
        let acknowledged = self.run.borrow_history().orders[order].outcome == Outcome::Applied;
        if acknowledged && outcome == RefundOutcome::NoSuchSale {
            self.run.record_invalid_response(format!(
                "order {order} was acknowledged, but its refund found no such sale"
            ));
        }
        self.set_outcome(
            order,
            if acknowledged || outcome == RefundOutcome::Restored {
                Outcome::Reverted
            } else {
                Outcome::RejectedOrReverted
            },
        );
    }
}
