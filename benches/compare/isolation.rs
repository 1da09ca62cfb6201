//! The latency of unrelated calls while a sidecar serves a heavy or blocked load.

use std::{
    cell::Cell,
    future::pending,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    future::{LocalBoxFuture, join_all},
    stream,
};
use lockusher::{
    cli::bench::{
        client::RpcClient,
        failure::Failure,
        fixture::send_batch,
        grpc::ResponseStream,
        locks::{acquire, release},
        names::Names,
        request_fields::generate_request_id,
        workload::Protocol,
    },
    client::Connector,
    proto::{
        DecrStockRequest, HoldRequest, HoldResponse, ListLocksRequest, ListStockRequest, ReserveStockRequest,
        StockLine, stock_operation::Operation,
    },
};
use tokio::time::sleep;

use crate::{
    environment::{BenchEnvironment, parse_spec},
    measurements::Measurement,
    open_loop::run_open_loop,
    results::Sample,
    shop::create_catalog,
    sidecar::get_peak_memory_mb,
};

/// The rate of each kind of unrelated call, and of the blocked carts.
const CALLS_PER_SECOND: f64 = 100.0;
/// Large enough that an unrelated sale's item was not sold within the last second.
const UNRELATED_ITEM_COUNT: usize = 1_000;
/// The default `wait` of a cart, after which the number of blocked carts is steady.
const BLOCKED_CART_WARMUP: Duration = Duration::from_secs(5);
const RESERVATION_TTL: Duration = Duration::from_secs(3);
/// Lets every sidecar's expiry sweep find the reservations.
const SWEEP_DELAY: Duration = Duration::from_millis(1_500);
const FAILURE_BACKOFF: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum BackgroundLoad {
    Idle,
    Batch,
    ListStock,
    ListLocks,
    BlockedItem,
    ExpiryBacklog,
}

/// A background load that is set up and ready to run.
struct PreparedLoad<'a> {
    /// Sends the load until it is dropped.
    calls: LocalBoxFuture<'a, ()>,
    /// The time that `calls` runs before the measurement.
    warmup: Duration,
    held_locks: Vec<ResponseStream>,
}

/// The outcomes of the background calls, which show that the load ran.
#[derive(Default)]
struct CallCounts {
    succeeded: Cell<u32>,
    failed: Cell<u32>,
}

impl CallCounts {
    async fn record<T, E>(&self, result: Result<T, E>) -> Option<T> {
        (if result.is_ok() { &self.succeeded } else { &self.failed }).update(|count| count + 1);
        if result.is_err() {
            sleep(FAILURE_BACKOFF).await;
        }
        result.ok()
    }
}

pub async fn measure_isolation(environment: &BenchEnvironment, load: BackgroundLoad) -> Result<Sample> {
    let unrelated_ids = create_items(environment, UNRELATED_ITEM_COUNT).await?;
    let stock_ids = create_items(environment, load.get_item_count()).await?;
    // The second sidecar holds the load's locks, as another pod would.
    let sidecars =
        [environment.start_sidecar(&[], false).await?, environment.start_sidecar(&[], false).await?];
    let [connector, holder] = sidecars.each_ref().map(|sidecar| sidecar.connector.clone());
    let counts = CallCounts::default();
    let PreparedLoad { calls, warmup, held_locks: _held_locks } =
        load.prepare(&connector, &holder, &stock_ids, &counts).await?;

    let duration = environment.options.seconds;
    let measure = async {
        sleep(warmup).await;
        // A dedicated thread, so that the background load's client does not delay these calls.
        let thread = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(measure_unrelated_calls(connector, &unrelated_ids, duration))
        });
        thread.await?
    };
    let mut measurements = tokio::select! {
        () = calls => bail!("the background load ended before the measurement"),
        measurements = measure => measurements?,
    };
    if matches!(load, BackgroundLoad::Batch | BackgroundLoad::ListStock | BackgroundLoad::ListLocks) {
        measurements.push(Measurement::new("background, succeeded", counts.succeeded.get().into(), "calls"));
        measurements.push(Measurement::new("background, failed", counts.failed.get().into(), "calls"));
    }
    measurements.push(Measurement::new("peak memory", get_peak_memory_mb(&sidecars)?, "MB"));
    Ok(measurements.into())
}

