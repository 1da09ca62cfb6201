//! Validates stock requests, and converts them to operations.

use crate::{
    model::{LeaseId, RequestError, check_text, limits},
    proto,
    proto::{StockLine, stock_operation::Operation as Request},
    server::fields,
    stock::{Action, Operation, OperationDetails, Precondition},
};

/// The TTL of a reservation whose `ttl` is unset.
const DEFAULT_TTL_MS: i64 = 15 * 60 * 1000;
/// Bounds the response to a `BatchStock` that lists reservations.
const MAX_BATCH_RESERVATIONS: usize = 10_000;

pub fn parse_operation(request: Request) -> Result<Operation, RequestError> {
    match request {
        Request::Decr(request) => {
            let sale =
                build_sale(Action::Sell, request.stock_id, request.quantity, request.items, request.buyer)?;
            with_lock_options(with_request_id(sale, request.request_id)?, request.wait, &request.lease_id)
        }
        Request::Reserve(request) => {
            let action = Action::Reserve { ttl_ms: parse_ttl_ms(request.ttl)?.unwrap_or(DEFAULT_TTL_MS) };
            let mut reservation = with_request_id(
                build_sale(action, request.stock_id, request.quantity, request.items, request.buyer)?,
                request.request_id,
            )?;
            if reservation.request_id.is_empty() {
                reservation.request_id = uuid::Uuid::new_v4().to_string();
            }
            with_lock_options(reservation, request.wait, &request.lease_id)
        }
        Request::Incr(request) => {
            let restock = build_item_operation(
                Action::Restock,
                request.stock_id,
                check_quantity("quantity", request.quantity, 1)?,
            )?;
            with_lock_options(with_request_id(restock, request.request_id)?, request.wait, &request.lease_id)
        }
        Request::Set(request) => {
            let precondition = match (request.expected, request.overwrite) {
                (None, false) => Precondition::Absent,
                (None, true) => Precondition::None,
                (Some(expected), false) => {
                    Precondition::Equals(check_quantity("expected", expected, -limits::MAX_QUANTITY)?)
                }
                (Some(_), true) => {
                    return Err(RequestError::invalid("overwrite", "is set, and so is expected; give one"));
                }
            };
            let basis = proto::StockBasis::try_from(request.basis).map_err(|_| {
                RequestError::invalid(
                    "basis",
                    format_args!("is {}; give STOCK_BASIS_AVAILABLE or STOCK_BASIS_ON_HAND", request.basis),
                )
            })?;
            let set = build_item_operation(
                Action::Set(precondition, basis),
                request.stock_id,
                check_quantity("quantity", request.quantity, 0)?,
            )?;
            with_lock_options(with_request_id(set, request.request_id)?, request.wait, &request.lease_id)
        }
        Request::Get(request) => build_item_operation(Action::Get, request.stock_id, 0),
        Request::Lookup(request) => {
            build_request_operation(Action::Lookup, request.stock_id, request.request_id)
        }
        Request::Update(request) => {
            let action = Action::Update { ttl_ms: parse_ttl_ms(request.ttl)? };
            check_optional_id("update_id", &request.update_id)?;
            let update = build_request_operation(action, request.stock_id, request.request_id)?;
            let update = with_items(Operation { is_cart: true, ..update }, request.items, request.update_id)?;
            with_lock_options(update, request.wait, &request.lease_id)
        }
        Request::Refund(request) => {
            let action = if request.items.is_empty() { Action::Refund } else { Action::PartialRefund };
            if action == Action::PartialRefund || !request.refund_id.is_empty() {
                check_text("refund_id", &request.refund_id, limits::MAX_ID_BYTES)?;
            }
            let refund = build_request_operation(action, request.stock_id, request.request_id)?;
            with_lock_options(
                with_items(refund, request.items, request.refund_id)?,
                request.wait,
                &request.lease_id,
            )
        }
        Request::Confirm(request) => {
            let confirmation =
                build_request_operation(Action::Confirm, request.stock_id, request.request_id)?;
            with_lock_options(
                with_items(confirmation, request.items, String::new())?,
                request.wait,
                &request.lease_id,
            )
        }
        Request::Adjust(request) => {
            if check_quantity("delta", request.delta, -limits::MAX_QUANTITY)? == 0 {
                return Err(RequestError::invalid(
                    "delta",
                    "is 0; give a negative or a positive number of units",
                ));
            }
            check_optional_id("buyer", &request.buyer)?;
            check_optional_id("reason", &request.reason)?;
            let adjustment = Operation {
                buyer: request.buyer,
                details: Some(Box::new(OperationDetails { reason: request.reason, ..Default::default() })),
                ..build_item_operation(Action::Adjust, request.stock_id, request.delta)?
            };
            with_lock_options(
                with_request_id(adjustment, request.request_id)?,
                request.wait,
                &request.lease_id,
            )
        }
        Request::ListReservations(request) => {
            let (after_expiry_ms, request_id) = parse_reservation_page_token(&request.page_token)?;
            let (action, size) =
                (Action::ListReservations { after_expiry_ms }, parse_page_size(request.page_size)?);
            Ok(Operation { request_id, ..build_item_operation(action, request.stock_id, size as i64)? })
        }
        Request::Cancel(request) => with_lock_options(
            build_request_operation(Action::Cancel, request.stock_id, request.request_id)?,
            request.wait,
            &request.lease_id,
        ),
        Request::SetBuyerLimit(request) => with_lock_options(
            build_item_operation(
                Action::Limit,
                request.stock_id,
                check_quantity("limit", request.limit, 0)?,
            )?,
            request.wait,
            &request.lease_id,
        ),
        Request::Delete(request) => with_lock_options(
            build_item_operation(Action::Delete, request.stock_id, 0)?,
            request.wait,
            &request.lease_id,
        ),
    }
}

