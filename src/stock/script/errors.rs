//! Converts the batch script's error replies to request errors.

use std::fmt::Write;

use super::{fields::ReplyFields, reply_code::ReplyCode};
use crate::{
    model::{Reason, RequestError, limits},
    proto::{RequestKind, RequestState},
    stock::operation::{Action, Operation, sort_lines},
};

/// Clients reject trailers over 8 KB, which hold an error's message twice and its details in base64. These
/// bound the part of each that lists a cart's items.
const MAX_ITEM_MESSAGE_BYTES: usize = 400;
const MAX_ITEM_DETAIL_BYTES: usize = 3_000;

pub(super) fn parse_error(
    code: ReplyCode,
    mut fields: ReplyFields,
    operation: &Operation,
) -> Option<RequestError> {
    let (named_id, request_id) = (operation.get_first_stock_id(), &operation.request_id);
    let build_error =
        |id: &str, reason, message: String| RequestError::new(reason, message).with("stock_id", id);
    Some(match code {
        ReplyCode::InsufficientStock => parse_insufficient_stock(fields, operation)?,
        ReplyCode::StockExists => {
            let remaining = fields.read_integer()?;
            let message = format!(
                "item {named_id:?} exists, with {remaining} left; to change it, give expected or overwrite"
            );
            build_error(named_id, Reason::StockExists, message).with("remaining", remaining)
        }
        ReplyCode::StockChanged => {
            let remaining = fields.read_integer()?;
            let message =
                format!("item {named_id:?} has {remaining} left, not what was expected; read it again");
            build_error(named_id, Reason::StockChanged, message).with("remaining", remaining)
        }
        ReplyCode::OpenReservations => {
            let reserved = fields.read_integer()?;
            let message = format!(
                "item {named_id:?} has {reserved} units in open reservations; set basis to STOCK_BASIS_ON_HAND \
                 (--basis on-hand) if quantity includes them, or to STOCK_BASIS_AVAILABLE (--basis available) if not"
            );
            build_error(named_id, Reason::OpenReservations, message).with("reserved", reserved)
        }
        ReplyCode::SaleCancelled => {
            let state = RequestState::try_from(fields.read_enum()?).ok()?;
            let description = match state {
                RequestState::Refunded => "was refunded",
                RequestState::Cancelled => "was cancelled",
                RequestState::Lapsed => "expired before it was confirmed",
                _ => "was refunded or cancelled before it arrived",
            };
            let message = format!("request {request_id:?} {description}; to buy again, use a new request_id");
            build_error(named_id, Reason::SaleCancelled, message).with("state", state.as_str_name())
        }
        ReplyCode::WrongKind => {
            let (expected, actual) =
                (describe_kind(fields.read_enum()?)?, describe_kind(fields.read_enum()?)?);
            let message = format!(
                "request {request_id:?} was {actual}, not {expected}; give the request_id of {expected}"
            );
            build_error(named_id, Reason::RequestIdReused, message)
        }
        ReplyCode::ReservationConfirmed => {
            let qualifier =
                if operation.action == Action::Confirm { " with other items or quantities" } else { "" };
            let message =
                format!("reservation {request_id:?} is confirmed{qualifier}; RefundStock undoes it");
            build_error(named_id, Reason::ReservationConfirmed, message)
        }
        ReplyCode::UnknownReservation => {
            let message =
                format!("no reservation {request_id:?} of this item is on record; reserve it first");
            build_error(named_id, Reason::UnknownReservation, message)
        }
        ReplyCode::UnknownSale => {
            let message = match fields.read_integer()? {
                1 => format!(
                    "reservation {request_id:?} is not confirmed; UpdateReservation releases part of it"
                ),
                _ => format!(
                    "no sale {request_id:?} of this item is on record; AdjustStock restores a return that \
                     arrives after --request-id-ttl"
                ),
            };
            build_error(named_id, Reason::UnknownSale, message)
        }
        ReplyCode::ChangeIdReused => {
            let field = if matches!(operation.action, Action::Refund | Action::PartialRefund) {
                "refund_id"
            } else {
                "update_id"
            };
            let message = format!(
                "{field} {:?} was used on request {request_id:?} with other arguments; use a new {field}",
                operation.details.as_ref()?.change_id
            );
            build_error(named_id, Reason::RequestIdReused, message)
        }
        ReplyCode::RefundLimitReached => {
            let limit = fields.read_integer()?;
            let message = format!(
                "sale {request_id:?} is at the limit of {limit} partial refunds; refund the rest without items"
            );
            build_error(named_id, Reason::LimitReached, message).with("limit", limit)
        }
        ReplyCode::LogFull => {
            let (key, limit) = (fields.read_string()?, fields.read_integer()?);
            let message = format!(
                "the sale log {key:?} is at its limit of {limit} entries (--stock-log-limit); \
                 each of its consumer groups must read and acknowledge them"
            );
            RequestError::new(Reason::LimitReached, message).with("limit", limit)
        }
        _ => {
            let id = fields.read_string()?;
            parse_item_error(code, &id, fields, operation)?.with("stock_id", id)
        }
    })
}

