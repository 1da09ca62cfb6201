//! Measurements that are not a single steady workload: startup time, memory growth and large data sets.

use std::{
    process::Command,
    rc::Rc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use indicatif::HumanCount;
use lockusher::{
    cli::bench::{
        client::RpcClient,
        driver::{CALL_TIMEOUT, RunControl},
        expected_stock::{ExpectedStock, INITIAL_STOCK},
        fixture::{StockFixture, send_batch},
        locks::{acquire, release},
        report::Report,
        request_fields::generate_request_id,
        runner::run_workload,
        stock::run_stock_workload,
        workload::{Protocol, WorkloadSpec},
    },
    proto::{
        DecrStockRequest, GetStockRequest, InspectLockRequest, ListLocksRequest, ReserveStockRequest,
        stock_operation::Operation,
    },
    telemetry::METRICS,
};

use crate::{
    environment::{BenchEnvironment, format_timing_options},
    import, isolation,
    measurements::{Measurement, Summary},
    overload,
    peers::redis::Counters,
    plan::{Probe, Row},
    results::Sample,
    shop,
    sidecar::{Sidecar, build_command},
};

/// Slightly below the number of lock paths that fit in one ZooKeeper session.
const LOCKS_PER_SIDECAR: usize = 5_000;
const OPERATIONS_PER_BATCH: usize = 1_000;
const SAMPLE_COUNT: usize = 21;

impl Probe {
    pub async fn measure(
        self,
        environment: &mut BenchEnvironment,
        row: &Row,
        spec: &WorkloadSpec,
    ) -> Result<Sample> {
        match self {
            Self::BesideClassic => measure_beside_classic(environment, spec).await,
            Self::Sales => shop::measure_sales(environment, row, spec).await,
            Self::Fleet => shop::measure_fleet(environment, spec).await,
            Self::Isolation(load) => isolation::measure_isolation(environment, load).await,
            Self::Overload => overload::measure_goodput(environment, spec).await,
            Self::Run => measure_run_overhead(environment).await,
            Self::Ready => measure_startup(environment).await,
            Self::Metrics => measure_metrics_overhead(environment, spec).await,
            Self::Waiters => measure_scaling(environment, "waiter", measure_waiters).await,
            Self::Leases => measure_scaling(environment, "lease", measure_leases).await,
            Self::Import => import::measure_import(environment).await,
            Self::Records => measure_request_records(environment, spec).await,
            Self::ReservationExpiry => measure_reservation_expiry(environment, spec).await,
        }
    }
}

fn to_millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn get_median(values: Vec<f64>) -> Result<f64> {
    Ok(Summary::of(values).context("nothing was measured")?.median)
}

async fn connect_clients(sidecar: &Sidecar, count: usize) -> Result<Vec<RpcClient>> {
    Ok(RpcClient::connect_all(std::slice::from_ref(&sidecar.connector), count, Protocol::Grpc).await?)
}

async fn measure_beside_classic(environment: &mut BenchEnvironment, spec: &WorkloadSpec) -> Result<Sample> {
    let sidecar =
        environment.start_sidecar(&["--zk-root", "/curator", "--stock-lock", "lock"], false).await?;
    let counters = Counters::create(&environment.redis, spec).await?;
    let (control, clients) =
        (environment.options.build_run_control(), connect_clients(&sidecar, spec.callers()).await?);
    let options = format!("lock=classic path=/curator/lock callers=10 {}", format_timing_options(&control));
    let options = options + &environment.format_sale_options(&counters.expected_stock);
    let classic = environment.get_or_start_curator().await?.run(&options, Some(&counters.expected_stock));
    let (classic, sidecar_report) =
        tokio::join!(classic, run_stock_workload(spec, clients, &counters.expected_stock, &control));
    let classic = classic?;
    ensure!(classic.outcome.violation.is_none(), "the classic service had two holders");
    let measurements = vec![
        Measurement::new("the classic service's sales", classic.rate, "a second"),
        Measurement::new("its failures", classic.outcome.failures as f64, "calls"),
    ];
    Ok(Sample { measurements, ..Sample::of_sidecars(counters.verify(sidecar_report).await?, &[sidecar])? })
}

async fn measure_run_overhead(environment: &BenchEnvironment) -> Result<Sample> {
    let sidecar = environment.start_sidecar(&[], false).await?;
    let time_command = |command: &mut Command| {
        let started = Instant::now();
        ensure!(command.status()?.success(), "{command:?} failed");
        Ok(to_millis(started.elapsed()))
    };
    let mut locked = build_command(environment.get_binary());
    locked.args(["run", "--address", &sidecar.connector.address.to_string(), "job", "--", "/bin/true"]);
    let overheads = (0..SAMPLE_COUNT)
        .map(|_| Ok(time_command(&mut locked)? - time_command(&mut Command::new("/bin/true"))?));
    Ok(vec![Measurement::new("added to a command", get_median(overheads.collect::<Result<_>>()?)?, "ms")]
        .into())
}

async fn measure_startup(environment: &BenchEnvironment) -> Result<Sample> {
    let mut times = Vec::new();
    for _ in 0..SAMPLE_COUNT {
        times.push(to_millis(environment.start_sidecar(&[], false).await?.ready_after));
    }
    Ok(vec![Measurement::new("until `/readyz` returns 200", get_median(times)?, "ms")].into())
}

/// The overhead is below the noise between runs, so this times the recording alone, with one batch per sale.
async fn measure_metrics_overhead(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Sample> {
    let sidecar = environment.start_sidecar(&[], false).await?;
    let rate = run_workload(
        spec,
        std::slice::from_ref(&sidecar.connector),
        &environment.options.build_run_control(),
    )
    .await?
    .rate;
    let (calls, started) = (METRICS.get_call_counter("DecrStock"), Instant::now());
    for _ in 0..rate as usize {
        calls.inc();
        METRICS.stock_batch_size.observe(50.0);
    }
    std::hint::black_box(METRICS.render());
    let share = started.elapsed().as_secs_f64() * 100.0;
    Ok(vec![Measurement::new("to count one second of sales, and render once", share, "% of a second")].into())
}

/// One sidecar's peak memory for `callers` callers, and the duration of each phase.
struct ResourceUsage {
    callers: usize,
    bytes: f64,
    times: Vec<(&'static str, Duration)>,
}

/// Runs `measure` at two sizes on new sidecars, and derives the memory per additional `unit`.
async fn measure_scaling(
    environment: &BenchEnvironment,
    unit: &str,
    measure: impl AsyncFn(&BenchEnvironment, usize) -> Result<ResourceUsage>,
) -> Result<Sample> {
    let (mut measurements, mut memory) = (Vec::new(), Vec::new());
    for count in [1_000, 10_000].map(|count| environment.options.scale_count(count)) {
        let ResourceUsage { callers, bytes, times } = measure(environment, count).await?;
        environment.clear().await?;
        let name = |measurement| format!("{}: {measurement}", HumanCount(count as u64));
        measurements.extend(
            times.into_iter().map(|(step, time)| Measurement::new(name(step), to_millis(time), "ms")),
        );
        measurements.push(Measurement::new(name("a sidecar's memory"), bytes / 1e6, "MB"));
        memory.push((callers as f64, bytes));
    }
    let bytes_per_unit = (memory[1].1 - memory[0].1) / (memory[1].0 - memory[0].0);
    measurements.push(Measurement::new(format!("each additional {unit}"), bytes_per_unit, "bytes"));
    Ok(measurements.into())
}

async fn measure_waiters(environment: &BenchEnvironment, count: usize) -> Result<ResourceUsage> {
    let sidecar = environment.start_sidecar(&[], false).await?;
    let mut clients = connect_clients(&sidecar, count + 1).await?;
    let mut holder = clients.remove(0);
    let first = acquire(&mut holder, "queue".into()).await?;
    // The first inspection waits until the holder is published. Exclude that from the queueing time.
    let inspect = InspectLockRequest { name: "queue".into() };
    holder.call(&inspect).await?;

    let started = Instant::now();
    let waiters = clients.into_iter().map(|mut client| {
        tokio::spawn(async move {
            let lease = acquire(&mut client, "queue".into()).await?;
            release(&mut client, lease.lease_id).await.map(|()| lease.fencing_token)
        })
    });
    let waiters: Vec<_> = waiters.collect();
    // Tasks start in order on one connection, so this call reaches the sidecar and ZooKeeper after theirs.
    let last = tokio::spawn(async move { holder.call(&inspect).await.map(|_| holder) });
    let mut holder = last.await??;
    let queued = started.elapsed();

    release(&mut holder, first.lease_id).await?;
    let mut tokens = try_join_all(waiters).await?.into_iter().collect::<Result<Vec<_>, _>>()?;
    let times = vec![("to queue", queued), ("to serve", started.elapsed() - queued)];
    tokens.sort_unstable();
    ensure!(tokens[0] > first.fencing_token && tokens.is_sorted_by(|a, b| a < b), "a token was used twice");
    Ok(ResourceUsage { callers: count, bytes: sidecar.read_peak_memory_bytes()?, times })
}

async fn measure_leases(environment: &BenchEnvironment, count: usize) -> Result<ResourceUsage> {
    let sidecars =
        try_join_all((0..count.div_ceil(LOCKS_PER_SIDECAR)).map(|_| environment.start_sidecar(&[], false)))
            .await?;
    let connectors: Vec<_> = sidecars.iter().map(|sidecar| sidecar.connector.clone()).collect();
    let mut clients = RpcClient::connect_all(&connectors, count, Protocol::Grpc).await?;

    let started = Instant::now();
    let acquisitions =
        clients.iter_mut().enumerate().map(|(index, client)| acquire(client, format!("held-{index}")));
    let leases: Vec<_> = stream::iter(acquisitions).buffered(100).try_collect().await?;
    let acquire_time = started.elapsed();
    let bytes = sidecars[0].read_peak_memory_bytes()?;

    let (mut request, mut listed_count) = (ListLocksRequest { page_size: 1_000, ..Default::default() }, 0);
    while listed_count < count {
        let page = clients[0].call(&request).await?;
        (listed_count, request.page_token) = (listed_count + page.locks.len(), page.next_page_token);
        ensure!(
            request.page_token.is_empty() == (listed_count == count),
            "{listed_count} of {count} locks were listed after {:.0?}; acquiring them took {acquire_time:.0?}, and a lease lasts 15 s",
            started.elapsed()
        );
    }
    let listed = started.elapsed();

    let releases = clients.iter_mut().zip(leases).map(|(client, lease)| release(client, lease.lease_id));
    stream::iter(releases).buffered(100).try_collect::<()>().await?;
    let times = vec![
        ("to acquire", acquire_time),
        ("to list", listed - acquire_time),
        ("to release", started.elapsed() - listed),
    ];
    Ok(ResourceUsage { callers: count / sidecars.len(), bytes, times })
}

/// One item on a dedicated sidecar.
struct SingleItemFixture {
    sidecar: Sidecar,
    fixture: StockFixture,
    stock_id: String,
}

impl SingleItemFixture {
    async fn open(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Self> {
        let sidecar = environment.start_sidecar(&[], false).await?;
        let expected_stock = Rc::new(ExpectedStock::new(spec.generate_names(), INITIAL_STOCK));
        let stock_id = expected_stock.names.get_name(0);
        let mut fixture =
            StockFixture { client: RpcClient::connect(&sidecar.connector).await?, expected_stock };
        fixture.create().await?;
        Ok(Self { sidecar, fixture, stock_id })
    }

    /// Applies `operation`, which removes one unit, `count` times in batches.
    async fn decrement(&self, count: usize, operation: impl Fn(String) -> Operation) -> Result<()> {
        let (sizes, operation) = ((0..count).step_by(OPERATIONS_PER_BATCH), &operation);
        let batches = connect_clients(&self.sidecar, sizes.len()).await?.into_iter().zip(sizes).map(
            |(mut client, first)| {
                let operations =
                    (first..count).take(OPERATIONS_PER_BATCH).map(|_| operation(self.stock_id.clone()));
                async move { send_batch(&mut client, operations).await.map(drop) }
            },
        );
        let batches = stream::iter(batches).buffer_unordered(2).try_collect();
        Ok(self.fixture.expected_stock.track_write(&[0], -(count as i64), batches).await?)
    }

    async fn close(mut self, mut report: Report, mut measurements: Vec<Measurement>) -> Result<Sample> {
        report.outcome.record(self.fixture.verify().await);
        let started = Instant::now();
        self.fixture.delete().await?;
        measurements.push(Measurement::new("to delete the item", to_millis(started.elapsed()), "ms"));
        Ok(Sample { measurements, ..Sample::of_sidecars(report, &[self.sidecar])? })
    }
}

async fn measure_request_records(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Sample> {
    let (item, count) =
        (SingleItemFixture::open(environment, spec).await?, environment.options.scale_count(1_000_000));
    let used = async || {
        anyhow::Ok(environment.redis.get_info_field("used_memory").await.context("no INFO")?.parse::<f64>()?)
    };
    let (before, started) = (used().await?, Instant::now());
    let sale = |stock_id| DecrStockRequest {
        stock_id,
        quantity: 1,
        request_id: generate_request_id(),
        ..Default::default()
    };
    item.decrement(count, |stock_id| Operation::Decr(sale(stock_id))).await?;
    let measurements = vec![
        Measurement::new(
            format!("to create {} records", HumanCount(count as u64)),
            to_millis(started.elapsed()),
            "ms",
        ),
        Measurement::new("each record, in Redis", (used().await? - before) / count as f64, "bytes"),
    ];
    let clients = connect_clients(&item.sidecar, spec.callers()).await?;
    let report = run_stock_workload(
        spec,
        clients,
        &item.fixture.expected_stock,
        &environment.options.build_run_control(),
    )
    .await;
    item.close(report, measurements).await
}

async fn measure_reservation_expiry(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Sample> {
    let (mut item, count) =
        (SingleItemFixture::open(environment, spec).await?, environment.options.scale_count(100_000));
    let end = SystemTime::now() + Duration::from_secs(5);
    let until_end = || end.duration_since(SystemTime::now());
    let reservation = |stock_id| {
        let ttl = until_end().ok().and_then(|ttl| ttl.try_into().ok());
        ReserveStockRequest {
            stock_id,
            quantity: 1,
            request_id: generate_request_id(),
            ttl,
            ..Default::default()
        }
    };
    item.decrement(count, |stock_id| Operation::Reserve(reservation(stock_id))).await?;
    let warmup = until_end().ok().context("creating the reservations took longer than their ttl")?;

    // Sales are measured from the reservations' expiry until the last unit is restored.
    let (expected_stock, clients) =
        (item.fixture.expected_stock.clone(), connect_clients(&item.sidecar, spec.callers()).await?);
    let control = RunControl {
        warmup: warmup.min(environment.options.seconds),
        duration: CALL_TIMEOUT,
        ..RunControl::default()
    };
    tokio::time::sleep(warmup - control.warmup).await;
    let wait_for_restock = async {
        let _stop = control.stop.drop_guard_ref();
        let request = GetStockRequest { stock_id: item.stock_id.clone() };
        while item.fixture.client.call(&request).await?.reserved() > 0 {
            ensure!(
                end.elapsed().unwrap_or_default() < CALL_TIMEOUT,
                "the expired reservations were not restored within {CALL_TIMEOUT:?}"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        end.elapsed().context("the reservations expired before their ttl")
    };
    let (report, restock_delay) = tokio::join!(
        run_stock_workload(spec, clients, &expected_stock, &control),
        expected_stock.track_write(&[0], count as i64, wait_for_restock)
    );
    let measurement = Measurement::new(
        format!("until all {} are restored", HumanCount(count as u64)),
        to_millis(restock_delay?),
        "ms",
    );
    item.close(report, vec![measurement]).await
}
