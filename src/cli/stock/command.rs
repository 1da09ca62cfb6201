//! The subcommands of `lockusher stock`.

use std::{path::PathBuf, time::Duration};

use super::{
    args::{Basis, ItemList, OrderArgs, QuantityArgs, RequestArgs, RequestIdArg, WriteOptions},
    batch, export, import, items, orders,
};
use crate::{cli::client::Client, config::parse_duration};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show an item's remaining and reserved quantities
    Get {
        /// The item
        stock_id: String,
        #[command(flatten)]
        client: Client,
    },
    /// Create an item. To change one that exists, add --expected or --overwrite
    Set {
        /// Set the count only if N units remain
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        expected: Option<i64>,
        /// Set the count regardless of its current value
        #[arg(long, conflicts_with = "expected")]
        overwrite: bool,
        /// Whether the quantity includes reserved units. --overwrite requires it while units are reserved
        #[arg(long, value_enum)]
        basis: Option<Basis>,
        #[command(flatten)]
        args: QuantityArgs,
    },
    /// Add to an item's stock
    #[command(alias = "incr")]
    Add(QuantityArgs),
    /// Take from an item's stock, all or nothing
    #[command(alias = "decr")]
    Take(OrderArgs),
    /// Reserve stock until it is confirmed, cancelled or expired
    Reserve {
        /// How long the reservation can be confirmed [default: 15m]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        #[command(flatten)]
        args: OrderArgs,
    },
    /// Replace a reservation's items with those of --item, or change its expiry time
    Update {
        #[command(flatten)]
        items: ItemList,
        /// How long from now the reservation can be confirmed
        #[arg(long, value_name = "DURATION", value_parser = parse_duration, required_unless_present = "items")]
        ttl: Option<Duration>,
        /// Makes the command idempotent: an id applies at most once
        #[arg(long, value_name = "ID")]
        update_id: Option<String>,
        #[command(flatten)]
        args: RequestArgs,
    },
    /// Turn a reservation into a sale. With --item, sell only those units and release the rest
    Confirm {
        #[command(flatten)]
        items: ItemList,
        #[command(flatten)]
        args: RequestArgs,
    },
    /// Restore an unconfirmed reservation
    Cancel(RequestArgs),
    /// Restore a sale. With --item and --refund-id, restore only those units
    Refund {
        #[command(flatten)]
        items: ItemList,
        /// Names a partial refund: an id applies at most once
        #[arg(long, value_name = "ID", requires = "items")]
        refund_id: Option<String>,
        #[command(flatten)]
        args: RequestArgs,
    },
    /// Record a write-off or a late return
    Adjust {
        /// The item
        stock_id: String,
        /// The number of units to add; negative for a write-off
        #[arg(allow_negative_numbers = true)]
        delta: i64,
        /// The reason, for the sale log
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// The buyer who returned the units, whose count is reduced
        #[arg(long, value_name = "ID")]
        buyer: Option<String>,
        #[command(flatten)]
        request_id: RequestIdArg,
        #[command(flatten)]
        options: WriteOptions,
    },
    /// Show the state of a request id
    Lookup {
        /// The item, or any item of the cart
        stock_id: String,
        /// The request id
        request_id: String,
        #[command(flatten)]
        client: Client,
    },
    /// List an item's open reservations
    Reservations {
        /// The item
        stock_id: String,
        #[command(flatten)]
        client: Client,
    },
    /// Limit how much of an item each buyer may have
    Limit {
        /// The item
        stock_id: String,
        /// The maximum quantity per buyer. 0 removes the limit and the buyers' counts
        limit: i64,
        #[command(flatten)]
        options: WriteOptions,
    },
    /// Delete an item with its request records, reservations and buyer counts
    Delete {
        /// The item
        stock_id: String,
        #[command(flatten)]
        options: WriteOptions,
    },
    /// List the items
    #[command(alias = "ls")]
    List {
        /// Only ids that start with this
        prefix: Option<String>,
        #[command(flatten)]
        client: Client,
    },
    /// Send a BatchStock request from a JSON file, and print the response as JSON
    Batch {
        /// The file, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        client: Client,
    },
    /// Create items from a CSV file with the columns stock_id and quantity. To change those that exist, add
    /// --overwrite
    Import(import::ImportArgs),
    /// Print the items as CSV
    Export(export::ExportArgs),
    /// After Redis lost acknowledged writes, resume all items at their present counts
    AcceptRollback {
        #[command(flatten)]
        client: Client,
    },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Get { stock_id, client } => items::get_stock(stock_id, client).await,
        Command::Set { expected, overwrite, basis, args } => {
            items::set_stock(args, expected, overwrite, basis).await
        }
        Command::Add(args) => items::add_stock(args).await,
        Command::Take(args) => orders::take_stock(args).await,
        Command::Reserve { ttl, args } => orders::reserve_stock(args, ttl).await,
        Command::Update { items, ttl, update_id, args } => {
            orders::update_reservation(args, items.items, ttl, update_id.unwrap_or_default()).await
        }
        Command::Confirm { items, args } => orders::confirm_reservation(args, items.items).await,
        Command::Cancel(args) => orders::cancel_reservation(args).await,
        Command::Refund { items, refund_id, args } => {
            orders::refund_stock(args, items.items, refund_id.unwrap_or_default()).await
        }
        Command::Adjust { stock_id, delta, reason, buyer, request_id, options } => {
            let args = QuantityArgs { stock_id, quantity: delta, request_id, options };
            items::adjust_stock(args, reason.unwrap_or_default(), buyer.unwrap_or_default()).await
        }
        Command::Lookup { stock_id, request_id, client } => {
            orders::look_up_request(stock_id, request_id, client).await
        }
        Command::Reservations { stock_id, client } => orders::list_reservations(stock_id, client).await,
        Command::Limit { stock_id, limit, options } => items::set_buyer_limit(stock_id, limit, options).await,
        Command::Delete { stock_id, options } => items::delete_stock(stock_id, options).await,
        Command::List { prefix, client } => items::list_stock(prefix.unwrap_or_default(), client).await,
        Command::Batch { file, client } => batch::run_batch_file(&file, client).await,
        Command::Import(args) => import::import_stock(args).await,
        Command::Export(args) => export::export_stock(args).await,
        Command::AcceptRollback { client } => items::accept_rollback(client).await,
    }
}
