//! Orders that change after they are reserved, and write-offs.

use std::{collections::BTreeMap, time::Duration};

use lockusher::proto::{
    AdjustStockRequest, ConfirmReservationRequest, RefundStockRequest, StockLine, UpdateReservationRequest,
    stock_operation::Operation, stock_result::Result as StockResponse,
};
use rand::RngExt;

use super::{caller::Caller, stock::HIGH_STOCK_ITEM};
use crate::chaos::history::{Item, LogOperation, OrderKind, OrderLine};

type Quantities = BTreeMap<Item, i64>;

fn build_lines(quantities: &Quantities) -> Vec<StockLine> {
    quantities.iter().map(|(&item, &quantity)| StockLine { stock_id: item.into(), quantity }).collect()
}

impl Caller<'_> {
    pub async fn run_write_off(&mut self) {
        let order = self.create_order(OrderKind::Adjustment, &[(HIGH_STOCK_ITEM, -2)]);
        let (stock_id, request_id) = (HIGH_STOCK_ITEM.into(), order.to_string());
        let adjustment = AdjustStockRequest { stock_id, delta: -2, request_id, ..Default::default() };
        if self.apply_order(order, &Operation::Adjust(adjustment)).await {
            self.run.count_operation("stock: write-off");
        }
    }

    /// Updates a reservation twice, repeats the first update, confirms part and refunds part. Only an item that
    /// can't sell out grows, so each call must succeed.
    pub async fn run_changed_order(&mut self) {
        let order = self.create_random_order(OrderKind::Reservation);
        if !self.apply_order(order, &self.build_reservation(order, Duration::from_hours(24))).await {
            return;
        }
        let lines = self.run.borrow_history().orders[order].lines.clone();
        let (mut quantities, mut updates) =
            (Quantities::from_iter(lines.iter().map(|line| (line.item, -line.change))), Vec::new());
        if !quantities.contains_key(HIGH_STOCK_ITEM) {
            let line = OrderLine { item: HIGH_STOCK_ITEM, change: 0, remaining: None };
            self.run.borrow_history().orders[order].lines.push(line);
        }
        let (stock_id, request_id) = (String::from(HIGH_STOCK_ITEM), order.to_string());
        for (update_id, named_item, quantity) in [("first", lines[0].item, 6), ("second", HIGH_STOCK_ITEM, 4)]
        {
            quantities = self.plan_change(order, LogOperation::Update, &quantities, quantity);
            let (items, update_id, request_id) =
                (build_lines(&quantities), update_id.into(), request_id.clone());
            let update = UpdateReservationRequest { request_id, items, update_id, ..Default::default() };
            self.send_change(Operation::Update(UpdateReservationRequest {
                stock_id: named_item.into(),
                ..update.clone()
            }))
            .await;
            updates.push(UpdateReservationRequest { stock_id: stock_id.clone(), ..update });
        }
        match self.send_change(Operation::Update(updates.swap_remove(0))).await {
            Some(StockResponse::Update(response)) if response.replayed => {}
            other => self
                .run
                .record_invalid_response(format!("a repeated update of order {order} returned {other:?}")),
        }

        let items = build_lines(&self.plan_change(order, LogOperation::Confirm, &quantities, 3));
        let confirmation = ConfirmReservationRequest {
            stock_id: stock_id.clone(),
            request_id: request_id.clone(),
            items,
            ..Default::default()
        };
        self.send_change(Operation::Confirm(confirmation)).await;

        self.expect_log_entry(order, HIGH_STOCK_ITEM, LogOperation::Revert, 1);
        let (items, refund_id) = (build_lines(&[(HIGH_STOCK_ITEM, 1)].into()), "return".into());
        self.send_change(Operation::Refund(RefundStockRequest {
            stock_id,
            request_id,
            items,
            refund_id,
            ..Default::default()
        }))
        .await;
        self.run.count_operation("stock: update, partial confirmation and partial refund");
    }

    /// Returns the order's next quantities, and records their log entries. The other items shrink at random.
    fn plan_change(
        &mut self,
        order: usize,
        operation: LogOperation,
        current: &Quantities,
        high_stock_quantity: i64,
    ) -> Quantities {
        let mut next = Quantities::from_iter(
            current.iter().map(|(&item, &quantity)| (item, self.rng.random_range(0..=quantity))),
        );
        next.insert(HIGH_STOCK_ITEM, high_stock_quantity);
        for (item, quantity) in &next {
            self.expect_log_entry(order, item, operation, current.get(item).unwrap_or(&0) - quantity);
        }
        next.retain(|_, quantity| *quantity > 0);
        next
    }

    fn expect_log_entry(&self, order: usize, item: Item, operation: LogOperation, change: i64) {
        self.run.borrow_history().order_changes.entry((order, item)).or_default().push((operation, change));
    }

    async fn send_change(&mut self, operation: Operation) -> Option<StockResponse> {
        let sidecar = self.choose_sidecar();
        let result = self.send_with_retries(sidecar, &operation).await.result;
        result
            .inspect_err(|reason| {
                self.run.record_invalid_response(format!("{operation:?} failed with {reason:?}"))
            })
            .ok()
    }
}
