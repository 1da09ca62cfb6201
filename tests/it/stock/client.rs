//! A test client and request builders for `StockService`.

use lockusher::proto::{
    stock_operation::Operation, stock_result::Result as OperationResult,
    stock_service_client::StockServiceClient, *,
};
use tonic::{Status, transport::Channel};

use crate::{
    servers::Redis,
    support::{Sidecar, TEST_TIMEOUT, TestEnvironment, seconds, wait_until},
};

/// Starts Redis and one sidecar, and creates the items in `stock`.
pub async fn start_with_stock(stock: &[(&str, i64)]) -> (TestEnvironment, Sidecar, StockClient) {
    start_with_flags(&[], stock).await
}

pub async fn start_with_flags(
    flags: &[&str],
    stock: &[(&str, i64)],
) -> (TestEnvironment, Sidecar, StockClient) {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.sidecar_builder().args(flags).start().await;
    let client = StockClient::at(&sidecar);
    for &(item, quantity) in stock {
        client.set(build_set(item, quantity)).await.unwrap();
    }
    (environment, sidecar, client)
}

/// A `wait` that does not elapse on a loaded machine.
pub fn get_long_wait() -> Option<prost_types::Duration> {
    seconds(TEST_TIMEOUT.as_secs())
}

pub fn build_set(item: &str, quantity: i64) -> SetStockRequest {
    SetStockRequest { stock_id: item.into(), quantity, wait: get_long_wait(), ..Default::default() }
}

pub fn build_sale(item: &str, quantity: i64, request_id: &str) -> DecrStockRequest {
    let (stock_id, request_id) = (item.into(), request_id.into());
    DecrStockRequest { stock_id, quantity, request_id, wait: get_long_wait(), ..Default::default() }
}

pub fn build_restock(item: &str, quantity: i64, request_id: &str) -> IncrStockRequest {
    let (stock_id, request_id) = (item.into(), request_id.into());
    IncrStockRequest { stock_id, quantity, request_id, wait: get_long_wait(), ..Default::default() }
}

pub fn build_lines(items: &[(&str, i64)]) -> Vec<StockLine> {
    items.iter().map(|&(item, quantity)| StockLine { stock_id: item.into(), quantity }).collect()
}

pub fn build_cart(items: &[(&str, i64)], request_id: &str) -> DecrStockRequest {
    DecrStockRequest { items: build_lines(items), ..build_sale("", 0, request_id) }
}

/// The same order as a reservation.
pub fn build_reservation(order: DecrStockRequest, ttl: Option<prost_types::Duration>) -> ReserveStockRequest {
    let DecrStockRequest { stock_id, quantity, request_id, wait, lease_id, buyer, items } = order;
    ReserveStockRequest { stock_id, quantity, request_id, wait, lease_id, buyer, items, ttl }
}

/// Builds a request that names an item and an earlier request.
macro_rules! build_request {
    ($request:ident, $item:expr, $request_id:expr) => {
        lockusher::proto::$request {
            stock_id: $item.into(),
            request_id: $request_id.into(),
            ..Default::default()
        }
    };
}
pub(super) use build_request;

pub fn build_update(
    item: &str,
    id: &str,
    items: &[(&str, i64)],
    update_id: &str,
) -> UpdateReservationRequest {
    let (items, update_id, wait) = (build_lines(items), update_id.into(), get_long_wait());
    UpdateReservationRequest { items, update_id, wait, ..build_request!(UpdateReservationRequest, item, id) }
}

pub fn build_partial_confirm(item: &str, id: &str, items: &[(&str, i64)]) -> ConfirmReservationRequest {
    let (items, wait) = (build_lines(items), get_long_wait());
    ConfirmReservationRequest { items, wait, ..build_request!(ConfirmReservationRequest, item, id) }
}

pub fn build_partial_refund(
    item: &str,
    id: &str,
    items: &[(&str, i64)],
    refund_id: &str,
) -> RefundStockRequest {
    let (items, refund_id, wait) = (build_lines(items), refund_id.into(), get_long_wait());
    RefundStockRequest { items, refund_id, wait, ..build_request!(RefundStockRequest, item, id) }
}

pub fn build_adjustment(item: &str, delta: i64, id: &str) -> AdjustStockRequest {
    AdjustStockRequest { delta, wait: get_long_wait(), ..build_request!(AdjustStockRequest, item, id) }
}

#[derive(Clone)]
pub struct StockClient(pub StockServiceClient<Channel>);

macro_rules! define_rpc_methods {
    ($($name:ident($($argument:ident: $type:ty),*) -> $response:ident = $method:ident($request:expr);)*) => {
        impl StockClient {
            $(pub async fn $name(&self, $($argument: $type),*) -> Result<$response, Status> {
                Ok(self.0.clone().$method($request).await?.into_inner())
            })*
        }
    };
}