async fn measure_unrelated_calls(
    connector: Connector,
    stock_ids: &[String],
    duration: Duration,
) -> Result<Vec<Measurement>> {
    let client = RpcClient::connect_all(&[connector], 1, Protocol::Tonic).await?.remove(0);
    let (sale_ids, cart_ids) = stock_ids.split_at(stock_ids.len() / 2);
    let sales = run_open_loop(&client, CALLS_PER_SECOND, duration, |client, index| {
        send_sale(client, build_sale(&sale_ids[index % sale_ids.len()]))
    });
    let carts = run_open_loop(&client, CALLS_PER_SECOND, duration, |client, index| {
        send_sale(client, build_cart(&cart_ids[index * 2 % cart_ids.len()..][..2]))
    });
    let locks = run_open_loop(&client, CALLS_PER_SECOND, duration, |mut client, index| async move {
        let lease = acquire(&mut client, format!("unrelated-{index}")).await?;
        release(&mut client, lease.lease_id).await
    });
    let (sales, carts, locks) = tokio::join!(sales, carts, locks);
    let mut measurements = Vec::new();
    for (name, report) in [("sale", sales.report), ("cart", carts.report), ("lock", locks.report)] {
        measurements.push(Measurement::new(format!("unrelated {name}, p99"), report.p99_ms, "ms"));
        measurements.push(Measurement::new(
            format!("unrelated {name}, failed"),
            report.outcome.failures as f64,
            "calls",
        ));
        if let Some(failure) = report.outcome.first_failure {
            eprint!("[{name}: {failure}] ");
        }
    }
    Ok(measurements)
}

impl BackgroundLoad {
    fn get_item_count(self) -> usize {
        match self {
            Self::Idle | Self::ListLocks => 1,
            Self::Batch => 10_000,
            Self::ListStock | Self::BlockedItem => 5_000,
            Self::ExpiryBacklog => 500,
        }
    }

    async fn prepare<'a>(
        self,
        connector: &Connector,
        holder: &Connector,
        stock_ids: &'a [String],
        counts: &'a CallCounts,
    ) -> Result<PreparedLoad<'a>> {
        let connect_all =
            |count| RpcClient::connect_all(std::slice::from_ref(connector), count, Protocol::Grpc);
        let mut client = RpcClient::connect(connector).await?;
        let mut load =
            PreparedLoad { calls: pending().boxed_local(), warmup: Duration::ZERO, held_locks: Vec::new() };
        match self {
            Self::Idle => {}
            Self::Batch => load.calls = repeat_batch(client, stock_ids, counts).boxed_local(),
            Self::ListStock => {
                let callers =
                    connect_all(350).await?.into_iter().map(|client| repeat_list_stock(client, counts));
                load.calls = join_all(callers).map(drop).boxed_local();
            }
            Self::ListLocks => {
                load.held_locks = hold_locks(holder, (0..5_000).map(|index| format!("held-{index}"))).await?;
                let callers =
                    connect_all(1_000).await?.into_iter().map(|client| repeat_list_locks(client, counts));
                load.calls = join_all(callers).map(drop).boxed_local();
            }
            Self::BlockedItem => {
                load.held_locks = hold_locks(holder, stock_ids[..1].iter().map(format_lock_name)).await?;
                load.calls = send_blocked_carts(client, stock_ids).boxed_local();
                load.warmup = BLOCKED_CART_WARMUP;
            }
            Self::ExpiryBacklog => {
                let started = Instant::now();
                send_batch(&mut client, stock_ids.iter().map(build_reservation)).await?;
                let expires_at = Instant::now() + RESERVATION_TTL;
                load.held_locks = hold_locks(holder, stock_ids.iter().map(format_lock_name)).await?;
                ensure!(
                    started.elapsed() < RESERVATION_TTL,
                    "locking the items took longer than the reservations' ttl of {RESERVATION_TTL:?}"
                );
                load.warmup = expires_at.saturating_duration_since(Instant::now()) + SWEEP_DELAY;
            }
        }
        Ok(load)
    }
}

