//! `StockService`: each call becomes an operation of the stock task.

mod requests;

use std::time::Instant;

use tonic::{Request, Response, Status};

use super::fields;
use crate::{
    model::{Reason, RequestError, limits, status},
    proto,
    proto::{stock_operation::Operation, stock_service_server::StockService},
    stock::{JobClass, Stock, StockResponse},
    telemetry::METRICS,
};

#[derive(Clone)]
pub struct StockApi {
    stock: Option<Stock>,
}

impl StockApi {
    /// Without a [`Stock`], every call fails with `STOCK_DISABLED`.
    pub fn new(stock: Option<Stock>) -> Self {
        Self { stock }
    }

    fn get_stock_handle(&self) -> Result<&Stock, RequestError> {
        self.stock.as_ref().ok_or_else(|| {
            RequestError::new(
                Reason::StockDisabled,
                "this sidecar serves locks only; start it with --redis for stock",
            )
        })
    }
}

/// Returns the response deadline and the message. Dropping the headers frees them while the call waits.
fn split_request<T>(request: Request<T>) -> (Option<Instant>, T) {
    (fields::get_response_deadline(request.metadata(), Instant::now()), request.into_inner())
}

fn to_batch_result(result: Result<StockResponse, RequestError>) -> proto::StockResult {
    let result = result.unwrap_or_else(|RequestError { reason, message, details }| {
        METRICS.count_error(reason);
        let (code, metadata) = (status::get_status_code(reason).into(), details.into_iter().collect());
        StockResponse::Refusal(proto::StockRefusal {
            code,
            reason: <&str>::from(reason).into(),
            message,
            metadata,
        })
    });
    proto::StockResult { result: Some(result) }
}

/// Implements the service, given the RPCs that are one operation each.
macro_rules! service {
    ($($method:ident: $variant:ident($request:ident) -> $response:ident;)*) => {
        #[tonic::async_trait]
        impl StockService for StockApi {
            $(async fn $method(&self, request: Request<proto::$request>) -> Result<Response<proto::$response>, Status> {
                let (deadline, request) = split_request(request);
                match self.get_stock_handle()?.run(requests::parse_operation(Operation::$variant(request))?, JobClass::Interactive, deadline).await? {
                    StockResponse::$variant(response) => Ok(Response::new(response)),
                    _ => Err(Status::internal("the response type does not match the operation")),
                }
            })*

            async fn list_stock(
                &self,
                request: Request<proto::ListStockRequest>,
            ) -> Result<Response<proto::ListStockResponse>, Status> {
                let (stock, request) = (self.get_stock_handle()?, request.into_inner());
                let page = stock.list(&request.prefix, requests::parse_list_page_size(&request)?, &request.page_token);
                Ok(Response::new(page.await?))
            }

            async fn accept_rollback(
                &self,
                _: Request<proto::AcceptRollbackRequest>,
            ) -> Result<Response<proto::AcceptRollbackResponse>, Status> {
                let accepted = Some(self.get_stock_handle()?.accept_rollback().await?);
                Ok(Response::new(proto::AcceptRollbackResponse { accepted }))
            }

            async fn batch_stock(
                &self,
                request: Request<proto::BatchStockRequest>,
            ) -> Result<Response<proto::BatchStockResponse>, Status> {
                let (deadline, request) = split_request(request);
                Ok(Response::new(run_batch(self.get_stock_handle()?, request.operations, deadline).await?))
            }
        }
    };
}

service! {
    decr_stock: Decr(DecrStockRequest) -> DecrStockResponse;
    incr_stock: Incr(IncrStockRequest) -> IncrStockResponse;
    set_stock: Set(SetStockRequest) -> SetStockResponse;
    get_stock: Get(GetStockRequest) -> GetStockResponse;
    refund_stock: Refund(RefundStockRequest) -> RefundStockResponse;
    reserve_stock: Reserve(ReserveStockRequest) -> ReserveStockResponse;
    confirm_reservation: Confirm(ConfirmReservationRequest) -> ConfirmReservationResponse;
    cancel_reservation: Cancel(CancelReservationRequest) -> CancelReservationResponse;
    update_reservation: Update(UpdateReservationRequest) -> UpdateReservationResponse;
    list_reservations: ListReservations(ListReservationsRequest) -> ListReservationsResponse;
    adjust_stock: Adjust(AdjustStockRequest) -> AdjustStockResponse;
    set_buyer_limit: SetBuyerLimit(SetBuyerLimitRequest) -> SetBuyerLimitResponse;
    lookup_request: Lookup(LookupRequestRequest) -> LookupRequestResponse;
    delete_stock: Delete(DeleteStockRequest) -> DeleteStockResponse;
}

async fn run_batch(
    stock: &Stock,
    operations: Vec<proto::StockOperation>,
    deadline: Option<Instant>,
) -> Result<proto::BatchStockResponse, RequestError> {
    let (count, limit) = (operations.len(), limits::MAX_BATCH_OPERATIONS);
    if !(1..=limit).contains(&count) {
        return Err(RequestError::invalid(
            "operations",
            format_args!("has {count} entries; give 1 to {limit}"),
        )
        .with("limit", limit));
    }
    requests::check_batch_page_sizes(&operations)?;
    let operations = operations.into_iter().map(|entry| {
        requests::parse_operation(
            entry
                .operation
                .ok_or_else(|| RequestError::invalid("operation", "is unset; give one, such as decr"))?,
        )
    });
    let class = JobClass::for_operation_count(count);
    let results = stock.run_all(operations, class, deadline).await?;
    Ok(proto::BatchStockResponse { results: results.into_iter().map(to_batch_result).collect() })
}
