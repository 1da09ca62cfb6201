//! Sales on large catalogs and on many sidecars, and their CPU time in Redis.

use std::{rc::Rc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use lockusher::cli::bench::{
    client::RpcClient,
    driver::RunControl,
    expected_stock::{ExpectedStock, INITIAL_STOCK},
    fixture::StockFixture,
    report::Report,
    stock::run_stock_workload,
    workload::WorkloadSpec,
};
use redis::InfoDict;
use tokio::time::{sleep, sleep_until};

use crate::{
    environment::BenchEnvironment,
    measurements::Measurement,
    peers::redis::Counters,
    plan::{Row, System},
    results::Sample,
    servers::Redis,
    sidecar::{Sidecar, get_peak_memory_mb},
};

pub const REDIS_CPU_TIME: &str = "Redis's CPU time per sale";
/// Each starting sidecar is polled every millisecond, so a higher value only adds load.
const MAX_CONCURRENT_STARTS: usize = 8;
/// The fleet runs for this multiple of `--seconds`, because its first sales can take several seconds.
const FLEET_DURATION_FACTOR: u32 = 5;

/// Creates the items of `spec` through a temporary sidecar that takes no locks and has its own root. That is
/// fast, and leaves no znode or cached lease for the measured sidecars.
pub async fn create_catalog(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Counters> {
    let sidecar = environment.start_sidecar(&["--stock-lock", "none", "--zk-root", "/setup"], false).await?;
    let expected_stock = Rc::new(ExpectedStock::new(spec.generate_names(), INITIAL_STOCK));
    let mut fixture = StockFixture { client: RpcClient::connect(&sidecar.connector).await?, expected_stock };
    fixture.create().await?;
    Counters::open(&environment.redis, fixture.expected_stock).await
}

pub async fn measure_sales(environment: &BenchEnvironment, row: &Row, spec: &WorkloadSpec) -> Result<Sample> {
    run_sales(environment, spec, row.sidecars, spec.callers(), &environment.options.build_run_control()).await
}

/// Measures from the first sale, with no warm-up and one caller per sidecar.
pub async fn measure_fleet(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Sample> {
    let sidecar_count = environment.options.fleet_size.into();
    let control =
        RunControl { duration: environment.options.seconds * FLEET_DURATION_FACTOR, ..RunControl::default() };
    let mut sample = run_sales(environment, spec, sidecar_count, sidecar_count, &control).await?;
    sample.measurements.push(Measurement::new("fleet size", sidecar_count as f64, "sidecars"));
    Ok(sample)
}

async fn run_sales(
    environment: &BenchEnvironment,
    spec: &WorkloadSpec,
    sidecar_count: usize,
    caller_count: usize,
    control: &RunControl,
) -> Result<Sample> {
    let counters = create_catalog(environment, spec).await?;
    let flags: &[&str] =
        if environment.system == System::NoStockLock { &["--stock-lock", "none"] } else { &[] };
    let starts = stream::iter(0..sidecar_count).map(|_| environment.start_sidecar(flags, false));
    let sidecars: Vec<Sidecar> = starts.buffer_unordered(MAX_CONCURRENT_STARTS).try_collect().await?;
    let connectors: Vec<_> = sidecars.iter().map(|sidecar| sidecar.connector.clone()).collect();
    let clients = RpcClient::connect_all(&connectors, caller_count, spec.protocol).await?;
    let sales = async {
        let report = run_stock_workload(spec, clients, &counters.expected_stock, control).await;
        counters.verify(report).await
    };
    let mut sample = measure_redis_cpu(&environment.redis, control, sales).await?;
    sample.resident_mb = Some(get_peak_memory_mb(&sidecars)?);
    Ok(sample)
}

/// Awaits `sales`, which runs under `control`, and divides Redis's CPU time in the measured period by the
/// number of sales in it.
pub async fn measure_redis_cpu(
    redis: &Redis,
    control: &RunControl,
    sales: impl Future<Output = Result<Report>>,
) -> Result<Sample> {
    let mut connection = redis.connect().await?;
    let mut read_totals = async || {
        let info: InfoDict = redis::cmd("INFO").arg("cpu").query_async(&mut connection).await?;
        let seconds: Option<f64> =
            ["used_cpu_sys", "used_cpu_user"].iter().map(|name| info.get::<f64>(name)).sum();
        anyhow::Ok((seconds.context("`INFO cpu` has no used_cpu fields")?, control.progress.operations.get()))
    };
    let measure = async {
        let start = loop {
            match control.progress.start.get() {
                Some(start) => break start,
                None => sleep(Duration::from_millis(1)).await,
            }
        };
        sleep_until(start.into()).await;
        let (seconds_before, sales_before) = read_totals().await?;
        // Ends early, so that the verification after the last sale is excluded.
        sleep_until((start + control.duration.mul_f64(0.95)).into()).await;
        let (seconds_after, sales_after) = read_totals().await?;
        let micros = (seconds_after - seconds_before) * 1e6 / (sales_after - sales_before) as f64;
        Ok(micros.is_finite().then(|| Measurement::new(REDIS_CPU_TIME, micros, "µs")))
    };
    let (report, cpu_time) = tokio::try_join!(sales, measure)?;
    Ok(Sample { measurements: cpu_time.into_iter().collect(), ..report.into() })
}