async fn repeat_batch(mut client: RpcClient, stock_ids: &[String], counts: &CallCounts) {
    loop {
        let sales = stock_ids.iter().map(|stock_id| Operation::Decr(build_sale(stock_id)));
        counts.record(send_batch(&mut client, sales).await).await;
    }
}

async fn repeat_list_stock(mut client: RpcClient, counts: &CallCounts) {
    let mut request = ListStockRequest { page_size: 1_000, ..Default::default() };
    loop {
        let page = counts.record(client.call(&request).await).await;
        request.page_token = page.unwrap_or_default().next_page_token;
    }
}

async fn repeat_list_locks(mut client: RpcClient, counts: &CallCounts) {
    let mut request = ListLocksRequest::default();
    loop {
        let page = counts.record(client.call(&request).await).await;
        request.page_token = page.unwrap_or_default().next_page_token;
    }
}

/// Each cart has the first item, which is locked, and another item.
async fn send_blocked_carts(client: RpcClient, stock_ids: &[String]) {
    run_open_loop(&client, CALLS_PER_SECOND, Duration::from_hours(24), |client, index| {
        send_sale(client, build_cart([&stock_ids[0], &stock_ids[1 + index % (stock_ids.len() - 1)]]))
    })
    .await;
}

/// Holds each of `names` exclusively, until its stream is dropped.
async fn hold_locks(holder: &Connector, names: impl Iterator<Item = String>) -> Result<Vec<ResponseStream>> {
    let client = &RpcClient::connect(holder).await?;
    let acquisitions = names.map(|name| async move {
        let mut client = client.try_clone().expect("the client uses gRPC");
        let mut stream = client.open_stream(&HoldRequest { name, ..Default::default() }).await?;
        stream.next::<HoldResponse>().await?;
        Ok(stream)
    });
    stream::iter(acquisitions).buffer_unordered(250).try_collect().await
}

async fn create_items(environment: &BenchEnvironment, item_count: usize) -> Result<Vec<String>> {
    let counters = create_catalog(environment, &parse_spec(&format!("sale --items {item_count}"))?).await?;
    Ok(list_names(&counters.expected_stock.names))
}

pub fn list_names(names: &Names) -> Vec<String> {
    (0..names.count()).map(|index| names.get_name(index)).collect()
}

fn format_lock_name(stock_id: impl AsRef<str>) -> String {
    format!("stock:{}", stock_id.as_ref())
}

async fn send_sale(mut client: RpcClient, request: DecrStockRequest) -> Result<(), Failure> {
    Ok(client.call(&request).await.map(drop)?)
}

fn build_sale(stock_id: &str) -> DecrStockRequest {
    DecrStockRequest {
        stock_id: stock_id.into(),
        quantity: 1,
        request_id: generate_request_id(),
        ..Default::default()
    }
}

pub fn build_cart<'a>(stock_ids: impl IntoIterator<Item = &'a String>) -> DecrStockRequest {
    let items = stock_ids.into_iter().map(|stock_id| StockLine { stock_id: stock_id.clone(), quantity: 1 });
    DecrStockRequest { items: items.collect(), request_id: generate_request_id(), ..Default::default() }
}

fn build_reservation(stock_id: impl Into<String>) -> Operation {
    Operation::Reserve(ReserveStockRequest {
        stock_id: stock_id.into(),
        quantity: 1,
        request_id: generate_request_id(),
        ttl: RESERVATION_TTL.try_into().ok(),
        ..Default::default()
    })
}