/// Validates `request`, and returns its effective page size.
pub fn parse_list_page_size(request: &proto::ListStockRequest) -> Result<usize, RequestError> {
    check_optional_id("prefix", &request.prefix)?;
    parse_page_size(request.page_size)
}

pub fn check_batch_page_sizes(operations: &[proto::StockOperation]) -> Result<(), RequestError> {
    let page_sizes = operations.iter().filter_map(|entry| match &entry.operation {
        Some(Request::ListReservations(request)) => parse_page_size(request.page_size).ok(),
        _ => None,
    });
    let (total, limit) = (page_sizes.sum::<usize>(), MAX_BATCH_RESERVATIONS);
    if total <= limit {
        return Ok(());
    }
    let problem = format!("lists up to {total} reservations; the sum of page_size is limited to {limit}");
    Err(RequestError::invalid("operations", problem).with("limit", limit))
}

/// A token is the expiry time and the request id of the previous page's last reservation.
fn parse_reservation_page_token(token: &str) -> Result<(i64, String), RequestError> {
    if token.is_empty() {
        return Ok((0, String::new()));
    }
    let position = token.split_once(':').and_then(|(expiry, request_id)| {
        let expiry_ms = expiry.parse().ok().filter(|millis| (1..=limits::MAX_QUANTITY).contains(millis))?;
        (request_id.len() <= limits::MAX_ID_BYTES).then(|| (expiry_ms, request_id.into()))
    });
    position
        .ok_or_else(|| RequestError::invalid("page_token", "is not the next_page_token of an earlier page"))
}

fn parse_ttl_ms(ttl: Option<prost_types::Duration>) -> Result<Option<i64>, RequestError> {
    match fields::parse_duration("ttl", ttl, limits::MAX_RESERVATION_TTL)? {
        Some(ttl) if ttl.is_zero() => {
            Err(RequestError::invalid("ttl", "is zero; give how long the reservation lasts"))
        }
        ttl => Ok(ttl.map(|ttl| ttl.as_nanos().div_ceil(1_000_000) as i64)),
    }
}

fn parse_page_size(size: i32) -> Result<usize, RequestError> {
    let limit = limits::MAX_STOCK_PAGE_SIZE;
    match usize::try_from(size) {
        Ok(0) => Ok(100),
        Ok(size) if size <= limit => Ok(size),
        _ => Err(RequestError::invalid("page_size", format_args!("is {size}; give 1 to {limit}"))
            .with("limit", limit)),
    }
}

