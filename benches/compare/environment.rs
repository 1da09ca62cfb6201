//! The benchmark's servers, and one round of one case on them.

use std::{net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result};
use clap::Parser;
use futures_util::future::try_join_all;
use lockusher::cli::bench::{
    driver::RunControl,
    expected_stock::ExpectedStock,
    names::ItemDistribution,
    report::Report,
    runner::run_workload,
    workload::{Workload, WorkloadSpec},
};
use zookeeper_client::{Client, Error};

use crate::{
    delay_proxy::{DelayProxy, calibrate_delay, measure_round_trip},
    measurements::Measurement,
    options::Options,
    peers::{
        baselines,
        curator::Curator,
        etcd::Etcd,
        redis,
        redis::{Atomicity, Counters},
    },
    plan::{Row, System, Topology},
    results::Sample,
    servers::{Redis, RedisOptions, ZooKeeper, ZooKeeperEnsemble, ZooKeeperOptions},
    shop::measure_redis_cpu,
    sidecar::Sidecar,
};

const CLASSIC_CALLS: usize = 5_000;
const DELETES_PER_MULTI: usize = 500;

pub struct BenchEnvironment {
    pub options: Options,
    pub redis: Redis,
    /// The system of the current case.
    pub system: System,
    /// Calibrated once, so that all systems get the same delay.
    one_way_delay: Option<Duration>,
    zookeeper: Client,
    zookeeper_address: String,
    curator: Option<Curator>,
    etcd: Option<Etcd>,
    replica: Option<Redis>,
    _zookeepers: (Option<ZooKeeper>, Option<ZooKeeperEnsemble>),
}

/// Parses `workload` as the arguments of `lockusher bench`.
pub fn parse_spec(workload: &str) -> Result<WorkloadSpec> {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Load {
        #[command(flatten)]
        spec: WorkloadSpec,
    }
    Ok(Load::try_parse_from(workload.split_whitespace())?.spec)
}

impl BenchEnvironment {
    /// Starts the servers that `systems` need, and warms up each JVM.
    pub async fn start(servers: Topology, systems: &[System], options: &Options) -> Result<Self> {
        let redis = Redis::start().await?;
        let (zookeeper_address, zookeepers, replica) = match servers {
            Topology::Single => {
                let server = ZooKeeper::start_with(ZooKeeperOptions::for_benchmarks()).await?;
                (server.address().to_string(), (Some(server), None), None)
            }
            Topology::Replicated => {
                let ensemble = ZooKeeperEnsemble::start(ZooKeeperOptions::for_benchmarks()).await?;
                let replica = Redis::start_replica(redis.address(), RedisOptions::default()).await?;
                (ensemble.addresses(), (None, Some(ensemble)), Some(replica))
            }
        };
        let zookeeper = Client::connector().with_session_timeout(Duration::from_secs(40));
        let mut environment = Self {
            options: options.clone(),
            redis,
            system: System::Lockusher,
            one_way_delay: None,
            zookeeper: zookeeper.connect(&zookeeper_address).await?,
            zookeeper_address,
            curator: None,
            etcd: None,
            replica,
            _zookeepers: zookeepers,
        };
        if systems.contains(&System::Etcd) {
            environment.etcd = Some(Etcd::start().await?);
        }
        // Each client warms up the ZooKeeper code paths that it uses.
        let warm_up_for = |fraction: f64| RunControl {
            duration: options.warm_up.mul_f64(fraction),
            ..RunControl::default()
        };
        if systems.contains(&System::Curator) || systems.contains(&System::Classic) {
            environment.run_curator(false, 1, &parse_spec("lock --items each")?, &warm_up_for(0.4)).await?;
            environment.run_curator(false, 1, &parse_spec("sale --items 50")?, &warm_up_for(0.4)).await?;
        }
        baselines::run_multis(
            &environment.zookeeper,
            &parse_spec("lock --items new -c 4")?,
            &warm_up_for(0.2),
        )
        .await?;
        let sidecar = environment.start_sidecar(&[], false).await?;
        for workload in ["lock -c 1", "lock --items each -c 10", "lock --items new"] {
            run_workload(&parse_spec(workload)?, std::slice::from_ref(&sidecar.connector), &warm_up_for(0.3))
                .await?;
        }
        drop(sidecar);
        environment.clear().await?;
        Ok(environment)
    }

