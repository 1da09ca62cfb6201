//! Dispatches a call to the generated server of its service.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::Request;
use http_body_util::Full;
use tonic::{codec::CompressionEncoding::Gzip, service::Routes};
use tonic_health::pb::health_server::HealthServer;
use tower::Service;

use super::{
    call::{Call, GrpcResponse, RequestBody},
    health::HealthChecker,
    lock::LockApi,
    stock::StockApi,
};
use crate::{
    model::limits::MAX_REQUEST_BYTES,
    proto::{
        self,
        lock_service_server::{self, LockServiceServer},
        stock_service_server::{self, StockServiceServer},
    },
};

pub struct Router {
    locks: LockServiceServer<LockApi>,
    stock: StockServiceServer<StockApi>,
    /// Health, reflection, and `UNIMPLEMENTED` for unknown paths. `Routes` allocates several times per call, so
    /// lockusher's own services bypass it.
    standard_services: Routes,
}

impl Router {
    pub fn new(locks: LockApi, stock: StockApi, health: HealthChecker) -> Self {
        let configure_reflection = || {
            // grpcurl needs tonic_types' descriptors to print an error's `ErrorInfo`.
            [proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET]
                .into_iter()
                .fold(tonic_reflection::server::Builder::configure(), |builder, descriptors| {
                    builder.register_encoded_file_descriptor_set(descriptors)
                })
        };
        let reflection_v1 = configure_reflection().build_v1().expect("the build validated the protos");
        let reflection_v1alpha =
            configure_reflection().build_v1alpha().expect("the build validated the protos");
        // The limits layer does not buffer these services' requests, so tonic bounds and decompresses them.
        let standard_services = Routes::new(
            HealthServer::new(health).accept_compressed(Gzip).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(reflection_v1.accept_compressed(Gzip).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection_v1alpha.accept_compressed(Gzip).max_decoding_message_size(MAX_REQUEST_BYTES));
        Self {
            locks: LockServiceServer::new(locks).accept_compressed(Gzip),
            stock: StockServiceServer::new(stock).accept_compressed(Gzip),
            standard_services,
        }
    }
}

impl Service<Call<RequestBody>> for &Router {
    type Response = GrpcResponse;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<GrpcResponse, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, Call { method, request, .. }: Call<RequestBody>) -> Self::Future {
        let (head, body) = request.into_parts();
        match (method.map(|method| method.service_name.as_str()), body) {
            (Some(lock_service_server::SERVICE_NAME), RequestBody::Buffered(body)) => {
                self.locks.clone().call(Request::from_parts(head, Full::new(body)))
            }
            (Some(stock_service_server::SERVICE_NAME), RequestBody::Buffered(body)) => {
                self.stock.clone().call(Request::from_parts(head, Full::new(body)))
            }
            (_, RequestBody::Streaming(body)) => {
                Box::pin(self.standard_services.clone().call(Request::from_parts(head, body)))
            }
            (service_name, RequestBody::Buffered(_)) => unreachable!("{service_name:?} has no server"),
        }
    }
}
