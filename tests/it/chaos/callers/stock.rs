//! Stock operations on the durable Redis.

use std::time::Duration;

use lockusher::{
    model::Reason,
    proto::{
        DecrStockRequest, GetStockRequest, SetBuyerLimitRequest, SetStockRequest, stock_operation::Operation,
        stock_result::Result as StockResponse,
    },
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{sleep, timeout};

use super::{
    caller::{Caller, create_probe_callers, is_retryable},
    orders::RetryResult,
};
use crate::{
    chaos::{
        history::{Item, ItemState, OrderKind, Outcome},
        random::random_millis,
        run::ChaosRun,
    },
    support::{TEST_TIMEOUT, wait_until},
};

/// Each item, its lock and its initial count. The last two sell out repeatedly.
pub const ITEMS: [(Item, &str, i64); 5] = [
    (HIGH_STOCK_ITEM, "stock:rice", 1_000_000_000),
    ("盐", "stock:盐", 1_000_000_000),
    (LIMITED_ITEM, "stock:fuel", 1_000_000_000),
    ("saffron", "stock:saffron", 20),
    ("truffle", "stock:truffle", 20),
];
pub(super) const HIGH_STOCK_ITEM: Item = "rice";
const LIMITED_ITEM: Item = "fuel";
const BUYER_LIMIT: i64 = 5;

/// Creates the items, and returns the key of their log.
pub async fn create_items(run: &ChaosRun) -> String {
    let mut caller = create_probe_callers(run).next().expect("there is a sidecar");
    for (item, _, quantity) in ITEMS {
        let order = caller.create_order(OrderKind::Adjustment, &[(item, quantity)]);
        let (stock_id, request_id) = (item.into(), order.to_string());
        let set = Operation::Set(SetStockRequest { stock_id, quantity, request_id, ..Default::default() });
        assert!(caller.apply_order(order, &set).await, "{item} could not be created");
    }
    let limit =
        SetBuyerLimitRequest { stock_id: LIMITED_ITEM.into(), limit: BUYER_LIMIT, ..Default::default() };
    caller.send_with_retries(0, &Operation::SetBuyerLimit(limit)).await.result.unwrap();
    match caller.send_with_retries(0, &build_get_operation(HIGH_STOCK_ITEM)).await.result {
        Ok(StockResponse::Get(response)) => response.log_key,
        other => panic!("GetStock returned {other:?}"),
    }
}

/// Records the items' final state, after the unconfirmed reservations have expired.
pub async fn record_final_items(run: &ChaosRun) {
    let mut caller = create_probe_callers(run).next().expect("there is a sidecar");
    let expected_reserved: i64 =
        (run.borrow_history().orders.iter().filter(|order| order.outcome == Outcome::Reserved))
            .flat_map(|order| order.lines.iter().map(|line| -line.change))
            .sum();
    let expiry = wait_until("reservations to expire", async || {
        let mut final_items = Vec::new();
        for (item, ..) in ITEMS {
            let Ok(StockResponse::Get(response)) =
                caller.send_with_retries(0, &build_get_operation(item)).await.result
            else {
                return false;
            };
            let buyer_limit = (item == LIMITED_ITEM).then_some(BUYER_LIMIT);
            final_items.push(ItemState {
                item,
                remaining: response.remaining(),
                reserved: response.reserved(),
                buyer_limit,
            });
        }
        let reserved: i64 = final_items.iter().map(|state| state.reserved).sum();
        run.borrow_history().final_items = final_items;
        reserved <= expected_reserved
    });
    // On a timeout, the conservation check reports the units that are still reserved.
    let _ = timeout(TEST_TIMEOUT / 2, expiry).await;
}

fn build_get_operation(item: Item) -> Operation {
    Operation::Get(GetStockRequest { stock_id: item.into() })
}

impl Caller<'_> {
    pub async fn run_stock_operation(&mut self) {
        match self.rng.random_range(0..23) {
            0..10 => self.run_sale().await,
            10..15 => self.run_reservation().await,
            15 => self.run_restock().await,
            16 => self.run_batch_sale().await,
            17 => self.race_sale_with_refund().await,
            18..20 => self.run_changed_order().await,
            20 => self.run_write_off().await,
            _ => self.run_sale_without_request_id().await,
        }
    }

    /// Creates an order for one item or a cart.
    pub(super) fn create_random_order(&mut self, kind: OrderKind) -> usize {
        let count = self.choose(&[1, 1, 1, 2, 3]);
        let items = ITEMS.sample(&mut self.rng, count);
        let lines = Vec::from_iter(items.map(|&(item, ..)| (item, -self.rng.random_range(1..4))));
        self.create_order(kind, &lines)
    }

    pub(super) async fn apply_order(&mut self, order: usize, operation: &Operation) -> bool {
        let retry_result = self.send_with_retries(self.home_sidecar, operation).await;
        self.record_result(order, retry_result).await
    }

    async fn run_sale(&mut self) {
        let order = self.create_random_order(OrderKind::Sale);
        let sale = self.build_apply_operation(order);
        if !self.apply_order(order, &sale).await {
            return;
        }
        let is_cart = self.run.borrow_history().orders[order].lines.len() > 1;
        self.run.count_operation(if is_cart { "stock: cart" } else { "stock: sale" });
        let refunded = self.sample_one_in(5);
        if refunded {
            let refund = self.build_refund(order);
            self.revert_order(order, &refund).await;
            self.run.count_operation("stock: refund");
        }
        if self.sample_one_in(4) {
            let sidecar = self.choose_sidecar();
            match self.send_with_retries(sidecar, &sale).await.result {
                Ok(response) if !refunded && self.record_remaining(order, response.clone()) => {
                    self.run.count_operation("stock: replay")
                }
                Err(Some(Reason::SaleCancelled)) if refunded => {}
                other => self.run.record_invalid_response(format!(
                    "order {order} (refunded: {refunded}), on a retry: {other:?}"
                )),
            }
        }
    }

    async fn race_sale_with_refund(&mut self) {
        let order = self.create_random_order(OrderKind::Sale);
        let (sale, refund) = (self.build_apply_operation(order), self.build_refund(order));
        let mut other = Caller { rng: StdRng::from_rng(&mut self.rng), ..*self };
        let (sold, ()) = tokio::join!(self.send(self.home_sidecar, sale), other.revert_order(order, &refund));
        if let Ok(response) = sold {
            self.record_remaining(order, response);
            self.set_outcome(order, Outcome::Reverted);
        }
        self.run.count_operation("stock: refund racing its sale");
    }

    /// The sidecar's internal retries must apply once too. `buyer` identifies the order in the log.
    async fn run_sale_without_request_id(&mut self) {
        let order = self.create_order(OrderKind::Sale, &[(HIGH_STOCK_ITEM, -1)]);
        let (stock_id, buyer) = (HIGH_STOCK_ITEM.into(), order.to_string());
        let sale = DecrStockRequest { stock_id, quantity: 1, buyer, ..Default::default() };
        match self.send(self.home_sidecar, Operation::Decr(sale)).await {
            Ok(response) => {
                self.record_remaining(order, response);
                self.set_outcome(order, Outcome::Applied);
                self.run.count_operation("stock: sale with no request id");
            }
            Err(None | Some(Reason::OutcomeUnknown)) => {}
            Err(Some(_)) => self.set_outcome(order, Outcome::Rejected),
        }
    }

    async fn run_batch_sale(&mut self) {
        let orders = Vec::from_iter(
            (0..self.rng.random_range(2..8)).map(|_| self.create_random_order(OrderKind::Sale)),
        );
        let sales = Vec::from_iter(orders.iter().map(|&order| self.build_apply_operation(order)));
        let results = self.send_batch(&sales).await;
        for ((order, sale), result) in orders.into_iter().zip(sales).zip(results) {
            let retry_result = match result {
                Err(reason) if is_retryable(reason) => {
                    let sidecar = self.choose_sidecar();
                    RetryResult { may_have_applied: true, ..self.send_with_retries(sidecar, &sale).await }
                }
                result => RetryResult { result, may_have_applied: false },
            };
            self.record_result(order, retry_result).await;
        }
    }

    async fn run_restock(&mut self) {
        let line = (self.choose(&ITEMS[2..]).0, self.rng.random_range(1..30));
        let order = self.create_order(OrderKind::Adjustment, &[line]);
        if self.apply_order(order, &self.build_apply_operation(order)).await {
            self.run.count_operation("stock: restock");
        }
    }

    async fn run_reservation(&mut self) {
        let order = self.create_random_order(OrderKind::Reservation);
        let outlasts_run = self.sample_one_in(50);
        let ttl = match outlasts_run {
            true => Duration::from_secs(30 * 24 * 60 * 60),
            false => random_millis(&mut self.rng, 50..400),
        };
        if !self.apply_order(order, &self.build_reservation(order, ttl)).await {
            return;
        }
        self.run.count_operation("stock: reservation");
        match self.rng.random_range(0..6) {
            _ if outlasts_run => self.set_outcome(order, Outcome::Reserved),
            0..2 => self.set_outcome(order, Outcome::Reverted),
            2 => {
                let cancellation = self.build_cancellation(order);
                self.revert_order(order, &cancellation).await;
                self.run.count_operation("stock: cancellation");
            }
            3 => {
                // The confirmation races with the expiry.
                sleep(ttl - random_millis(&mut self.rng, 0..20)).await;
                self.confirm_order(order).await;
            }
            _ => self.confirm_order(order).await,
        }
    }

    async fn confirm_order(&mut self, order: usize) {
        let (sidecar, confirmation) = (self.choose_sidecar(), self.build_confirmation(order));
        match self.send_with_retries(sidecar, &confirmation).await.result {
            Ok(_) => self.run.count_operation("stock: confirmation"),
            Err(Some(Reason::SaleCancelled)) => self.set_outcome(order, Outcome::Reverted),
            Err(reason) => {
                self.run.record_invalid_response(format!("confirming order {order} failed with {reason:?}"))
            }
        }
    }

    /// Reads and then writes an item under its lock. No sale or expiry may apply in between.
    pub async fn recount_item(&mut self) {
        let (item, lock, _) = self.choose(&ITEMS);
        let Some(grant) = self.acquire_exclusive(&[lock], 3000).await else { return };
        let read_at = self.run.now();
        if let Ok(StockResponse::Get(response)) =
            self.send(self.home_sidecar, build_get_operation(item)).await
        {
            self.sleep_random(0..150).await;
            let change = self.rng.random_range(-2..4).max(-response.remaining());
            let order = self.create_order(OrderKind::Adjustment, &[(item, change)]);
            let set = SetStockRequest {
                stock_id: item.into(),
                quantity: response.remaining() + change,
                expected: response.remaining,
                request_id: order.to_string(),
                lease_id: grant.lease.lease_id.clone(),
                ..Default::default()
            };
            match self.send(self.home_sidecar, Operation::Set(set)).await {
                Ok(response) => {
                    self.record_remaining(order, response);
                    self.set_outcome(order, Outcome::Applied);
                    self.run.count_operation("stock: recount");
                }
                Err(Some(Reason::StockChanged)) => {
                    self.set_outcome(order, Outcome::Rejected);
                    if self.run.now() < grant.ends_at {
                        self.run.borrow_history().recount_conflicts.push((item, read_at, self.run.now()));
                    }
                }
                Err(_) => {}
            }
        }
        self.release(grant).await;
    }

    pub async fn probe_sales(mut self) {
        let order = self.create_order(OrderKind::Sale, &[(HIGH_STOCK_ITEM, -1)]);
        loop {
            match self.send(self.home_sidecar, self.build_apply_operation(order)).await {
                Ok(response) => {
                    self.record_remaining(order, response);
                    return self.set_outcome(order, Outcome::Applied);
                }
                Err(_) => self.sleep_random(20..40).await,
            }
        }
    }
}
