//! Parses the batch script's reply to one operation.

use std::{iter, mem};

use redis::Value;

use super::{errors::parse_error, fields::ReplyFields, reply_code::ReplyCode};
use crate::{
    model::RequestError,
    proto,
    proto::{RequestState, StockLine},
    stock::operation::{Action, Operation, StockResponse, sort_lines},
};

pub enum OperationOutcome {
    Complete(Result<StockResponse, RequestError>),
    /// The request id is a cart's. The operation now lists all the cart's items, and must be resent under their locks.
    CartLocksRequired,
    /// The operation reached its per-batch limit, and must be resent.
    Incomplete,
}

/// The fields that the responses of writes share.
#[derive(Default)]
struct WriteResult {
    remaining: Option<i64>,
    replayed: bool,
    shortfall: i64,
    by_item: Vec<(String, i64)>,
    expire_time: Option<prost_types::Timestamp>,
}

/// Returns `None` for a malformed reply.
pub fn parse_reply(operation: &mut Operation, value: Value) -> Option<OperationOutcome> {
    let mut fields = match value {
        Value::Int(number) => {
            let result = WriteResult { remaining: Some(number), ..WriteResult::default() };
            return Some(OperationOutcome::Complete(Ok(build_write_response(operation, result))));
        }
        Value::Array(values) => ReplyFields::new(values),
        _ => return None,
    };
    let response = match fields.read_string()?.parse().ok()? {
        ReplyCode::Incomplete => return Some(OperationOutcome::Incomplete),
        ReplyCode::CartLocksRequired => {
            return Some(match operation.set_locked_items(iter::from_fn(|| fields.read_string())) {
                Ok(()) => OperationOutcome::CartLocksRequired,
                Err(error) => OperationOutcome::Complete(Err(error)),
            });
        }
        ReplyCode::Applied => {
            let mut result = WriteResult {
                replayed: fields.read_integer()? == 1,
                expire_time: fields.read_timestamp(),
                ..WriteResult::default()
            };
            if operation.is_cart {
                for (_, line) in sort_lines(&operation.lines) {
                    result.by_item.push((line.stock_id.clone(), fields.read_integer()?));
                }
            } else {
                result.remaining = fields.read_integer();
                result.shortfall = fields.read_integer().unwrap_or(0);
            }
            build_write_response(operation, result)
        }
        ReplyCode::Undone => match (fields.read_enum()?, fields.read_integer(), &operation.action) {
            (outcome, remaining, Action::Cancel) => {
                StockResponse::Cancel(proto::CancelReservationResponse { remaining, outcome })
            }
            (outcome, remaining, _) => {
                StockResponse::Refund(proto::RefundStockResponse { remaining, outcome })
            }
        },
        ReplyCode::Item => StockResponse::Get(proto::GetStockResponse {
            remaining: fields.read_integer(),
            reserved: fields.read_integer(),
            buyer_limit: fields.read_integer()?,
            log_key: fields.read_string()?,
            shortfall: fields.read_integer()?,
            lock_name: String::new(),
        }),
        ReplyCode::Updated => StockResponse::Update(proto::UpdateReservationResponse {
            replayed: fields.read_integer()? == 1,
            expire_time: fields.read_timestamp(),
            remaining: fields.read_integer(),
            remaining_by_item: iter::from_fn(|| fields.read_string().zip(fields.read_integer())).collect(),
            request_id: mem::take(&mut operation.request_id),
        }),
        ReplyCode::Reservations => StockResponse::ListReservations(parse_reservations(fields)?),
        ReplyCode::Record => StockResponse::Lookup(parse_record(fields)?),
        ReplyCode::NoRecord => StockResponse::Lookup(proto::LookupRequestResponse {
            state: RequestState::NotFound.into(),
            ..Default::default()
        }),
        code => return Some(OperationOutcome::Complete(Err(parse_error(code, fields, operation)?))),
    };
    Some(OperationOutcome::Complete(Ok(response)))
}

fn build_write_response(operation: &mut Operation, mut result: WriteResult) -> StockResponse {
    if operation.is_cart {
        result.by_item.extend(
            result.remaining.take().map(|remaining| (operation.get_first_stock_id().into(), remaining)),
        );
    }
    let WriteResult { remaining, replayed, shortfall, by_item, expire_time } = result;
    match operation.action {
        Action::Sell => StockResponse::Decr(proto::DecrStockResponse {
            remaining,
            replayed,
            remaining_by_item: by_item.into_iter().collect(),
        }),
        Action::Reserve { .. } => StockResponse::Reserve(proto::ReserveStockResponse {
            remaining,
            replayed,
            remaining_by_item: by_item.into_iter().collect(),
            request_id: mem::take(&mut operation.request_id),
            expire_time,
        }),
        Action::Set(..) => StockResponse::Set(proto::SetStockResponse { remaining, replayed, shortfall }),
        Action::Confirm => StockResponse::Confirm(proto::ConfirmReservationResponse { remaining, replayed }),
        Action::Adjust => StockResponse::Adjust(proto::AdjustStockResponse { remaining, replayed }),
        Action::Limit => StockResponse::SetBuyerLimit(proto::SetBuyerLimitResponse { remaining }),
        Action::Delete => {
            StockResponse::Delete(proto::DeleteStockResponse { deleted: Some(remaining == Some(1)) })
        }
        // A restock, or an expiry, whose response only the sweeper reads.
        _ => StockResponse::Incr(proto::IncrStockResponse { remaining, replayed }),
    }
}

fn parse_record(mut fields: ReplyFields) -> Option<proto::LookupRequestResponse> {
    let mut record = proto::LookupRequestResponse {
        kind: fields.read_enum()?,
        state: fields.read_enum()?,
        update_time: fields.read_timestamp(),
        expire_time: fields.read_timestamp(),
        buyer: fields.read_string()?,
        ..Default::default()
    };
    while let Some(stock_id) = fields.read_string() {
        record.items.push(StockLine { stock_id: stock_id.clone(), quantity: fields.read_integer()? });
        let quantity = fields.read_integer()?;
        record.refunded_items.extend((quantity > 0).then_some(StockLine { stock_id, quantity }));
    }
    Some(record)
}

fn parse_reservations(mut fields: ReplyFields) -> Option<proto::ListReservationsResponse> {
    let next_page_token = fields.read_string()?;
    let mut reservations = Vec::new();
    while let Some(request_id) = fields.read_string() {
        let (quantity, buyer) = (fields.read_integer()?, fields.read_string()?);
        reservations.push(proto::Reservation {
            request_id,
            quantity,
            buyer,
            expire_time: fields.read_timestamp(),
        });
    }
    Some(proto::ListReservationsResponse { reservations, next_page_token })
}
