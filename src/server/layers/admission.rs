//! Admits a complete request before it is decoded, and holds its memory until its response has been sent.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt, future};
use http_body::{Body, Frame};
use tonic::Status;
use tower::service_fn;

use crate::{
    admission::{BUDGET, MemoryClass, Reservation, cost, yield_before_bulk_step},
    model::{
        RequestError,
        limits::{MAX_BATCH_OPERATIONS, MAX_CART_LINES},
    },
    server::{
        call::{Call, CallService, GrpcResponse, RequestBody, ResponseBody},
        call_memory::CallMemory,
        framing::PREFIX_BYTES,
        request_shape::MethodKind,
    },
    stock::{JobClass, Stock},
};

/// The call's own reservation covers a smaller response.
const MIN_CHARGED_RESPONSE_BYTES: usize = 512;

pub fn admit_calls(
    mut inner: impl CallService<RequestBody, Response = GrpcResponse>,
    stock: Option<&'static Stock>,
) -> impl CallService<RequestBody, Response = GrpcResponse> {
    service_fn(move |mut call: Call<RequestBody>| {
        if let RequestBody::Buffered(body) = call.request.body()
            && let Err(error) =
                admit_message(&mut call.memory, stock, body.get(PREFIX_BYTES..).unwrap_or_default())
        {
            return future::ok(Status::from(error).into_http()).boxed().left_future();
        }
        let reservation =
            mem::replace(&mut call.memory, CallMemory::new(MethodKind::Other, false)).into_reservation();
        let response = if reservation.get_class() == MemoryClass::Bulk {
            let mut inner = inner.clone();
            yield_before_bulk_step().then(move |()| inner.call(call)).boxed().left_future()
        } else {
            inner.call(call).right_future()
        };
        response
            .map_ok(|response| {
                response.map(|body| tonic::body::Body::new(ChargedBody { body, reservation, buffer: None }))
            })
            .right_future()
    })
}

fn admit_message(memory: &mut CallMemory, stock: Option<&Stock>, message: &[u8]) -> Result<(), RequestError> {
    let shape = memory.reserve_for_message(message)?;
    // The stock task checks the exact count. Under overload, decoding the carts and batches that it would reject
    // would take the time of those that it has admitted.
    let line_count = shape.operation_count.max(shape.cart_line_count.min(MAX_CART_LINES));
    match stock.filter(|_| (2..=MAX_BATCH_OPERATIONS).contains(&line_count) && !shape.is_lease_write()) {
        Some(stock) => stock.check_capacity(JobClass::for_operation_count(shape.operation_count), line_count),
        None => Ok(()),
    }
}

/// Charges the budget for `data`, a response that can't be rejected, until the connection has sent it.
pub fn charge_response(data: Bytes) -> Bytes {
    if data.len() < MIN_CHARGED_RESPONSE_BYTES {
        return data;
    }
    let reservation = BUDGET.force_reserve(MemoryClass::Read, data.len() * cost::BYTES_PER_RESPONSE_BYTE);
    Bytes::from_owner(ChargedData { data, _reservation: Arc::new(reservation) })
}

struct ChargedBody<B> {
    body: B,
    reservation: Reservation,
    /// For the largest frame so far, since the encoder's buffer never shrinks.
    buffer: Option<Arc<Reservation>>,
}

/// h2 queues data that the client has no window for, and so can keep it after the body is dropped.
struct ChargedData {
    data: Bytes,
    _reservation: Arc<Reservation>,
}

impl AsRef<[u8]> for ChargedData {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl<B> ChargedBody<B> {
    /// Only a read fails, because a write has been applied and its caller needs the result.
    fn charge_data(&mut self, data: Bytes) -> Result<Bytes, Status> {
        let (class, byte_count) = (self.reservation.get_class(), data.len() * cost::BYTES_PER_RESPONSE_BYTE);
        let buffer = match self.buffer.take().filter(|buffer| buffer.get_byte_count() >= byte_count) {
            Some(buffer) => buffer,
            None if class == MemoryClass::Read => Arc::new(BUDGET.reserve(class, byte_count)?),
            None => Arc::new(BUDGET.force_reserve(class, byte_count)),
        };
        self.buffer = Some(buffer.clone());
        Ok(Bytes::from_owner(ChargedData { data, _reservation: buffer }))
    }
}

impl<B: ResponseBody> Body for ChargedBody<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &mut frame
            && let Some(data) = frame.data_mut().filter(|data| data.len() >= MIN_CHARGED_RESPONSE_BYTES)
        {
            *frame = match self.charge_data(mem::take(data)) {
                Ok(data) => Frame::data(data),
                Err(status) => {
                    let mut trailers = http::HeaderMap::new();
                    status.add_header(&mut trailers)?;
                    Frame::trailers(trailers)
                }
            };
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
