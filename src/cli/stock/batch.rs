//! `lockusher stock batch`.

use std::path::Path;

use anyhow::{Context, ensure};

use super::args::{connect_service, read_input_text};
use crate::{
    cli::{client::Client, output},
    proto::{BatchStockRequest, POOL, stock_result::Result as OperationResult},
    server::parse_json_request,
};

pub async fn run_batch_file(path: &Path, client: Client) -> anyhow::Result<()> {
    let request = parse_request(&read_input_text(path)?)
        .with_context(|| format!("{path:?} is not a BatchStock request"))?;
    let mut service = connect_service(&client).await?;
    let response = client.call(service.batch_stock(request)).await?;
    output::print_message(&response)?;
    let results = &response.results;
    let failed_count =
        results.iter().filter(|entry| matches!(entry.result, Some(OperationResult::Refusal(_)))).count();
    ensure!(failed_count == 0, "{failed_count} of {} operations failed", results.len());
    Ok(())
}

fn parse_request(text: &str) -> anyhow::Result<BatchStockRequest> {
    let descriptor =
        POOL.get_message_by_name("lockusher.v1.BatchStockRequest").expect("the protos define it");
    Ok(parse_json_request(&descriptor, text.as_bytes())?.transcode_to()?)
}
