//! `lockusher stock import`.
//!
//! Every row is a `SetStock` whose request id is a digest of all the file's rows. A second run therefore replays
//! the rows that were written, and does not put units back that were sold in between. For a row that needs no
//! write, the import blocks the request id, to the same effect.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    args::{Basis, StockService, WriteOptions, connect_service, read_input_text},
    csv_rows::{ItemRow, RowProblem, parse_rows},
};
use crate::{
    cli::{diagnostics::print_error, output},
    model::Reason,
    proto::{
        BatchStockRequest, CancelReservationRequest, GetStockRequest, GetStockResponse, LookupRequestRequest,
        RequestState, SetStockRequest, StockOperation, StockRefusal, stock_operation::Operation,
        stock_result::Result as OperationResult,
    },
    telemetry::escape_control_characters,
};

/// Keeps a call with the longest ids within the size limit of a request.
const ROWS_PER_CALL: usize = 1_000;
/// The second call keeps the sidecar busy while the first one's response is handled.
const CONCURRENT_CALLS: usize = 2;

#[derive(clap::Args)]
#[command(mut_arg("wait", |flag| flag.default_value("30s")))]
pub struct ImportArgs {
    /// The CSV file, or - for standard input
    file: PathBuf,
    /// Show the changes, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Also set the items that exist
    #[arg(long)]
    overwrite: bool,
    /// Whether the quantities include reserved units. --overwrite requires it while units are reserved
    #[arg(long, value_enum)]
    basis: Option<Basis>,
    /// Distinguishes this import from an earlier one of the same rows, which is otherwise not repeated
    #[arg(long, value_name = "ID")]
    import_id: Option<String>,
    #[command(flatten)]
    options: WriteOptions,
}

enum RowOutcome {
    Written,
    /// A dry run's result for a row that would change its item. It has the item's quantity, if the item exists.
    Planned(Option<i64>),
    Unchanged,
    AlreadyImported,
    Failed(String),
}

#[derive(Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct ImportReport {
    written: usize,
    unchanged: usize,
    already_imported: usize,
    /// The changes that a dry run found.
    changes: Vec<PlannedChange>,
    problems: Vec<RowProblem>,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct PlannedChange {
    stock_id: String,
    current: Option<String>,
    new: String,
}

struct Importer<'a> {
    args: &'a ImportArgs,
    service: StockService,
    /// The fields that all rows' requests share.
    template: SetStockRequest,
}

pub async fn import_stock(args: ImportArgs) -> anyhow::Result<()> {
    let rows = match parse_rows(&read_input_text(&args.file)?) {
        Ok(rows) => rows,
        Err(problems) => {
            print_problems(&args, &ImportReport { problems, ..Default::default() })?;
            bail!("{:?} is invalid; nothing was imported", args.file);
        }
    };
    let (wait, lease_id) = args.options.get_lock_fields()?;
    let template = SetStockRequest {
        request_id: compute_request_id(args.import_id.as_deref().unwrap_or_default(), &rows),
        overwrite: args.overwrite,
        basis: Basis::to_proto(args.basis),
        wait,
        lease_id,
        ..Default::default()
    };
    let importer = Importer { args: &args, service: connect_service(&args.options.client).await?, template };
    let report = importer.process_rows(&rows).await?;
    if !args.options.client.json {
        print_summary(&args, &report)?;
    }
    print_problems(&args, &report)?;
    let verb = if args.dry_run { "would fail" } else { "failed; a second run writes only those" };
    ensure!(report.problems.is_empty(), "{} of {} rows {verb}", report.problems.len(), rows.len());
    Ok(())
}

/// The digest omits the flags, so that a second run with `--basis` or `--overwrite` writes only the rows that
/// needed them. It does not depend on the order of the rows or on the file's format.
fn compute_request_id(import_id: &str, rows: &[ItemRow]) -> String {
    let mut lines = Vec::from_iter(rows.iter().map(|row| (row.stock_id.as_str(), row.quantity)));
    lines.sort_unstable();
    let mut hasher = sha1_smol::Sha1::new();
    for (text, quantity) in [(import_id, 0)].into_iter().chain(lines) {
        hasher.update(format!("{}:{text}={quantity};", text.len()).as_bytes());
    }
    format!("import-{:.24}", hasher.digest().to_string())
}

fn has_reason(error: &StockRefusal, reason: Reason) -> bool {
    error.reason.parse() == Ok(reason)
}

