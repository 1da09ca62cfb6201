//! The stock workloads.

use std::{collections::HashSet, rc::Rc};

use tonic::Code;

use super::{
    client::RpcClient,
    driver::{Caller, RunControl, run_callers},
    expected_stock::ExpectedStock,
    failure::Failure,
    fixture::send_batch,
    orders::OrderCaller,
    report::Report,
    request_fields::{RESERVATION_TTL, generate_request_id},
    workload::{Workload, WorkloadSpec},
};
use crate::proto::{
    CancelReservationRequest, ConfirmReservationRequest, DecrStockRequest, DeleteStockRequest,
    GetStockRequest, IncrStockRequest, ListStockRequest, LookupRequestRequest, RefundOutcome,
    RefundStockRequest, RequestState, ReserveStockRequest, SetStockRequest, StockLine,
    stock_operation::Operation,
};

/// Runs a stock workload on existing items, and records each write in `expected_stock`.
pub async fn run_stock_workload(
    spec: &WorkloadSpec,
    clients: Vec<RpcClient>,
    expected_stock: &Rc<ExpectedStock>,
    control: &RunControl,
) -> Report {
    if OrderCaller::WORKLOADS.contains(&spec.workload) {
        let callers = clients.into_iter().enumerate();
        let callers = callers
            .map(|(index, client)| OrderCaller::new(client, index, spec.workload, expected_stock.clone()));
        return run_callers(callers.collect(), control).await;
    }
    let callers = clients.into_iter().enumerate().map(|(caller_index, client)| StockCaller {
        client,
        caller_index,
        workload: spec.workload,
        size: spec.size(),
        expected_stock: expected_stock.clone(),
        last_sale: None,
        last_set_quantity: expected_stock.initial,
    });
    run_callers(callers.collect(), control).await
}

struct StockCaller {
    client: RpcClient,
    caller_index: usize,
    workload: Workload,
    size: usize,
    expected_stock: Rc<ExpectedStock>,
    /// The request that the `look-up` workload repeats.
    last_sale: Option<LookupRequestRequest>,
    /// The quantity that the `set` workload last wrote to this caller's item.
    last_set_quantity: i64,
}

impl Caller for StockCaller {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        let item = self.expected_stock.names.select_index(self.caller_index);
        match self.workload {
            Workload::Sale | Workload::Limited => drop(self.buy(item).await?),
            Workload::Batch => return self.buy_batch().await,
            Workload::Cart => self.buy_cart().await?,
            Workload::Reserve => drop(self.reserve(item).await?),
            // Boxed to keep the future of the common workloads small.
            _ => Box::pin(self.run_uncommon_step(item)).await?,
        }
        Ok(1)
    }
}

impl StockCaller {
    fn build_sale_request(&self, item: usize) -> DecrStockRequest {
        DecrStockRequest {
            stock_id: self.expected_stock.names.get_name(item),
            quantity: 1,
            request_id: generate_request_id(),
            buyer: if self.workload == Workload::Limited {
                self.caller_index.to_string()
            } else {
                String::new()
            },
            ..Default::default()
        }
    }

    async fn buy(&mut self, item: usize) -> Result<DecrStockRequest, Failure> {
        let sale = self.build_sale_request(item);
        self.expected_stock.track_write(&[item], -1, self.client.call(&sale)).await?;
        Ok(sale)
    }

    async fn buy_batch(&mut self) -> Result<u64, Failure> {
        let items: Vec<_> =
            (0..self.size).map(|_| self.expected_stock.names.select_index(self.caller_index)).collect();
        let sales: Vec<_> =
            items.iter().map(|&item| Operation::Decr(self.build_sale_request(item))).collect();
        self.expected_stock.track_write(&items, -1, send_batch(&mut self.client, sales.into_iter())).await?;
        Ok(self.size as u64)
    }

    async fn buy_cart(&mut self) -> Result<(), Failure> {
        let item_indexes: Vec<_> = self.expected_stock.names.select_indexes(self.caller_index).collect();
        let items = item_indexes
            .iter()
            .map(|&item| StockLine { stock_id: self.expected_stock.names.get_name(item), quantity: 1 });
        let cart = DecrStockRequest {
            items: items.collect(),
            request_id: generate_request_id(),
            ..Default::default()
        };
        self.expected_stock.track_write(&item_indexes, -1, self.client.call(&cart)).await?;
        Ok(())
    }

