//! `lockusher stock export`.

use anyhow::ensure;

use super::{args::Basis, csv_escape::escape_id, csv_rows::COLUMN_NAMES, items::fetch_all_items};
use crate::cli::{client::Client, output};

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print errors as JSON")))]
pub struct ExportArgs {
    /// Only ids that start with this
    prefix: Option<String>,
    /// Whether the quantities include reserved units
    #[arg(long, value_enum, default_value = "available")]
    basis: Basis,
    #[command(flatten)]
    client: Client,
}

pub async fn export_stock(args: ExportArgs) -> anyhow::Result<()> {
    let items = fetch_all_items(args.prefix.unwrap_or_default(), &args.client).await?;
    let (corrupt_items, items): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| item.corrupt);
    if args.basis == Basis::Available {
        let shortfall_ids =
            Vec::from_iter(items.iter().filter(|item| item.shortfall > 0).map(|item| &item.stock_id));
        ensure!(
            shortfall_ids.is_empty(),
            "these items have a shortfall, which an import of their available quantity would clear: \
             {shortfall_ids:?}; export with --basis on-hand"
        );
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMN_NAMES)?;
    for item in items {
        let quantity = args.basis.compute_quantity(item.remaining(), item.reserved(), item.shortfall);
        writer.write_record([&*escape_id(&item.stock_id), &quantity.to_string()])?;
    }
    output::print_text(&String::from_utf8(writer.into_inner()?)?)?;
    let corrupt_ids = Vec::from_iter(corrupt_items.into_iter().map(|item| item.stock_id));
    ensure!(
        corrupt_ids.is_empty(),
        "these items were left out, because their Redis values are not integers: {corrupt_ids:?}"
    );
    Ok(())
}