fn describe_failure(result: &OperationResult) -> RowOutcome {
    RowOutcome::Failed(match result {
        OperationResult::Refusal(error) => {
            format!("{} ({})", escape_control_characters(&error.message), error.reason)
        }
        _ => "the response type does not match the operation".into(),
    })
}

impl Importer<'_> {
    async fn process_rows(&self, rows: &[ItemRow]) -> anyhow::Result<ImportReport> {
        let style = ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} rows, {eta} left")?;
        let bar = ProgressBar::new(rows.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let calls = stream::iter(rows.chunks(ROWS_PER_CALL)).map(async |chunk| {
            let chunk = Vec::from_iter(chunk);
            let outcomes =
                if self.args.dry_run { self.plan_rows(&chunk).await } else { self.write_rows(&chunk).await };
            outcomes.map(|outcomes| chunk.into_iter().zip(outcomes))
        });
        let (mut calls, mut report) = (calls.buffered(CONCURRENT_CALLS), ImportReport::default());
        while let Some(outcomes) = calls.next().await {
            let outcomes = outcomes?;
            bar.inc(outcomes.len() as u64);
            for (row, outcome) in outcomes {
                match outcome {
                    RowOutcome::Written => report.written += 1,
                    RowOutcome::Unchanged => report.unchanged += 1,
                    RowOutcome::AlreadyImported => report.already_imported += 1,
                    RowOutcome::Failed(message) => {
                        report.problems.push(RowProblem { row: row.number, message })
                    }
                    RowOutcome::Planned(current) => report.changes.push(PlannedChange {
                        stock_id: row.stock_id.clone(),
                        current: current.map(|quantity| quantity.to_string()),
                        new: row.quantity.to_string(),
                    }),
                }
            }
        }
        Ok(report)
    }

    async fn send_batch(
        &self,
        operations: impl Iterator<Item = Operation>,
    ) -> anyhow::Result<Vec<OperationResult>> {
        let operations =
            Vec::from_iter(operations.map(|operation| StockOperation { operation: Some(operation) }));
        let (operation_count, mut service) = (operations.len(), self.service.clone());
        if operation_count == 0 {
            return Ok(Vec::new());
        }
        let response = self
            .args
            .options
            .send_request(None, service.batch_stock(BatchStockRequest { operations }))
            .await?;
        let results = Vec::from_iter(response.results.into_iter().filter_map(|entry| entry.result));
        ensure!(
            results.len() == operation_count,
            "{operation_count} operations returned {} results",
            results.len()
        );
        Ok(results)
    }

    async fn write_rows(&self, rows: &[&ItemRow]) -> anyhow::Result<Vec<RowOutcome>> {
        let writes = rows.iter().map(|row| {
            Operation::Set(SetStockRequest {
                stock_id: row.stock_id.clone(),
                quantity: row.quantity,
                ..self.template.clone()
            })
        });
        let (mut outcomes, mut existing_indexes) = (Vec::new(), Vec::new());
        for (index, result) in self.send_batch(writes).await?.iter().enumerate() {
            if matches!(result, OperationResult::Refusal(error) if has_reason(error, Reason::StockExists)) {
                existing_indexes.push(index);
            }
            outcomes.push(match result {
                OperationResult::Set(response) if response.replayed => RowOutcome::AlreadyImported,
                OperationResult::Set(_) => RowOutcome::Written,
                // An earlier run wrote the row on the other basis, or found it unchanged.
                OperationResult::Refusal(error) if has_reason(error, Reason::RequestIdReused) => {
                    RowOutcome::AlreadyImported
                }
                other => describe_failure(other),
            });
        }
        // An item that exists is no problem if it has the row's quantity.
        let existing_rows = Vec::from_iter(existing_indexes.iter().map(|&index| rows[index]));
        let mut unchanged_indexes = Vec::new();
        for (index, outcome) in existing_indexes.into_iter().zip(self.plan_rows(&existing_rows).await?) {
            if matches!(outcome, RowOutcome::Unchanged) {
                unchanged_indexes.push(index);
            }
            if !matches!(outcome, RowOutcome::Planned(_)) {
                outcomes[index] = outcome;
            }
        }
        let unchanged_rows = Vec::from_iter(unchanged_indexes.iter().map(|&index| rows[index]));
        for (index, outcome) in
            unchanged_indexes.into_iter().zip(self.block_request_id(&unchanged_rows).await?)
        {
            outcomes[index] = outcome;
        }
        Ok(outcomes)
    }

    /// Records unchanged rows as imported. Cancelling an unknown request id blocks it and changes no quantity,
    /// whereas a `SetStock` of the on-hand quantity would undo a confirmation that follows the read.
    async fn block_request_id(&self, rows: &[&ItemRow]) -> anyhow::Result<Vec<RowOutcome>> {
        let cancellations = rows.iter().map(|row| {
            Operation::Cancel(CancelReservationRequest {
                stock_id: row.stock_id.clone(),
                request_id: self.template.request_id.clone(),
                wait: self.template.wait,
                lease_id: self.template.lease_id.clone(),
            })
        });
        let results = self.send_batch(cancellations).await?;
        let outcomes = results.iter().map(|result| match result {
            OperationResult::Cancel(_) => RowOutcome::Unchanged,
            // A concurrent run wrote the row.
            OperationResult::Refusal(error) if has_reason(error, Reason::RequestIdReused) => {
                RowOutcome::AlreadyImported
            }
            other => describe_failure(other),
        });
        Ok(outcomes.collect())
    }

    /// Reads what `write_rows` would do.
    async fn plan_rows(&self, rows: &[&ItemRow]) -> anyhow::Result<Vec<RowOutcome>> {
        let reads = rows.iter().flat_map(|row| {
            let lookup = LookupRequestRequest {
                stock_id: row.stock_id.clone(),
                request_id: self.template.request_id.clone(),
            };
            [Operation::Get(GetStockRequest { stock_id: row.stock_id.clone() }), Operation::Lookup(lookup)]
        });
        let results = self.send_batch(reads).await?;
        let outcomes = rows.iter().zip(results.as_chunks().0).map(|(row, results)| match results {
            [OperationResult::Refusal(error), _] if has_reason(error, Reason::UnknownStock) => {
                RowOutcome::Planned(None)
            }
            [OperationResult::Get(item), OperationResult::Lookup(record)] => match record.state() {
                RequestState::NotFound => self.plan_existing_item(row, item),
                _ => RowOutcome::AlreadyImported,
            },
            [OperationResult::Get(_), failure] | [failure, _] => describe_failure(failure),
        });
        Ok(outcomes.collect())
    }

    fn plan_existing_item(&self, row: &ItemRow, item: &GetStockResponse) -> RowOutcome {
        let (ImportArgs { overwrite, basis, .. }, stock_id, reserved) =
            (self.args, &row.stock_id, item.reserved());
        let current =
            basis.unwrap_or(Basis::Available).compute_quantity(item.remaining(), reserved, item.shortfall);
        let clears_shortfall = item.shortfall > 0 && *basis != Some(Basis::OnHand);
        if *overwrite && basis.is_none() && reserved > 0 {
            RowOutcome::Failed(format!(
                "item {stock_id:?} has {reserved} units in open reservations; add --basis"
            ))
        } else if clears_shortfall && *overwrite {
            RowOutcome::Planned(Some(current - item.shortfall))
        } else if clears_shortfall {
            RowOutcome::Failed(format!(
                "item {stock_id:?} has a shortfall of {} reserved units; import its count with --basis on-hand",
                item.shortfall
            ))
        } else if current == row.quantity {
            RowOutcome::Unchanged
        } else if *overwrite {
            RowOutcome::Planned(Some(current))
        } else {
            RowOutcome::Failed(format!(
                "item {stock_id:?} exists with a quantity of {current}; to change it, add --overwrite"
            ))
        }
    }
}

fn print_summary(args: &ImportArgs, report: &ImportReport) -> anyhow::Result<()> {
    let ImportReport { written, unchanged, already_imported, changes, .. } = report;
    if !changes.is_empty() {
        let rows = changes.iter().map(|PlannedChange { stock_id, current, new }| {
            [stock_id.clone(), current.clone().unwrap_or("-".into()), new.clone()]
        });
        output::print_table(["ITEM", "CURRENT", "NEW"], rows)?;
    }
    let total = if args.dry_run {
        format!("Dry run: {} to write", changes.len())
    } else {
        format!("{written} written")
    };
    output::print_text(&format!("{total}, {unchanged} unchanged, {already_imported} already imported\n"))?;
    if *already_imported > 0 {
        output::print_text("To write the rows of an earlier import again, add a new --import-id\n")?;
    }
    Ok(())
}

/// With `--json`, prints the whole report.
fn print_problems(args: &ImportArgs, report: &ImportReport) -> anyhow::Result<()> {
    if args.options.client.json {
        return Ok(output::print_text(&(output::format_json(report) + "\n"))?);
    }
    for RowProblem { row, message } in &report.problems {
        print_error(format_args!("row {row}: {message}"));
    }
    Ok(())
}
