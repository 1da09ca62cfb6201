//! The arguments that several stock commands share, and how a write is sent.

use std::{
    env, fs,
    io::{self, Read},
    path::Path,
    time::Duration,
};

use anyhow::Context;
use tonic::{Code, Response, Status};

use crate::{
    cli::{
        client::{Client, JsonFormattedError, RESPONSE_TIMEOUT, call_with_timeout},
        output,
        run::LEASE_VARIABLE,
    },
    client::Connection,
    config::parse_duration,
    model::status::JsonError,
    proto::{StockBasis, StockLine, stock_service_client::StockServiceClient, to_proto_duration},
};

pub type StockService = StockServiceClient<Connection>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Basis {
    /// The quantity excludes reserved units
    Available,
    /// The quantity includes reserved units, as a warehouse count does
    OnHand,
}

impl Basis {
    pub fn to_proto(basis: Option<Self>) -> i32 {
        i32::from(match basis {
            None => StockBasis::Unspecified,
            Some(Self::Available) => StockBasis::Available,
            Some(Self::OnHand) => StockBasis::OnHand,
        })
    }

    /// Returns the quantity that a `SetStock` on this basis would leave unchanged.
    pub fn compute_quantity(self, remaining: i64, reserved: i64, shortfall: i64) -> i64 {
        if self == Self::OnHand { remaining + reserved - shortfall } else { remaining }
    }
}

#[derive(clap::Args)]
pub struct QuantityArgs {
    /// The item
    pub stock_id: String,
    /// The number of units
    #[arg(allow_negative_numbers = true)]
    pub quantity: i64,
    #[command(flatten)]
    pub request_id: RequestIdArg,
    #[command(flatten)]
    pub options: WriteOptions,
}

#[derive(clap::Args)]
pub struct OrderArgs {
    /// Another line, which makes the order a cart. Repeatable
    #[arg(long = "item", value_name = "ID=N", value_parser = parse_line)]
    pub other_lines: Vec<StockLine>,
    /// The buyer. An item with a buyer limit requires it
    #[arg(long, value_name = "ID")]
    pub buyer: Option<String>,
    #[command(flatten)]
    pub first_line: QuantityArgs,
}

/// Names an earlier sale or reservation.
#[derive(clap::Args)]
pub struct RequestArgs {
    /// The item, or any item of the cart
    pub stock_id: String,
    /// The request id of the sale or reservation
    pub request_id: String,
    #[command(flatten)]
    pub options: WriteOptions,
}

#[derive(clap::Args)]
pub struct ItemList {
    /// An item and its number of units. Repeatable
    #[arg(long = "item", value_name = "ID=N", value_parser = parse_line)]
    pub items: Vec<StockLine>,
}

#[derive(clap::Args)]
pub struct RequestIdArg {
    /// Makes the command idempotent: an id applies at most once [default: a new one]
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
}

impl RequestIdArg {
    pub fn get_or_generate(&self) -> String {
        self.request_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string())
    }
}

#[derive(clap::Args)]
pub struct WriteOptions {
    /// How long to wait for the item's lock
    #[arg(short, long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub wait: Duration,
    /// Write under the item's lock, which an enclosing `lockusher run` holds
    #[arg(long)]
    held: bool,
    #[command(flatten)]
    pub client: Client,
}

impl WriteOptions {
    /// Returns the `wait` and `lease_id` of a request.
    pub fn get_lock_fields(&self) -> anyhow::Result<(Option<prost_types::Duration>, String)> {
        let lease_id = self.held.then(|| env::var(LEASE_VARIABLE)).transpose().ok();
        let lease_id = lease_id.context("--held works only inside `lockusher run LOCK -- ...`")?;
        Ok((Some(to_proto_duration(self.wait)), lease_id.unwrap_or_default()))
    }

    /// `request_id` is the id that a retry needs, or `None` if the same command line is idempotent.
    pub async fn send_request<T>(
        &self,
        request_id: Option<&str>,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> anyhow::Result<T> {
        call_with_timeout(self.wait.saturating_add(RESPONSE_TIMEOUT), call).await.map_err(|status| {
            let may_have_applied = matches!(
                status.code(),
                Code::Unavailable | Code::Unknown | Code::DeadlineExceeded | Code::Cancelled | Code::Internal
            );
            let failure = self.client.build_error(&status);
            if !may_have_applied {
                return failure;
            }
            let flag = request_id.map(|id| format!(" with --request-id {id:?}")).unwrap_or_default();
            let advice = format!("It may have applied. To be sure, repeat it{flag}");
            if !self.client.json {
                return anyhow::anyhow!("{failure}\n{advice}");
            }
            let mut error = serde_json::json!(JsonError::from(&status));
            error["message"] = format!("{}. {advice}", error["message"].as_str().unwrap_or_default()).into();
            if let Some(request_id) = request_id {
                error["metadata"]["request_id"] = request_id.into();
            }
            JsonFormattedError(output::format_json(&error)).into()
        })
    }
}

pub async fn connect_service(client: &Client) -> anyhow::Result<StockService> {
    // The response to a full batch can exceed tonic's default limit of 4 MiB.
    Ok(StockServiceClient::new(client.connect().await?).max_decoding_message_size(usize::MAX))
}

/// Reads a file, or standard input for `-`. A byte order mark selects UTF-16 instead of UTF-8.
pub fn read_input_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    match path.to_str() {
        Some("-") => io::stdin().read_to_end(&mut bytes),
        _ => fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    }
    .with_context(|| format!("can't read {path:?}"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let line_number =
            text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
        anyhow::bail!(
            "line {line_number} of {path:?} is not UTF-8; in a spreadsheet, save the file as CSV UTF-8"
        );
    }
    Ok(text.into_owned())
}

fn parse_line(text: &str) -> Result<StockLine, String> {
    let line = text.rsplit_once('=').and_then(|(stock_id, quantity)| {
        Some(StockLine { stock_id: stock_id.into(), quantity: quantity.trim().parse().ok()? })
    });
    line.ok_or_else(|| "expected an item and a quantity, such as hat=2".into())
}