fn check_quantity(field: &str, number: i64, min: i64) -> Result<i64, RequestError> {
    let max = limits::MAX_QUANTITY;
    if (min..=max).contains(&number) {
        return Ok(number);
    }
    Err(RequestError::invalid(field, format_args!("is {number}; give {min} to {max}")).with("limit", max))
}

fn check_optional_id(field: &str, text: &str) -> Result<(), RequestError> {
    if text.is_empty() { Ok(()) } else { check_text(field, text, limits::MAX_ID_BYTES) }
}

fn build_item_operation(action: Action, stock_id: String, quantity: i64) -> Result<Operation, RequestError> {
    check_text("stock_id", &stock_id, limits::MAX_ID_BYTES)?;
    Ok(Operation::new(action, vec![StockLine { stock_id, quantity }]))
}

fn build_request_operation(
    action: Action,
    stock_id: String,
    request_id: String,
) -> Result<Operation, RequestError> {
    let operation = build_item_operation(action, stock_id, 0)?;
    check_text("request_id", &request_id, limits::MAX_ID_BYTES)?;
    Ok(Operation { request_id, ..operation })
}

fn build_sale(
    action: Action,
    stock_id: String,
    quantity: i64,
    items: Vec<StockLine>,
    buyer: String,
) -> Result<Operation, RequestError> {
    check_optional_id("buyer", &buyer)?;
    let operation = match (items.is_empty(), stock_id.is_empty() && quantity == 0) {
        (true, false) => build_item_operation(action, stock_id, check_quantity("quantity", quantity, 1)?)?,
        (false, true) => Operation { is_cart: true, ..Operation::new(action, merge_cart_lines(items)?) },
        (true, true) => {
            return Err(RequestError::invalid(
                "stock_id",
                "is empty, and so is items; give an item or a cart",
            ));
        }
        (false, false) => {
            return Err(RequestError::invalid("items", "is set, and so is stock_id or quantity; give one"));
        }
    };
    Ok(Operation { buyer, ..operation })
}

/// Adds up the lines of each item, so that 2 + 2 is checked as 4.
fn merge_cart_lines(items: Vec<StockLine>) -> Result<Vec<StockLine>, RequestError> {
    let (count, limit) = (items.len(), limits::MAX_CART_LINES);
    if count > limit {
        return Err(RequestError::invalid("items", format_args!("has {count} lines; the limit is {limit}"))
            .with("limit", limit));
    }
    let mut lines: Vec<StockLine> = Vec::with_capacity(count);
    for item in items {
        check_text("items.stock_id", &item.stock_id, limits::MAX_ID_BYTES)?;
        check_quantity("items.quantity", item.quantity, 1)?;
        match lines.iter_mut().find(|line| line.stock_id == item.stock_id) {
            Some(line) => line.quantity = check_quantity("items.quantity", line.quantity + item.quantity, 1)?,
            None => lines.push(item),
        }
    }
    Ok(lines)
}

/// For an operation on an earlier request. `change_id` is its `update_id` or `refund_id`.
fn with_items(
    mut operation: Operation,
    items: Vec<StockLine>,
    change_id: String,
) -> Result<Operation, RequestError> {
    if !items.is_empty() || !change_id.is_empty() {
        let details = OperationDetails { items: merge_cart_lines(items)?, change_id, ..Default::default() };
        operation.details = Some(Box::new(details));
        operation.set_locked_items(std::iter::empty())?;
    }
    Ok(operation)
}

/// For a write that is idempotent only with a `request_id`.
fn with_request_id(operation: Operation, request_id: String) -> Result<Operation, RequestError> {
    check_optional_id("request_id", &request_id)?;
    Ok(Operation { is_idempotent: !request_id.is_empty(), request_id, ..operation })
}

fn with_lock_options(
    operation: Operation,
    wait: Option<prost_types::Duration>,
    lease_id: &str,
) -> Result<Operation, RequestError> {
    let wait = fields::parse_wait(wait)?;
    let lease = (!lease_id.is_empty())
        .then(|| LeaseId::parse(lease_id).ok_or_else(|| fields::build_unknown_lease_error("lease_id")));
    Ok(Operation { wait, lease: lease.transpose()?, ..operation })
}
