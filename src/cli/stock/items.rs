//! The commands that read and manage items.

use super::args::{Basis, QuantityArgs, WriteOptions, connect_service};
use crate::{
    cli::{client::Client, output},
    model::limits::MAX_STOCK_PAGE_SIZE,
    proto::{
        AcceptRollbackRequest, AdjustStockRequest, DeleteStockRequest, GetStockRequest, IncrStockRequest,
        ListStockRequest, ListStockResponse, SetBuyerLimitRequest, SetStockRequest, StockSummary,
    },
};

/// Prints `response` as JSON, or else `rows` as a table.
pub fn print_response<const COLUMNS: usize>(
    client: &Client,
    response: &impl prost::Message,
    header: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> anyhow::Result<()> {
    if client.json { output::print_message(response) } else { Ok(output::print_table(header, rows)?) }
}

/// Prints the response to a write, with a row for each item and its `remaining`.
pub fn print_write_response(
    client: &Client,
    response: &impl prost::Message,
    items: impl IntoIterator<Item = (String, Option<i64>)>,
    is_replay: bool,
) -> anyhow::Result<()> {
    let rows =
        items.into_iter().map(|(id, remaining)| [id, format_remaining(remaining), format_flag(is_replay)]);
    print_response(client, response, ["ITEM", "REMAINING", "REPLAYED"], rows)
}

pub fn format_remaining(remaining: Option<i64>) -> String {
    remaining.map_or("deleted".into(), |remaining| remaining.to_string())
}

pub fn format_flag(flag: bool) -> String {
    if flag { "yes" } else { "no" }.into()
}

fn print_shortfall(client: &Client, stock_id: &str, shortfall: i64) -> anyhow::Result<()> {
    if shortfall > 0 && !client.json {
        output::print_text(&format!(
            "Shortfall: {shortfall} reserved units of item {stock_id:?} are not on hand\n"
        ))?;
    }
    Ok(())
}

/// Sends a write to one item, and prints its response. `$quantity` is the request's field for the quantity.
macro_rules! write_item {
    ($args:expr, $method:ident, $request:ident { $quantity:ident $(, $field:ident)* }) => {{
        let QuantityArgs { stock_id, quantity, request_id, options } = $args;
        let ((wait, lease_id), request_id) = (options.get_lock_fields()?, request_id.get_or_generate());
        let request = $request {
            stock_id: stock_id.clone(),
            $quantity: *quantity,
            request_id: request_id.clone(),
            wait,
            lease_id,
            $($field,)*
        };
        let mut service = connect_service(&options.client).await?;
        let response = options.send_request(Some(&request_id), service.$method(request)).await?;
        let item = (stock_id.clone(), response.remaining);
        print_write_response(&options.client, &response, [item], response.replayed).map(|()| response)
    }};
}

pub async fn set_stock(
    args: QuantityArgs,
    expected: Option<i64>,
    overwrite: bool,
    basis: Option<Basis>,
) -> anyhow::Result<()> {
    let basis = Basis::to_proto(basis);
    let response = write_item!(&args, set_stock, SetStockRequest { quantity, expected, overwrite, basis })?;
    print_shortfall(&args.options.client, &args.stock_id, response.shortfall)
}

pub async fn add_stock(args: QuantityArgs) -> anyhow::Result<()> {
    write_item!(&args, incr_stock, IncrStockRequest { quantity }).map(drop)
}

pub async fn adjust_stock(args: QuantityArgs, reason: String, buyer: String) -> anyhow::Result<()> {
    write_item!(&args, adjust_stock, AdjustStockRequest { delta, reason, buyer }).map(drop)
}

pub async fn set_buyer_limit(stock_id: String, limit: i64, options: WriteOptions) -> anyhow::Result<()> {
    let (wait, lease_id) = options.get_lock_fields()?;
    let request = SetBuyerLimitRequest { stock_id: stock_id.clone(), limit, wait, lease_id };
    let mut service = connect_service(&options.client).await?;
    let response = options.send_request(None, service.set_buyer_limit(request)).await?;
    let row = [
        stock_id,
        format_remaining(response.remaining),
        if limit == 0 { "none".into() } else { limit.to_string() },
    ];
    print_response(&options.client, &response, ["ITEM", "REMAINING", "LIMIT"], [row])
}

pub async fn delete_stock(stock_id: String, options: WriteOptions) -> anyhow::Result<()> {
    let (wait, lease_id) = options.get_lock_fields()?;
    let request = DeleteStockRequest { stock_id: stock_id.clone(), wait, lease_id };
    let mut service = connect_service(&options.client).await?;
    let response = options.send_request(None, service.delete_stock(request)).await?;
    print_response(
        &options.client,
        &response,
        ["ITEM", "DELETED"],
        [[stock_id, format_flag(response.deleted())]],
    )
}

pub async fn get_stock(stock_id: String, client: Client) -> anyhow::Result<()> {
    let mut service = connect_service(&client).await?;
    let item = client.call(service.get_stock(GetStockRequest { stock_id: stock_id.clone() })).await?;
    let row =
        [stock_id.clone(), item.remaining().to_string(), item.reserved().to_string(), item.lock_name.clone()];
    print_response(&client, &item, ["ITEM", "REMAINING", "RESERVED", "LOCK"], [row])?;
    print_shortfall(&client, &stock_id, item.shortfall)
}

pub async fn accept_rollback(client: Client) -> anyhow::Result<()> {
    let mut service = connect_service(&client).await?;
    let response = client.call(service.accept_rollback(AcceptRollbackRequest {})).await?;
    if client.json {
        return output::print_message(&response);
    }
    Ok(output::print_text(match response.accepted() {
        true => "Accepted the rollback. All items are for sale at their present counts.\n",
        false => "No item is rolled back.\n",
    })?)
}

/// Returns the items of all pages, sorted by id.
pub async fn fetch_all_items(prefix: String, client: &Client) -> anyhow::Result<Vec<StockSummary>> {
    let mut service = connect_service(client).await?;
    let mut request =
        ListStockRequest { prefix, page_size: MAX_STOCK_PAGE_SIZE as i32, page_token: String::new() };
    let mut items = Vec::new();
    loop {
        let page = client.call(service.list_stock(request.clone())).await?;
        items.extend(page.items);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    items.sort_by(|a, b| a.stock_id.cmp(&b.stock_id));
    items.dedup_by(|a, b| a.stock_id == b.stock_id);
    Ok(items)
}

pub async fn list_stock(prefix: String, client: Client) -> anyhow::Result<()> {
    let listing = ListStockResponse { items: fetch_all_items(prefix, &client).await?, ..Default::default() };
    let rows = listing.items.iter().map(|item| {
        let remaining = if item.corrupt { "corrupt".into() } else { item.remaining().to_string() };
        [item.stock_id.clone(), remaining, item.reserved().to_string()]
    });
    print_response(&client, &listing, ["ITEM", "REMAINING", "RESERVED"], rows)?;
    listing.items.iter().try_for_each(|item| print_shortfall(&client, &item.stock_id, item.shortfall))
}