    pub async fn run_case(&mut self, row: &Row, system: System) -> Result<Sample> {
        let (spec, control) = (&parse_spec(&row.workload)?, &self.options.build_run_control());
        self.system = system;
        let sample = match system {
            System::Lockusher | System::Baseline | System::NoStockLock => match row.probe {
                Some(probe) => probe.measure(self, row, spec).await?,
                None => self.run_lockusher(row, spec, control).await?,
            },
            System::Classic => self.run_curator(true, 1, spec, control).await?.into(),
            System::Curator => self.run_curator(false, row.sidecars, spec, control).await?.into(),
            System::Etcd => {
                let address = self.etcd.as_ref().context("etcd was not started")?.address();
                let proxy = self.start_delay_proxy(row, address)?;
                Etcd::run_locks(proxy.as_ref().map_or(address, DelayProxy::address), spec, control)
                    .await?
                    .into()
            }
            System::RedisLock => redis::run_locks(&self.redis, spec, control).await?.into(),
            System::Watch => redis::run_sales(&self.redis, Atomicity::Watch, spec, control).await?.into(),
            System::Lua => {
                let sales = redis::run_sales(&self.redis, Atomicity::Script, spec, control);
                measure_redis_cpu(&self.redis, control, sales).await?
            }
            System::EmptyCall => baselines::run_empty_calls(spec, control).await?.into(),
            System::Multis => baselines::run_multis(&self.zookeeper, spec, control).await?.into(),
        };
        self.add_round_trip(row, sample)
    }

    /// Starts a proxy in front of `server` if `row` has a network delay.
    fn start_delay_proxy(&mut self, row: &Row, server: SocketAddr) -> Result<Option<DelayProxy>> {
        if !row.has_network_delay {
            return Ok(None);
        }
        let delay = self.one_way_delay.map_or_else(calibrate_delay, Ok)?;
        Ok(Some(DelayProxy::start(server, *self.one_way_delay.insert(delay))?))
    }

    fn add_round_trip(&self, row: &Row, mut sample: Sample) -> Result<Sample> {
        if let Some(delay) = self.one_way_delay.filter(|_| row.has_network_delay) {
            let millis = measure_round_trip(delay)?.as_secs_f64() * 1e3;
            sample.measurements.push(Measurement::new("the proxy's round trip", millis, "ms"));
        }
        Ok(sample)
    }

    /// Returns the lockusher binary of the current case.
    pub fn get_binary(&self) -> &Path {
        let binary =
            if self.system == System::Baseline { &self.options.baseline } else { &self.options.sidecar };
        binary.as_deref().unwrap_or(Path::new(env!("CARGO_BIN_EXE_lockusher")))
    }

    /// Starts a sidecar with the default settings and `flags`.
    pub async fn start_sidecar(&self, flags: &[&str], uses_unix_socket: bool) -> Result<Sidecar> {
        self.start_sidecar_on(&self.zookeeper_address, flags, uses_unix_socket).await
    }

    async fn start_sidecar_on(
        &self,
        zookeeper_address: &str,
        flags: &[&str],
        uses_unix_socket: bool,
    ) -> Result<Sidecar> {
        let url = self.redis.url();
        let mut args = vec!["--zk", zookeeper_address, "--redis", &url];
        if self.replica.is_some() {
            args.extend(["--redis-replicas", "1"]);
        }
        args.extend(flags);
        Sidecar::start(self.get_binary(), &args, uses_unix_socket).await
    }

