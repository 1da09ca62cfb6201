//! Gives a layer access to the trailers of a gRPC response, which hold its status.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame};
use tonic::{Code, Status};

use super::call::ResponseBody;

/// Runs `callback` on the trailers of `response`, or at once on the headers of a trailers-only response. If the
/// call is cancelled first, `callback` is dropped.
pub fn on_trailers<B: ResponseBody, F: FnOnce(&mut HeaderMap)>(
    mut response: Response<B>,
    callback: F,
) -> Response<OnTrailers<B, F>> {
    let callback = if response.body().is_end_stream() {
        callback(response.headers_mut());
        None
    } else {
        Some(callback)
    };
    response.map(|body| OnTrailers { body, callback })
}

pub fn parse_code(trailers: &HeaderMap) -> Code {
    trailers.get(Status::GRPC_STATUS).map_or(Code::Unknown, |value| Code::from_bytes(value.as_bytes()))
}

pub struct OnTrailers<B, F> {
    body: B,
    callback: Option<F>,
}

impl<B: ResponseBody, F: FnOnce(&mut HeaderMap) + Unpin> Body for OnTrailers<B, F> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let mut poll = Pin::new(&mut self.body).poll_frame(cx);
        if let Poll::Ready(Some(Ok(frame))) = &mut poll
            && let Some(trailers) = frame.trailers_mut()
            && let Some(callback) = self.callback.take()
        {
            callback(trailers);
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
