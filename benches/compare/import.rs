//! `lockusher stock import`, beside the same writes through `BatchStock`.

use std::{fs, time::Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use lockusher::{
    cli::bench::{
        client::RpcClient, driver::LOCK_WAIT, fixture::send_batch, request_fields::generate_request_id,
    },
    proto::{SetStockRequest, stock_operation::Operation},
};

use crate::{
    environment::BenchEnvironment, measurements::Measurement, results::Sample, sidecar::build_command,
};

const ITEM_COUNT: usize = 100_000;
// The import's own values.
const ITEMS_PER_CALL: usize = 1_000;
const CONCURRENT_CALLS: usize = 2;

pub async fn measure_import(environment: &BenchEnvironment) -> Result<Sample> {
    let item_count = environment.options.scale_count(ITEM_COUNT);
    let stock_ids = Vec::from_iter((0..item_count).map(|index| format!("item-{index}")));
    let batch_seconds = time_batches(environment, &stock_ids).await?;
    environment.clear().await?;
    let import_seconds = time_import(environment, &stock_ids).await?;
    Ok(vec![
        Measurement::new("the import", import_seconds, "s"),
        Measurement::new("the same writes through BatchStock", batch_seconds, "s"),
    ]
    .into())
}

async fn time_batches(environment: &BenchEnvironment, stock_ids: &[String]) -> Result<f64> {
    let sidecar = environment.start_sidecar(&[], false).await?;
    let template = SetStockRequest {
        quantity: 5,
        request_id: generate_request_id(),
        wait: Some(LOCK_WAIT),
        ..Default::default()
    };
    let started = Instant::now();
    try_join_all((0..CONCURRENT_CALLS).map(async |caller_index| {
        let mut client = RpcClient::connect(&sidecar.connector).await?;
        for chunk in stock_ids.chunks(ITEMS_PER_CALL).skip(caller_index).step_by(CONCURRENT_CALLS) {
            let writes = chunk.iter().map(|id| SetStockRequest { stock_id: id.clone(), ..template.clone() });
            send_batch(&mut client, writes.map(Operation::Set)).await?;
        }
        anyhow::Ok(())
    }))
    .await?;
    Ok(started.elapsed().as_secs_f64())
}

async fn time_import(environment: &BenchEnvironment, stock_ids: &[String]) -> Result<f64> {
    let (sidecar, file) = (environment.start_sidecar(&[], false).await?, tempfile::NamedTempFile::new()?);
    fs::write(&file, format!("stock_id,quantity\n{},5\n", stock_ids.join(",5\n")))?;
    let mut command = build_command(environment.get_binary());
    command.args(["stock", "import", "--address", &sidecar.connector.address.to_string()]).arg(file.path());
    let started = Instant::now();
    let output = tokio::process::Command::from(command).output().await?;
    let is_complete = output.stdout.starts_with(format!("{} written", stock_ids.len()).as_bytes());
    ensure!(is_complete, "the import failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(started.elapsed().as_secs_f64())
}
