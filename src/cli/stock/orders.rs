//! The commands that place, change and show sales and reservations.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, SystemTime},
};

use super::{
    args::{OrderArgs, RequestArgs, connect_service},
    items::{format_flag, format_remaining, print_response, print_write_response},
};
use crate::{
    cli::client::Client,
    model::limits::MAX_STOCK_PAGE_SIZE,
    proto::{
        CancelReservationRequest, ConfirmReservationRequest, DecrStockRequest, ListReservationsRequest,
        ListReservationsResponse, LookupRequestRequest, RefundOutcome, RefundStockRequest,
        ReserveStockRequest, StockLine, UpdateReservationRequest, to_proto_duration,
    },
};

const RESERVATION_HEADER: [&str; 5] = ["ITEM", "REMAINING", "REPLAYED", "REQUEST", "EXPIRES"];

fn format_time(time: Option<prost_types::Timestamp>) -> String {
    let time = time.and_then(|time| SystemTime::try_from(time).ok());
    time.map_or("-".into(), |time| humantime::format_rfc3339_seconds(time).to_string())
}

/// Converts a name such as `REQUEST_STATE_NOT_FOUND` to `not found`.
fn format_enum_name(name: &str, prefix: &str) -> String {
    name.trim_prefix(prefix).to_lowercase().replace('_', " ")
}

fn format_optional(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.into()
}

/// Returns each item's `remaining`, sorted by id.
fn list_remaining(
    stock_id: &str,
    remaining: Option<i64>,
    by_item: &HashMap<String, i64>,
) -> BTreeMap<String, Option<i64>> {
    if by_item.is_empty() {
        return [(stock_id.into(), remaining)].into();
    }
    by_item.iter().map(|(id, &remaining)| (id.clone(), Some(remaining))).collect()
}

fn build_sale(args: &OrderArgs) -> anyhow::Result<DecrStockRequest> {
    let OrderArgs { other_lines, buyer, first_line } = args;
    let (stock_id, quantity) = (first_line.stock_id.clone(), first_line.quantity);
    let ((wait, lease_id), buyer) =
        (first_line.options.get_lock_fields()?, buyer.clone().unwrap_or_default());
    let request_id = first_line.request_id.get_or_generate();
    let sale = DecrStockRequest { request_id, wait, lease_id, buyer, ..Default::default() };
    Ok(match other_lines.is_empty() {
        true => DecrStockRequest { stock_id, quantity, ..sale },
        false => DecrStockRequest {
            items: [&[StockLine { stock_id, quantity }], &other_lines[..]].concat(),
            ..sale
        },
    })
}

pub async fn take_stock(args: OrderArgs) -> anyhow::Result<()> {
    let (sale, options) = (build_sale(&args)?, &args.first_line.options);
    let mut service = connect_service(&options.client).await?;
    let response = options.send_request(Some(&sale.request_id), service.decr_stock(sale.clone())).await?;
    let items = list_remaining(&sale.stock_id, response.remaining, &response.remaining_by_item);
    print_write_response(&options.client, &response, items, response.replayed)
}

/// Prints the response of `ReserveStock` or `UpdateReservation`, which have the same fields.
macro_rules! print_reservation {
    ($client:expr, $stock_id:expr, $response:ident) => {{
        let items = list_remaining($stock_id, $response.remaining, &$response.remaining_by_item);
        let rows = items.into_iter().map(|(id, remaining)| {
            let (request_id, expiry) = ($response.request_id.clone(), format_time($response.expire_time));
            [id, format_remaining(remaining), format_flag($response.replayed), request_id, expiry]
        });
        print_response($client, &$response, RESERVATION_HEADER, rows)
    }};
}

pub async fn reserve_stock(args: OrderArgs, ttl: Option<Duration>) -> anyhow::Result<()> {
    let DecrStockRequest { stock_id, quantity, request_id, wait, lease_id, buyer, items } =
        build_sale(&args)?;
    let (ttl, options) = (ttl.map(to_proto_duration), &args.first_line.options);
    let request = ReserveStockRequest { stock_id, quantity, request_id, wait, lease_id, buyer, items, ttl };
    let mut service = connect_service(&options.client).await?;
    let response =
        options.send_request(Some(&request.request_id), service.reserve_stock(request.clone())).await?;
    print_reservation!(&options.client, &request.stock_id, response)
}

