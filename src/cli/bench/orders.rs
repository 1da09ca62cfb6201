//! The workloads that change an order after it is placed, or adjust an item.

use std::rc::Rc;

use super::{
    client::RpcClient,
    driver::Caller,
    expected_stock::ExpectedStock,
    failure::Failure,
    request_fields::{RESERVATION_TTL, generate_request_id},
    workload::Workload,
};
use crate::proto::{
    AdjustStockRequest, ConfirmReservationRequest, DecrStockRequest, ListReservationsRequest, RefundOutcome,
    RefundStockRequest, ReserveStockRequest, StockLine, UpdateReservationRequest,
};

/// The call that places an order is part of its first change's step, and is not counted.
const CHANGES_PER_ORDER: i64 = 20;

pub(super) struct OrderCaller {
    client: RpcClient,
    caller_index: usize,
    workload: Workload,
    expected_stock: Rc<ExpectedStock>,
    /// The order that the next step continues with.
    order: Option<Order>,
}

struct Order {
    item: usize,
    stock_id: String,
    request_id: String,
    quantity: i64,
}

impl Order {
    fn build_lines(&self, quantity: i64) -> Vec<StockLine> {
        vec![StockLine { stock_id: self.stock_id.clone(), quantity }]
    }
}

impl Caller for OrderCaller {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        let item = self.expected_stock.names.select_index(self.caller_index);
        if self.workload == Workload::Adjust {
            return self.write_off_unit(item).await.map(|()| 1);
        }
        let order = match self.order.take() {
            Some(order) => order,
            None => self.place_order(item).await?,
        };
        self.order = match self.workload {
            Workload::Update => self.increase_reservation(order).await?,
            Workload::PartialRefund => self.refund_unit(order).await?,
            Workload::PartialConfirm => self.confirm_unit(order).await.map(|()| None)?,
            _ => self.list_reservations(&order).await.map(|()| Some(order))?,
        };
        Ok(1)
    }
}

impl OrderCaller {
    pub const WORKLOADS: [Workload; 5] = [
        Workload::Update,
        Workload::PartialConfirm,
        Workload::PartialRefund,
        Workload::Adjust,
        Workload::ListReservations,
    ];

    pub fn new(
        client: RpcClient,
        caller_index: usize,
        workload: Workload,
        expected_stock: Rc<ExpectedStock>,
    ) -> Self {
        Self { client, caller_index, workload, expected_stock, order: None }
    }

    async fn place_order(&mut self, item: usize) -> Result<Order, Failure> {
        let (stock_id, request_id) = (self.expected_stock.names.get_name(item), generate_request_id());
        let quantity = match self.workload {
            Workload::PartialRefund => CHANGES_PER_ORDER,
            Workload::PartialConfirm => 2,
            _ => 1,
        };
        let order = Order { item, stock_id: stock_id.clone(), request_id: request_id.clone(), quantity };
        if self.workload == Workload::PartialRefund {
            let sale = DecrStockRequest { stock_id, quantity, request_id, ..Default::default() };
            self.expected_stock.track_write(&[item], -quantity, self.client.call(&sale)).await?;
        } else {
            let ttl = Some(RESERVATION_TTL);
            let reservation =
                ReserveStockRequest { stock_id, quantity, request_id, ttl, ..Default::default() };
            self.expected_stock.track_write(&[item], -quantity, self.client.call(&reservation)).await?;
        }
        Ok(order)
    }

    async fn increase_reservation(&mut self, mut order: Order) -> Result<Option<Order>, Failure> {
        order.quantity += 1;
        let update = UpdateReservationRequest {
            stock_id: order.stock_id.clone(),
            request_id: order.request_id.clone(),
            items: order.build_lines(order.quantity),
            ttl: Some(RESERVATION_TTL),
            update_id: generate_request_id(),
            ..Default::default()
        };
        self.expected_stock.track_write(&[order.item], -1, self.client.call(&update)).await?;
        Ok((order.quantity <= CHANGES_PER_ORDER).then_some(order))
    }

    async fn refund_unit(&mut self, mut order: Order) -> Result<Option<Order>, Failure> {
        order.quantity -= 1;
        let refund = RefundStockRequest {
            stock_id: order.stock_id.clone(),
            request_id: order.request_id.clone(),
            items: order.build_lines(1),
            refund_id: generate_request_id(),
            ..Default::default()
        };
        let outcome =
            self.expected_stock.track_write(&[order.item], 1, self.client.call(&refund)).await?.outcome();
        Failure::ensure(
            outcome == RefundOutcome::Restored,
            format_args!("the refund outcome is {outcome:?}, expected Restored"),
        )?;
        Ok((order.quantity > 0).then_some(order))
    }

    async fn confirm_unit(&mut self, order: Order) -> Result<(), Failure> {
        let (items, Order { item, stock_id, request_id, quantity }) = (order.build_lines(1), order);
        let confirmation = ConfirmReservationRequest { stock_id, request_id, items, ..Default::default() };
        self.expected_stock.track_write(&[item], quantity - 1, self.client.call(&confirmation)).await?;
        Ok(())
    }

    async fn list_reservations(&mut self, order: &Order) -> Result<(), Failure> {
        let request = ListReservationsRequest { stock_id: order.stock_id.clone(), ..Default::default() };
        let page = self.client.call(&request).await?;
        Failure::ensure(
            !page.reservations.is_empty(),
            "an item with an open reservation has an empty listing",
        )
    }

    async fn write_off_unit(&mut self, item: usize) -> Result<(), Failure> {
        let adjustment = AdjustStockRequest {
            stock_id: self.expected_stock.names.get_name(item),
            delta: -1,
            reason: "damaged".into(),
            request_id: generate_request_id(),
            ..Default::default()
        };
        self.expected_stock.track_write(&[item], -1, self.client.call(&adjustment)).await?;
        Ok(())
    }
}
