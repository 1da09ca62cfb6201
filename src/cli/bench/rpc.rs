//! The method path and response type of each request, and what the transports share.

use std::{error::Error, fmt::Display};

use http::{
    HeaderMap, HeaderValue,
    header::{AUTHORIZATION, CONTENT_TYPE},
    uri::PathAndQuery,
};
use prost::Message;
use tonic::{Code, Request, Response, Status, client::Grpc};
use tonic_prost::ProstCodec;

use crate::{
    client::{ConnectError, Connection, Connector},
    proto::{lock_service_client::LockServiceClient, stock_service_client::StockServiceClient, *},
};

/// A request message, with its method path and response type.
pub trait Rpc: Message + Clone + 'static {
    const PATH: &'static str;
    type Response: Message + Default + 'static;

    /// Makes a unary call through the generated client. The default, for a service that has none, makes the
    /// same tonic calls as generated code.
    fn call_with_tonic(
        self,
        connection: Connection,
    ) -> impl Future<Output = Result<Response<Self::Response>, Status>> + Send {
        async move {
            let mut client = Grpc::new(connection);
            client.ready().await.map_err(to_connection_error)?;
            client
                .unary(Request::new(self), PathAndQuery::from_static(Self::PATH), ProstCodec::default())
                .await
        }
    }
}

macro_rules! impl_rpc {
    ($service:literal $client:ident: $($method:literal $request:ident -> $response:ident $(= $function:ident)?,)*) => {$(
        impl Rpc for $request {
            const PATH: &str = concat!("/lockusher.v1.", $service, "/", $method);
            type Response = $response;

            $(async fn call_with_tonic(self, connection: Connection) -> Result<Response<$response>, Status> {
                $client::new(connection).$function(self).await
            })?
        }
    )*};
}

impl_rpc! { "LockService" LockServiceClient:
    "Acquire" AcquireRequest -> AcquireResponse = acquire,
    "Renew" RenewRequest -> RenewResponse = renew,
    "Release" ReleaseRequest -> ReleaseResponse = release,
    "Hold" HoldRequest -> HoldResponse,
    "InspectLock" InspectLockRequest -> InspectLockResponse = inspect_lock,
    "ListLocks" ListLocksRequest -> ListLocksResponse = list_locks,
    "WatchLock" WatchLockRequest -> WatchLockResponse,
    "ForceRelease" ForceReleaseRequest -> ForceReleaseResponse = force_release,
}

impl_rpc! { "StockService" StockServiceClient:
    "DecrStock" DecrStockRequest -> DecrStockResponse = decr_stock,
    "IncrStock" IncrStockRequest -> IncrStockResponse = incr_stock,
    "SetStock" SetStockRequest -> SetStockResponse = set_stock,
    "GetStock" GetStockRequest -> GetStockResponse = get_stock,
    "RefundStock" RefundStockRequest -> RefundStockResponse = refund_stock,
    "ReserveStock" ReserveStockRequest -> ReserveStockResponse = reserve_stock,
    "ConfirmReservation" ConfirmReservationRequest -> ConfirmReservationResponse = confirm_reservation,
    "CancelReservation" CancelReservationRequest -> CancelReservationResponse = cancel_reservation,
    "UpdateReservation" UpdateReservationRequest -> UpdateReservationResponse = update_reservation,
    "ListReservations" ListReservationsRequest -> ListReservationsResponse = list_reservations,
    "AdjustStock" AdjustStockRequest -> AdjustStockResponse = adjust_stock,
    "LookupRequest" LookupRequestRequest -> LookupRequestResponse = lookup_request,
    "ListStock" ListStockRequest -> ListStockResponse = list_stock,
    "DeleteStock" DeleteStockRequest -> DeleteStockResponse = delete_stock,
    "BatchStock" BatchStockRequest -> BatchStockResponse = batch_stock,
}

/// Builds the headers of every request to `server`.
pub(super) fn build_headers(
    server: &Connector,
    content_type: &'static str,
) -> Result<HeaderMap, ConnectError> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    if let Some(token) = server.authorization()? {
        let value = HeaderValue::from_bytes(token.as_encoded_bytes()).expect("metadata is a header value");
        headers.insert(AUTHORIZATION, value);
    }
    Ok(headers)
}

pub(super) fn to_connection_error(error: impl Error) -> Status {
    Status::new(Code::Unavailable, format!("the connection failed: {error}"))
}

pub(super) fn to_protocol_error(cause: impl Display) -> Status {
    Status::new(Code::Internal, format!("invalid response from the server: {cause}"))
}