/// Parses the errors that name an item, which may be any item of a cart.
fn parse_item_error(
    code: ReplyCode,
    id: &str,
    mut fields: ReplyFields,
    operation: &Operation,
) -> Option<RequestError> {
    let max_quantity = limits::MAX_QUANTITY;
    Some(match code {
        ReplyCode::UnknownStock => {
            RequestError::new(Reason::UnknownStock, format!("there is no item {id:?}; SetStock creates it"))
        }
        ReplyCode::CartItemDeleted => RequestError::new(
            Reason::UnknownStock,
            format!(
                "item {id:?} was deleted after this cart was ordered; give items without it, or cancel the order"
            ),
        ),
        ReplyCode::RolledBack => RequestError::new(
            Reason::StockRolledBack,
            format!(
                "Redis lost acknowledged writes, and item {id:?} has not been recounted since; recount it with \
                 SetStock, or run `lockusher stock accept-rollback`"
            ),
        ),
        ReplyCode::StockCorrupt => RequestError::new(
            Reason::StockCorrupt,
            format!(
                "the Redis value of item {id:?} is not an integer from -{max_quantity} to {max_quantity}; correct or delete it in Redis"
            ),
        ),
        ReplyCode::Overflow => {
            let field = match operation.action {
                Action::Refund | Action::Cancel => "request_id",
                Action::PartialRefund | Action::Confirm | Action::Update { .. } => "items",
                Action::Adjust => "delta",
                _ => "quantity",
            };
            RequestError::invalid(
                field,
                format_args!("would take item {id:?} past the limit of {max_quantity}"),
            )
            .with("limit", max_quantity)
        }
        ReplyCode::Shortfall => {
            let (quantity, on_hand, shortfall) =
                (fields.read_integer()?, fields.read_integer()?, fields.read_integer()?);
            let message = format!(
                "item {id:?} has {on_hand} on hand after a recount, but the reservation is for {quantity}; it \
                 stays open: add stock and confirm again, or cancel it"
            );
            RequestError::new(Reason::InsufficientStock, message)
                .with("remaining", on_hand)
                .with("quantity", quantity)
                .with("shortfall", shortfall)
        }
        ReplyCode::QuantityExceeded => {
            let (quantity, limit) = (fields.read_integer()?, fields.read_integer()?);
            let state =
                if operation.action == Action::Confirm { "reserved" } else { "sold and not yet refunded" };
            let message = format!(
                "items has {quantity} of item {id:?}, but request {:?} has {limit} {state}; nothing was changed",
                operation.request_id
            );
            RequestError::new(Reason::QuantityExceeded, message)
                .with("quantity", quantity)
                .with("limit", limit)
        }
        ReplyCode::BuyerRequired => {
            let limit = fields.read_integer()?;
            RequestError::invalid(
                "buyer",
                format_args!("is empty, but item {id:?} has a limit of {limit} for each buyer"),
            )
        }
        ReplyCode::BuyerLimitReached => {
            let (limit, bought) = (fields.read_integer()?, fields.read_integer()?);
            let message = format!(
                "item {id:?} has a limit of {limit} for each buyer, and this buyer has {bought}; nothing was taken"
            );
            RequestError::new(Reason::BuyerLimitReached, message).with("limit", limit).with("bought", bought)
        }
        ReplyCode::RequestIdReused => {
            let (kind, quantity) = (describe_kind(fields.read_enum()?)?, fields.read_integer()?);
            let suffix = if fields.read_integer()? == 1 { " in a cart" } else { "" };
            let message = format!(
                "request_id {:?} was used on this item for {kind} of {quantity}{suffix}, which differs from this \
                 request in kind, items, quantity, basis or buyer; use a new request_id",
                operation.request_id
            );
            RequestError::new(Reason::RequestIdReused, message)
        }
        _ => return None,
    })
}

fn describe_kind(code: i32) -> Option<&'static str> {
    Some(match RequestKind::try_from(code).ok()? {
        // The record of a refund that preceded its sale has no kind.
        RequestKind::Unspecified => "a refund",
        RequestKind::Sale => "a sale",
        RequestKind::Restock => "a restock",
        RequestKind::Set => "a SetStock",
        RequestKind::Reservation => "a reservation",
        RequestKind::Adjustment => "an adjustment",
    })
}

/// Lists every item with too little stock: by id as far as gRPC's trailers allow, and always by its cart index.
fn parse_insufficient_stock(mut fields: ReplyFields, operation: &Operation) -> Option<RequestError> {
    let lines = match operation.action {
        Action::Update { .. } => sort_lines(operation.get_items()),
        _ => sort_lines(&operation.lines),
    };
    let mut error = RequestError::new(Reason::InsufficientStock, "");
    let (mut cart_indexes, mut omitted_count, mut detail_bytes) = (Vec::new(), 0, 0);
    while let Some(index) = fields.read_integer() {
        let (cart_index, line) = *lines.get(usize::try_from(index).ok()?)?;
        let (id, requested, remaining) = (&line.stock_id, line.quantity.abs(), fields.read_integer()?);
        if error.message.len() < MAX_ITEM_MESSAGE_BYTES {
            _ = write!(error.message, "item {id:?} has {remaining} left, and {requested} were requested; ");
        } else {
            omitted_count += 1;
        }
        if cart_indexes.is_empty() {
            error = error.with("stock_id", id).with("remaining", remaining).with("quantity", requested);
        }
        detail_bytes += id.len() + 20;
        if operation.is_cart && detail_bytes < MAX_ITEM_DETAIL_BYTES {
            error = error.with(format!("remaining.{id}"), remaining);
        }
        cart_indexes.push(cart_index);
    }
    if omitted_count > 0 {
        _ = write!(error.message, "{omitted_count} more items have too little stock, as the details show; ");
    }
    error.message.push_str("nothing was taken");
    if !operation.is_cart {
        return Some(error);
    }
    cart_indexes.sort_unstable();
    Some(error.with("short_items", Vec::from_iter(cart_indexes.iter().map(usize::to_string)).join(",")))
}