    async fn reserve(&mut self, item: usize) -> Result<ReserveStockRequest, Failure> {
        let DecrStockRequest { stock_id, quantity, request_id, .. } = self.build_sale_request(item);
        let ttl = Some(RESERVATION_TTL);
        let reservation = ReserveStockRequest { stock_id, quantity, request_id, ttl, ..Default::default() };
        self.expected_stock.track_write(&[item], -1, self.client.call(&reservation)).await?;
        Ok(reservation)
    }

    async fn run_uncommon_step(&mut self, item: usize) -> Result<(), Failure> {
        let stock_id = self.expected_stock.names.get_name(item);
        let check_restored = |outcome: RefundOutcome| {
            Failure::ensure(
                outcome == RefundOutcome::Restored,
                format_args!("the refund outcome is {outcome:?}, expected Restored"),
            )
        };
        match self.workload {
            Workload::SoldOut => match self.client.call(&self.build_sale_request(item)).await {
                Ok(_) => Err(Failure::Check(format!("a sale of {stock_id:?} succeeded with a stock of 0"))),
                Err(status) if status.code() == Code::FailedPrecondition => Ok(()),
                Err(other) => Err(other.into()),
            },
            Workload::Refund => {
                let request_id = self.buy(item).await?.request_id;
                let refund = RefundStockRequest { stock_id, request_id, ..Default::default() };
                check_restored(
                    self.expected_stock.track_write(&[item], 1, self.client.call(&refund)).await?.outcome(),
                )
            }
            Workload::Cancel => {
                let request_id = self.reserve(item).await?.request_id;
                let cancel = CancelReservationRequest { stock_id, request_id, ..Default::default() };
                check_restored(
                    self.expected_stock.track_write(&[item], 1, self.client.call(&cancel)).await?.outcome(),
                )
            }
            Workload::Confirm => {
                let request_id = self.reserve(item).await?.request_id;
                let confirm = ConfirmReservationRequest { stock_id, request_id, ..Default::default() };
                Failure::ensure(
                    !self.client.call(&confirm).await?.replayed,
                    "the first confirmation of a reservation has `replayed` set",
                )
            }
            Workload::Get => self
                .expected_stock
                .verify(item, self.client.call(&GetStockRequest { stock_id }).await?.remaining()),
            Workload::Incr => {
                let restock = IncrStockRequest {
                    stock_id,
                    quantity: 1,
                    request_id: generate_request_id(),
                    ..Default::default()
                };
                Ok(self.expected_stock.track_write(&[item], 1, self.client.call(&restock)).await.map(drop)?)
            }
            Workload::Set => {
                let (expected, quantity, request_id) =
                    (Some(self.last_set_quantity), self.last_set_quantity - 1, generate_request_id());
                let set = SetStockRequest { stock_id, quantity, expected, request_id, ..Default::default() };
                self.last_set_quantity =
                    self.expected_stock.track_write(&[item], -1, self.client.call(&set)).await?.remaining();
                Ok(())
            }
            Workload::Delete => {
                let delete = DeleteStockRequest { stock_id: stock_id.clone(), ..Default::default() };
                self.client.call(&delete).await?;
                // Creation fails if the item still exists, which verifies the deletion.
                let create =
                    SetStockRequest { stock_id, quantity: self.expected_stock.initial, ..Default::default() };
                Ok(self.client.call(&create).await.map(drop)?)
            }
            Workload::LookUp => self.look_up_sale(item).await,
            _ => self.list_items().await,
        }
    }

    async fn look_up_sale(&mut self, item: usize) -> Result<(), Failure> {
        let request = match self.last_sale.take() {
            Some(request) => request,
            None => {
                let DecrStockRequest { stock_id, request_id, .. } = self.buy(item).await?;
                LookupRequestRequest { stock_id, request_id }
            }
        };
        let state = self.client.call(self.last_sale.insert(request)).await?.state();
        Failure::ensure(
            state == RequestState::Applied,
            format_args!("the sale's request state is {state:?}, expected Applied"),
        )
    }

    async fn list_items(&mut self) -> Result<(), Failure> {
        let names = &self.expected_stock.names;
        let mut request = ListStockRequest { prefix: names.prefix.clone(), ..Default::default() };
        let mut listed = HashSet::new();
        loop {
            let page = self.client.call(&request).await?;
            listed.extend(page.items.into_iter().map(|item| item.stock_id));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                let (listed_count, item_count) = (listed.len(), names.count());
                return Failure::ensure(
                    listed_count == item_count,
                    format_args!("{listed_count} of {item_count} items were listed"),
                );
            }
        }
    }
}
