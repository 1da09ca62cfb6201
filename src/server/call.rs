//! The request type and the service bounds that the layers share.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, Version, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tonic::Status;
use tower::Service;

use super::{
    call_memory::CallMemory,
    method::{Method, MethodTable},
    peer::Peer,
    request_shape::MethodKind,
};

/// An HTTP/1 client reads no response before it has sent its whole request, so up to this much of a rejected
/// JSON request is read and discarded.
const MAX_DISCARDED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    /// Any request that is not gRPC.
    Json,
}

/// A request with its routing result. Fields avoid the allocations that `http::Extensions` would make.
pub struct Call<Body = Incoming> {
    /// `None` for health, reflection and unknown paths.
    pub method: Option<&'static Method>,
    pub protocol: Protocol,
    pub memory: CallMemory,
    pub request: Request<Body>,
}

/// A request body below the limits layer.
pub enum RequestBody {
    /// The complete, decompressed body of a call that has a [`Method`].
    Buffered(Bytes),
    Streaming(Incoming),
}

/// An error is a trailers-only response, whatever the call's protocol.
pub type GrpcResponse = Response<tonic::body::Body>;

/// A service of the stack. Each is always ready and is called without `poll_ready`, because backpressure would
/// queue `Release` behind waiting `Acquire` calls. Each is cloned per call, so it holds only references.
pub trait CallService<Body = Incoming>:
    Service<Call<Body>, Error = Infallible, Future: Send + 'static> + Clone + Send + 'static
{
}

impl<S, Body> CallService<Body> for S where
    S: Service<Call<Body>, Error = Infallible, Future: Send + 'static> + Clone + Send + 'static
{
}

pub trait ResponseBody: http_body::Body<Data = Bytes, Error = Status> + Unpin + Send + 'static {}

impl<B: http_body::Body<Data = Bytes, Error = Status> + Unpin + Send + 'static> ResponseBody for B {}

impl Call {
    pub fn new(mut request: Request<Incoming>, methods: &'static MethodTable, peer: &Arc<Peer>) -> Self {
        let method = methods.find_by_path(request.uri().path());
        let is_grpc = request.version() == Version::HTTP_2
            && request.headers().get(CONTENT_TYPE).is_some_and(|media_type| {
                matches!(media_type.as_bytes(), b"application/grpc" | b"application/grpc+proto")
            });
        // Only a stream's handler needs to know how its connection ended.
        if method.is_some_and(|method| method.is_streaming) {
            request.extensions_mut().insert(peer.clone());
        }
        let memory =
            CallMemory::new(method.map_or(MethodKind::Other, |method| method.kind), peer.is_overflow);
        Self { method, protocol: if is_grpc { Protocol::Grpc } else { Protocol::Json }, memory, request }
    }

    /// Fails the call without running the inner layers.
    pub fn reject(self, error: impl Into<Status>) -> BoxFuture<'static, Result<GrpcResponse, Infallible>> {
        self.reject_with_response(error.into().into_http())
    }

    /// The future is boxed so that it adds nothing to the size of an accepted call's future.
    pub fn reject_with_response(
        self,
        response: GrpcResponse,
    ) -> BoxFuture<'static, Result<GrpcResponse, Infallible>> {
        let unread_body = (self.protocol == Protocol::Json).then(|| self.request.into_body());
        Box::pin(async move {
            if let Some(body) = unread_body {
                discard_body(body).await;
            }
            Ok(response)
        })
    }

    pub fn map_body<Body>(self, convert: impl FnOnce(Incoming) -> Body) -> Call<Body> {
        Call {
            method: self.method,
            protocol: self.protocol,
            memory: self.memory,
            request: self.request.map(convert),
        }
    }
}

async fn discard_body(mut body: Incoming) {
    let mut discarded_bytes = 0;
    while discarded_bytes < MAX_DISCARDED_BYTES
        && let Some(Ok(frame)) = body.frame().await
    {
        discarded_bytes += frame.data_ref().map_or(0, Bytes::len);
    }
}
