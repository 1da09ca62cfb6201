//! Transcodes a JSON request to gRPC by its method's descriptor, so that both protocols reach the same handler.

use bytes::Bytes;
use futures_util::FutureExt;
use prost::Message;
use tonic::Status;
use tower::service_fn;

use crate::{
    model::RequestError,
    server::{
        call::{Call, CallService, GrpcResponse, Protocol, RequestBody},
        framing, json,
    },
};

pub fn transcode_json_requests(
    mut inner: impl CallService<RequestBody, Response = GrpcResponse>,
) -> impl CallService<RequestBody, Response = GrpcResponse> {
    service_fn(move |mut call: Call<RequestBody>| {
        if call.protocol == Protocol::Grpc {
            return inner.call(call).right_future();
        }
        let mut inner = inner.clone();
        async move {
            match transcode_request(&mut call).await {
                Ok(()) => inner.call(call).await,
                Err(error) => Ok(Status::from(error).into_http()),
            }
        }
        .boxed()
        .left_future()
    })
}

async fn transcode_request(call: &mut Call<RequestBody>) -> Result<(), RequestError> {
    let (Some(method), RequestBody::Buffered(body)) = (call.method, call.request.body_mut()) else {
        return Ok(());
    };
    call.memory.reserve_for_json(body)?;
    let text: Bytes = std::mem::take(body);
    let message = json::run_transcoding(text.len(), move || {
        json::parse_request(&method.get_descriptor().input(), &text).map(|message| message.encode_to_vec())
    });
    *body = framing::add_prefix(&message.await?);
    Ok(())
}
