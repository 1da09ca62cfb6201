//! A call's reservation in the memory budget. It is resized as more of the request becomes known.

use super::request_shape::{MethodKind, RequestShape};
use crate::{
    admission::{BUDGET, MemoryClass, Reservation, cost},
    model::{Reason, RequestError, limits::MAX_BATCH_OPERATIONS},
    stock::JobClass,
};

/// A larger `Renew` or `Release` is charged like any other call.
const MAX_LEASE_CONTROL_BYTES: usize = 1 << 10;
/// A larger `BatchStock` request is bulk work until its operations have been counted.
const MAX_INTERACTIVE_BODY_BYTES: usize = 16 << 10;
/// A short operation, for estimating the size of a batch that has not fully arrived.
const ESTIMATED_OPERATION_WIRE_BYTES: usize = 12;

pub struct CallMemory {
    kind: MethodKind,
    is_on_overflow_connection: bool,
    /// What the call costs apart from its request's body.
    fixed_bytes: usize,
    reservation: Reservation,
}

impl CallMemory {
    pub fn new(kind: MethodKind, is_on_overflow_connection: bool) -> Self {
        let reservation = BUDGET.create_reservation(MemoryClass::Interactive);
        Self { kind, is_on_overflow_connection, fixed_bytes: cost::CALL_BYTES, reservation }
    }

    pub fn reserve_for_headers(&mut self, metadata_bytes: usize) -> Result<(), RequestError> {
        self.fixed_bytes += metadata_bytes;
        self.resize(false, 0, self.kind.accepts_lease_id())
    }

    /// Reserves for a body of `body_bytes`, of which `received` has arrived. A batch also reserves for its
    /// operations, or else partly received batches could fill the class and leave none able to run.
    pub fn reserve_for_partial_body(
        &mut self,
        body_bytes: usize,
        received: &[u8],
    ) -> Result<(), RequestError> {
        let is_bulk = self.is_bulk_body(body_bytes);
        let mut byte_count = body_bytes * cost::BYTES_PER_REQUEST_BYTE;
        if is_bulk {
            let operation_count = (body_bytes / ESTIMATED_OPERATION_WIRE_BYTES).min(MAX_BATCH_OPERATIONS);
            let max_estimate = BUDGET.get_class_limit(MemoryClass::Bulk) / 4 * 3;
            byte_count =
                byte_count.max(max_estimate.min(byte_count + operation_count * cost::STOCK_OPERATION_BYTES));
        }
        if self.resize(is_bulk, byte_count, false).is_ok() {
            return Ok(());
        }
        let may_be_lease_write = if is_bulk {
            RequestShape::scan(self.kind, received).is_lease_write()
        } else {
            self.kind.accepts_lease_id()
        };
        self.resize(is_bulk, byte_count, may_be_lease_write)
    }

    /// The reservation for the parsed request is kept, since the response is transcoded in the same way.
    pub fn reserve_for_json(&mut self, body: &[u8]) -> Result<(), RequestError> {
        let count_byte = |expected| body.iter().filter(|&&byte| byte == expected).count();
        self.fixed_bytes +=
            count_byte(b'{') * cost::JSON_OBJECT_BYTES + count_byte(b',') * cost::JSON_ELEMENT_BYTES;
        let is_bulk = self.is_bulk_body(body.len());
        self.resize(is_bulk, body.len() * cost::BYTES_PER_REQUEST_BYTE, self.kind.accepts_lease_id())
    }

    /// Admits the call with its complete protobuf `message`, or rejects it whole.
    pub fn reserve_for_message(&mut self, message: &[u8]) -> Result<RequestShape, RequestError> {
        let shape = RequestShape::scan(self.kind, message);
        // A batch with more operations is decoded only to be rejected.
        let byte_count = message.len() * cost::BYTES_PER_REQUEST_BYTE
            + shape.operation_count.min(MAX_BATCH_OPERATIONS) * cost::STOCK_OPERATION_BYTES
            + shape.cart_line_count * cost::CART_LINE_BYTES;
        let is_bulk = JobClass::for_operation_count(shape.operation_count) == JobClass::Bulk;
        self.resize(is_bulk, byte_count, shape.is_lease_write())?;
        Ok(shape)
    }

    pub fn into_reservation(self) -> Reservation {
        self.reservation
    }

    fn is_bulk_body(&self, body_bytes: usize) -> bool {
        self.kind == MethodKind::StockBatch && body_bytes > MAX_INTERACTIVE_BODY_BYTES
    }

    fn resize(
        &mut self,
        is_bulk: bool,
        body_cost: usize,
        may_be_lease_write: bool,
    ) -> Result<(), RequestError> {
        let class = match self.kind {
            MethodKind::LeaseControl
                if body_cost <= MAX_LEASE_CONTROL_BYTES * cost::BYTES_PER_REQUEST_BYTE =>
            {
                return Ok(());
            }
            MethodKind::Read => MemoryClass::Read,
            _ if is_bulk => MemoryClass::Bulk,
            _ => MemoryClass::Interactive,
        };
        if self.is_on_overflow_connection && !may_be_lease_write {
            let message = "this sidecar is at its limit of connections, so this one serves only Renew, Release, \
                           health checks and writes with a lease_id; close idle connections, or raise --max-memory";
            return Err(RequestError::new(Reason::LimitReached, message)
                .with("limit", BUDGET.get_limit())
                .with("class", "connection"));
        }
        let byte_count = self.fixed_bytes + body_cost;
        if self.reservation.try_resize(class, byte_count)
            || may_be_lease_write && self.reservation.try_resize(MemoryClass::LeaseWrite, byte_count)
        {
            return Ok(());
        }
        Err(BUDGET.build_limit_error(class, byte_count))
    }
}