define_rpc_methods! {
    decr(request: DecrStockRequest) -> DecrStockResponse = decr_stock(request);
    sell(item: &str, quantity: i64, id: &str) -> DecrStockResponse = decr_stock(build_sale(item, quantity, id));
    incr(request: IncrStockRequest) -> IncrStockResponse = incr_stock(request);
    set(request: SetStockRequest) -> SetStockResponse = set_stock(request);
    get(item: &str) -> GetStockResponse = get_stock(GetStockRequest { stock_id: item.into() });
    reserve(request: ReserveStockRequest) -> ReserveStockResponse = reserve_stock(request);
    refund(item: &str, id: &str) -> RefundStockResponse = refund_stock(build_request!(RefundStockRequest, item, id));
    confirm(item: &str, id: &str) -> ConfirmReservationResponse =
        confirm_reservation(build_request!(ConfirmReservationRequest, item, id));
    cancel(item: &str, id: &str) -> CancelReservationResponse =
        cancel_reservation(build_request!(CancelReservationRequest, item, id));
    update(request: UpdateReservationRequest) -> UpdateReservationResponse = update_reservation(request);
    update_items(item: &str, id: &str, items: &[(&str, i64)], update_id: &str) -> UpdateReservationResponse =
        update_reservation(build_update(item, id, items, update_id));
    confirm_items(item: &str, id: &str, items: &[(&str, i64)]) -> ConfirmReservationResponse =
        confirm_reservation(build_partial_confirm(item, id, items));
    refund_items(item: &str, id: &str, items: &[(&str, i64)], refund_id: &str) -> RefundStockResponse =
        refund_stock(build_partial_refund(item, id, items, refund_id));
    adjust(request: AdjustStockRequest) -> AdjustStockResponse = adjust_stock(request);
    list_reservations(request: ListReservationsRequest) -> ListReservationsResponse = list_reservations(request);
    lookup(item: &str, id: &str) -> LookupRequestResponse =
        lookup_request(LookupRequestRequest { stock_id: item.into(), request_id: id.into() });
    limit(item: &str, limit: i64) -> SetBuyerLimitResponse =
        set_buyer_limit(SetBuyerLimitRequest { stock_id: item.into(), limit, ..Default::default() });
    delete(item: &str) -> DeleteStockResponse =
        delete_stock(DeleteStockRequest { stock_id: item.into(), ..Default::default() });
    list(request: ListStockRequest) -> ListStockResponse = list_stock(request);
}

impl StockClient {
    pub fn at(sidecar: &Sidecar) -> Self {
        Self(sidecar.stock())
    }

    /// Returns `remaining` and `reserved`.
    pub async fn get_levels(&self, item: &str) -> (i64, i64) {
        let item = self.get(item).await.unwrap();
        (item.remaining(), item.reserved())
    }

    pub async fn batch(
        &self,
        operations: impl IntoIterator<Item = Operation>,
    ) -> Result<Vec<OperationResult>, Status> {
        let operations =
            operations.into_iter().map(|entry| StockOperation { operation: Some(entry) }).collect();
        let results =
            self.0.clone().batch_stock(BatchStockRequest { operations }).await?.into_inner().results;
        Ok(results.into_iter().map(|entry| entry.result.unwrap()).collect())
    }

    /// Runs a batch, and asserts that every operation succeeded.
    pub async fn apply_all(&self, operations: impl IntoIterator<Item = Operation>) {
        let results = self.batch(operations).await.unwrap();
        assert_eq!(results.iter().find(|result| matches!(result, OperationResult::Refusal(_))), None);
    }

    pub async fn list_all_reservations(&self, item: &str, page_size: i32) -> Vec<Reservation> {
        let mut request =
            ListReservationsRequest { stock_id: item.into(), page_size, page_token: String::new() };
        let mut reservations = Vec::new();
        loop {
            let page = self.list_reservations(request.clone()).await.unwrap();
            assert!(page.reservations.len() <= page_size as usize);
            reservations.extend(page.reservations);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return reservations;
            }
        }
    }

    /// Returns the items of all pages, sorted.
    pub async fn list_all(&self, prefix: &str, page_size: i32) -> Vec<StockSummary> {
        let (mut items, mut page_token) = (Vec::new(), String::new());
        loop {
            let page =
                self.list(ListStockRequest { prefix: prefix.into(), page_size, page_token }).await.unwrap();
            items.extend(page.items);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                items.sort_by(|a, b| a.stock_id.cmp(&b.stock_id));
                items.dedup();
                return items;
            }
        }
    }
}

/// An item's counter, as `redis-cli` shows it.
pub async fn get_counter(redis: &Redis, item: &str) -> Option<String> {
    redis.query(&["GET", &format!("stock:{item}")]).await.unwrap()
}

pub async fn set_counter(redis: &Redis, item: &str, value: &str) {
    redis.query::<()>(&["SET", &format!("stock:{item}"), value]).await.unwrap();
}

/// Waits without any call to a sidecar.
pub async fn wait_for_counter(redis: &Redis, item: &str, stock: i64) {
    wait_until(&format!("{stock} of {item}"), async || {
        get_counter(redis, item).await == Some(stock.to_string())
    })
    .await
}

pub async fn list_keys(redis: &Redis, pattern: &str) -> Vec<String> {
    redis.query(&["KEYS", pattern]).await.unwrap()
}

pub const LOG: &str = "lockusher.v1:log:stock:";

/// The fields of the sale log's entries.
pub async fn read_log(redis: &Redis, key: &str) -> Vec<std::collections::HashMap<String, String>> {
    let entries: Vec<redis::Value> = redis.query(&["XRANGE", key, "-", "+"]).await.unwrap();
    entries.into_iter().map(|entry| redis::from_redis_value::<(String, _)>(entry).unwrap().1).collect()
}