    async fn run_lockusher(
        &mut self,
        row: &Row,
        spec: &WorkloadSpec,
        control: &RunControl,
    ) -> Result<Sample> {
        // Only lock workloads have a network delay, so Redis needs no proxy. An ensemble has none either.
        let proxy = match self.zookeeper_address.parse() {
            Ok(server) => self.start_delay_proxy(row, server)?,
            Err(_) => None,
        };
        let address =
            proxy.as_ref().map_or(self.zookeeper_address.clone(), |proxy| proxy.address().to_string());
        let sidecars = try_join_all(
            (0..row.sidecars).map(|_| self.start_sidecar_on(&address, &[], row.uses_unix_socket)),
        )
        .await?;
        let connectors: Vec<_> = sidecars.iter().map(|sidecar| sidecar.connector.clone()).collect();
        Sample::of_sidecars(run_workload(spec, &connectors, control).await?, &sidecars)
    }

    async fn run_curator(
        &mut self,
        classic: bool,
        session_count: usize,
        spec: &WorkloadSpec,
        control: &RunControl,
    ) -> Result<Report> {
        let (items, size) = (spec.items(), spec.size());
        let lock = match spec.workload {
            _ if classic => format!("lock=classic calls={}", self.options.scale_count(CLASSIC_CALLS)),
            Workload::Shared => "lock=read".into(),
            Workload::Counted => format!("lock=semaphore permits={size}"),
            Workload::Several => format!("lock=multi width={size}"),
            _ => "lock=mutex".into(),
        };
        // A multi-lock's paths count as one item.
        let items = if spec.workload == Workload::Several { ItemDistribution::Count(1) } else { items };
        let mut options = format!("{lock} path=/curator/lock items={items} callers={}", spec.callers());
        if !classic {
            options += &format!(" sessions={session_count} wait=60000 {}", format_timing_options(control));
        }
        if spec.workload != Workload::Sale {
            return self.get_or_start_curator().await?.run(&options, None).await;
        }
        let counters = Counters::create(&self.redis, spec).await?;
        options += &self.format_sale_options(&counters.expected_stock);
        let report = self.get_or_start_curator().await?.run(&options, Some(&counters.expected_stock)).await?;
        counters.verify(report).await
    }

    /// Formats the options that make the Curator peer sell the items of `expected_stock`.
    pub fn format_sale_options(&self, expected_stock: &ExpectedStock) -> String {
        format!(
            " redis={} key={}{}",
            self.redis.address().port(),
            redis::KEY_PREFIX,
            expected_stock.names.prefix
        )
    }

    pub async fn get_or_start_curator(&mut self) -> Result<&mut Curator> {
        let curator = match self.curator.take() {
            Some(curator) => curator,
            None => Curator::start(&self.zookeeper_address).await?,
        };
        Ok(self.curator.insert(curator))
    }

    /// Deletes all data, including the sidecars' root, which lock caching requires to be new. Otherwise
    /// ZooKeeper would also delete one round's empty containers during the next round.
    pub async fn clear(&self) -> Result<()> {
        self.redis.query::<()>(&["FLUSHALL"]).await?;
        'retry: loop {
            let mut level = self.list_child_paths("/").await?;
            level.retain(|path| path != "/zookeeper");
            let mut paths = Vec::new();
            while !level.is_empty() {
                let next_level =
                    try_join_all(level.iter().map(|path| self.list_child_paths(path))).await?.concat();
                paths.append(&mut level);
                level = next_level;
            }
            paths.reverse();
            for paths in paths.chunks(DELETES_PER_MULTI) {
                let mut multi = self.zookeeper.new_multi_writer();
                paths.iter().try_for_each(|path| multi.add_delete(path, None))?;
                match multi.commit().await.map_err(Error::from) {
                    // ZooKeeper's container cleanup, or a killed sidecar's last request, changed the tree.
                    Err(Error::NoNode | Error::NotEmpty) => continue 'retry,
                    other => other?,
                };
            }
            return Ok(());
        }
    }

    async fn list_child_paths(&self, parent: &str) -> Result<Vec<String>> {
        let children = match self.zookeeper.list_children(parent).await {
            Err(Error::NoNode) => Vec::new(),
            other => other?,
        };
        Ok(children.iter().map(|child| format!("{}/{child}", parent.trim_end_matches('/'))).collect())
    }
}

/// Formats `control` as options of the Curator peer.
pub fn format_timing_options(control: &RunControl) -> String {
    format!("warmup={} millis={}", control.warmup.as_millis(), control.duration.as_millis())
}