/// Sends a write that names an earlier request, and returns its response.
macro_rules! write_request {
    ($args:expr, $method:ident, $request:ident { $($field:ident),* }) => {{
        let RequestArgs { stock_id, request_id, options } = $args;
        let (wait, lease_id) = options.get_lock_fields()?;
        let request = $request { stock_id: stock_id.clone(), request_id: request_id.clone(), wait, lease_id, $($field),* };
        let mut service = connect_service(&options.client).await?;
        options.send_request(None, service.$method(request)).await?
    }};
}

pub async fn update_reservation(
    args: RequestArgs,
    items: Vec<StockLine>,
    ttl: Option<Duration>,
    update_id: String,
) -> anyhow::Result<()> {
    let ttl = ttl.map(to_proto_duration);
    let response =
        write_request!(&args, update_reservation, UpdateReservationRequest { items, ttl, update_id });
    print_reservation!(&args.options.client, &args.stock_id, response)
}

pub async fn confirm_reservation(args: RequestArgs, items: Vec<StockLine>) -> anyhow::Result<()> {
    let response = write_request!(&args, confirm_reservation, ConfirmReservationRequest { items });
    print_write_response(
        &args.options.client,
        &response,
        [(args.stock_id, response.remaining)],
        response.replayed,
    )
}

pub async fn cancel_reservation(args: RequestArgs) -> anyhow::Result<()> {
    let response = write_request!(&args, cancel_reservation, CancelReservationRequest {});
    print_outcome(args, &response, response.remaining, response.outcome())
}

pub async fn refund_stock(args: RequestArgs, items: Vec<StockLine>, refund_id: String) -> anyhow::Result<()> {
    let response = write_request!(&args, refund_stock, RefundStockRequest { items, refund_id });
    print_outcome(args, &response, response.remaining, response.outcome())
}

fn print_outcome(
    args: RequestArgs,
    response: &impl prost::Message,
    remaining: Option<i64>,
    outcome: RefundOutcome,
) -> anyhow::Result<()> {
    let row = [
        args.stock_id,
        format_remaining(remaining),
        format_enum_name(outcome.as_str_name(), "REFUND_OUTCOME_"),
    ];
    print_response(&args.options.client, response, ["ITEM", "REMAINING", "OUTCOME"], [row])
}

pub async fn look_up_request(stock_id: String, request_id: String, client: Client) -> anyhow::Result<()> {
    let mut service = connect_service(&client).await?;
    let request = LookupRequestRequest { stock_id: stock_id.clone(), request_id };
    let record = client.call(service.lookup_request(request)).await?;
    let placeholder = [StockLine { stock_id, quantity: 0 }];
    let lines = if record.items.is_empty() { &placeholder[..] } else { &record.items };
    let rows = lines.iter().map(|line| {
        let refund = record.refunded_items.iter().find(|refund| refund.stock_id == line.stock_id);
        [
            line.stock_id.clone(),
            line.quantity.to_string(),
            refund.map_or(0, |refund| refund.quantity).to_string(),
            format_enum_name(record.kind().as_str_name(), "REQUEST_KIND_").replace("unspecified", "-"),
            format_enum_name(record.state().as_str_name(), "REQUEST_STATE_"),
            format_optional(&record.buyer),
            format_time(record.update_time),
        ]
    });
    print_response(
        &client,
        &record,
        ["ITEM", "QUANTITY", "REFUNDED", "KIND", "STATE", "BUYER", "UPDATED"],
        rows,
    )
}

pub async fn list_reservations(stock_id: String, client: Client) -> anyhow::Result<()> {
    let mut service = connect_service(&client).await?;
    let mut request = ListReservationsRequest {
        stock_id,
        page_size: MAX_STOCK_PAGE_SIZE as i32,
        page_token: String::new(),
    };
    let mut listing = ListReservationsResponse::default();
    loop {
        let page = client.call(service.list_reservations(request.clone())).await?;
        listing.reservations.extend(page.reservations);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    let rows = listing.reservations.iter().map(|entry| {
        [
            entry.request_id.clone(),
            entry.quantity.to_string(),
            format_optional(&entry.buyer),
            format_time(entry.expire_time),
        ]
    });
    print_response(&client, &listing, ["REQUEST", "QUANTITY", "BUYER", "EXPIRES"], rows)
}
