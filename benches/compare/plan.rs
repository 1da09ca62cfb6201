//! The benchmark's rows: each is a workload and the systems that run it.

use System::*;

use crate::{
    isolation::BackgroundLoad,
    shop_plan::{build_isolation_rows, build_shop_rows},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter, clap::ValueEnum)]
#[strum(serialize_all = "kebab-case")]
pub enum System {
    Lockusher,
    Baseline,
    NoStockLock,
    Classic,
    Curator,
    Etcd,
    RedisLock,
    Watch,
    Lua,
    EmptyCall,
    Multis,
}

impl System {
    /// Returns the system's name, its configuration and its guarantees.
    pub fn describe(self) -> [&'static str; 3] {
        match self {
            Lockusher => [
                "lockusher",
                "default settings, unary calls on one connection, a request id on each write",
                "fair, fencing tokens, lock-loss notification, each sale exactly once",
            ],
            Baseline => {
                ["baseline", "the binary that `--baseline` names, run like lockusher", "those of its release"]
            }
            NoStockLock => [
                "`--stock-lock none`",
                "lockusher with that flag",
                "each sale exactly once; an item's lock does not block sales",
            ],
            Classic => [
                "the classic service",
                "Curator with one mutex object for all threads, `GET`, `DECRBY`, a 5 s wait",
                "fair, no token; a retried sale applies twice",
            ],
            Curator => [
                "Curator",
                "a lock object for each thread, a warm JVM; a sale is `GET` and `DECRBY` under the lock",
                "fair, no token; a retried sale applies twice",
            ],
            Etcd => {
                ["etcd", "its lock service, a lease for each caller", "fair; the revision is a fencing token"]
            }
            RedisLock => [
                "a Redis lock",
                "`SET NX PX`, retried after 1 to 20 ms, with a scripted release; it approximates Redisson, without its wait for replicas",
                "not fair, no token, lost in a failover",
            ],
            Watch => {
                ["Redis WATCH/MULTI", "retried until it commits", "no lock; a retried sale applies twice"]
            }
            Lua => ["bare Lua", "one script call for each sale", "no lock; a retried sale applies twice"],
            EmptyCall => {
                ["an empty gRPC call", "tonic's health check, on one thread", "none: an upper bound"]
            }
            Multis => [
                "bare ZooKeeper multis",
                "all callers' creates in two multis, then their deletes",
                "none: an upper bound",
            ],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Topology {
    /// One ZooKeeper and one Redis.
    #[default]
    Single,
    /// Three ZooKeeper servers, and a Redis replica that acknowledges each of lockusher's writes.
    Replicated,
}

/// A measurement that is not a single steady workload. `probes.rs` dispatches each.
#[derive(Clone, Copy)]
pub enum Probe {
    /// Sales on a catalog that is stocked without locks.
    Sales,
    Fleet,
    Isolation(BackgroundLoad),
    Overload,
    BesideClassic,
    Run,
    Ready,
    Metrics,
    Waiters,
    Leases,
    Records,
    ReservationExpiry,
    Import,
}

#[derive(Default)]
pub struct Row {
    /// `section/row`. A case is `section/row/system`.
    pub id: String,
    pub title: String,
    /// The workload, as arguments of `lockusher bench`. Every system in the row runs it.
    pub workload: String,
    /// If set, it runs instead of the plain workload.
    pub probe: Option<Probe>,
    pub systems: Vec<System>,
    /// Whether the row runs three rounds by default instead of one.
    pub is_repeated: bool,
    pub servers: Topology,
    /// The number of sidecars, and of Curator's sessions.
    pub sidecars: usize,
    pub uses_unix_socket: bool,
    /// Whether the servers are behind a delay proxy.
    pub has_network_delay: bool,
    /// The id of the row whose rate is the denominator of this row's ratio.
    pub reference_id: Option<String>,
}

pub fn build_row(id: &str, title: &str, workload: &str) -> Row {
    Row {
        id: id.into(),
        title: title.into(),
        workload: workload.into(),
        systems: vec![Lockusher, Baseline],
        sidecars: 1,
        ..Row::default()
    }
}

fn build_probe_row(id: &str, title: &str, probe: Probe) -> Row {
    Row { probe: Some(probe), ..build_row(id, title, "sale") }
}

impl Row {
    pub fn section(&self) -> &str {
        self.id.split('/').next().unwrap_or_default()
    }

    pub fn case(&self, system: System) -> String {
        format!("{}/{system}", self.id)
    }

    /// Names the client library that sends the measured calls of `system`.
    pub fn describe_client(&self, system: System) -> &'static str {
        match system {
            Classic | Curator => "Curator",
            RedisLock | Watch | Lua => "redis-rs",
            Multis => "zookeeper-client",
            _ if self.workload.contains("--protocol tonic") => "tonic",
            _ if self.workload.contains("--protocol json") => "HTTP/1.1",
            _ => "h2",
        }
    }

    pub fn with_peers(mut self, peers: &[System]) -> Self {
        self.systems.extend(peers);
        self
    }

    pub fn repeated(self) -> Self {
        Self { is_repeated: true, ..self }
    }

    pub fn with_sidecars(self, sidecars: usize) -> Self {
        Self { sidecars, ..self }
    }
}

pub fn build_rows() -> Vec<Row> {
    let classic =
        build_row("classic/sale", "100 callers buy one item; 5,000 calls for the classic service", "sale");
    let sections = [
        build_comparison_rows(),
        build_feature_rows(),
        build_call_rows(),
        build_topology_rows(),
        build_interface_rows(),
        build_scale_rows(),
        vec![classic.with_peers(&[Classic])],
        build_isolation_rows(),
        build_shop_rows(),
    ];
    sections.into_iter().flatten().collect()
}

fn build_comparison_rows() -> Vec<Row> {
    let rows = [
        build_row("targets/sale", "100 callers buy one item", "sale")
            .with_peers(&[Curator, Watch, Lua, EmptyCall]),
        build_row("targets/batch", "100 callers buy one item, in batches of 100", "batch"),
        build_row(
            "targets/gateway",
            "100 buyers of one item, behind 2 batching callers",
            "batch -c 2 --size 50",
        ),
        build_row("targets/four-sidecars", "100 callers buy one item, over 4 sidecars", "sale")
            .with_sidecars(4),
        build_row("targets/500-items", "100 callers buy from 500 items", "sale --items 500"),
        build_row("targets/cold-items", "100 callers buy from 10,000 items", "sale --items 10000")
            .with_peers(&[Curator]),
        build_row("targets/hot-lock", "100 callers, one lock", "lock")
            .with_peers(&[Curator, Etcd, RedisLock]),
        build_row("targets/own-locks", "100 callers, a lock each", "lock --items each")
            .with_peers(&[Curator, Etcd, RedisLock, Multis]),
        build_row("targets/new-names", "100 callers, a new name each time", "lock --items new")
            .with_peers(&[Curator, Etcd, RedisLock, Multis]),
        build_row("targets/alone", "one caller, one lock", "lock -c 1").with_peers(&[Curator, Etcd, Multis]),
        build_row("targets/alone-new-names", "one caller, a new name each time", "lock -c 1 --items new")
            .with_peers(&[Curator, Etcd, Multis]),
    ];
    rows.map(Row::repeated).into()
}

/// Builds a row that runs the workload with `callers` callers.
fn build_row_with_callers(section: &str, [id, title, workload]: [&str; 3], callers: usize) -> Row {
    let title = format!(
        "{title}, {} caller{}",
        indicatif::HumanCount(callers as u64),
        if callers == 1 { "" } else { "s" }
    );
    build_row(&format!("{section}/{id}-{callers}"), &title, &format!("{workload} -c {callers}"))
}

fn build_feature_rows() -> Vec<Row> {
    let features = [
        ["sale", "a sale", "sale"],
        ["cart", "a cart of 3 items", "cart"],
        ["reserve", "a reservation", "reserve"],
        ["batch", "sales in batches of 100", "batch"],
        ["shared", "a shared lock", "shared"],
        ["counted", "a semaphore with 10 permits", "counted"],
        ["several", "3 locks at once", "several"],
    ];
    let rows = features.into_iter().flat_map(|feature| {
        let middle = build_row_with_callers("features", feature, 100).repeated();
        let has_curator_recipe = matches!(feature[0], "shared" | "counted" | "several");
        let middle = if has_curator_recipe { middle.with_peers(&[Curator]) } else { middle };
        [
            build_row_with_callers("features", feature, 1),
            middle,
            build_row_with_callers("features", feature, 1000),
        ]
    });
    rows.collect()
}

fn build_call_rows() -> Vec<Row> {
    let calls = [
        ["lock", "Acquire and Release", "lock"],
        ["read-write", "one writer to nine readers", "read-write"],
        ["hold", "Hold and cancel", "hold"],
        ["renew", "Renew", "renew"],
        ["reenter", "re-entry and Release", "reenter"],
        ["inspect", "InspectLock", "inspect"],
        ["list", "ListLocks, of 100", "list"],
        ["watch", "WatchLock's first message", "watch"],
        ["force-release", "Acquire, ForceRelease and Release", "force-release"],
        ["get", "GetStock", "get"],
        ["incr", "IncrStock", "incr"],
        ["set", "SetStock", "set"],
        ["sold-out", "a sold-out item", "sold-out"],
        ["limited", "a sale under a buyer limit", "limited"],
        ["big-cart", "a cart of 100 items", "cart --size 100"],
        ["refund", "a sale and its refund", "refund"],
        ["confirm", "a reservation, confirmed", "confirm"],
        ["cancel", "a reservation, cancelled", "cancel"],
        ["update", "UpdateReservation", "update"],
        ["partial-confirm", "a reservation, partly confirmed", "partial-confirm"],
        ["partial-refund", "a partial refund", "partial-refund"],
        ["adjust", "AdjustStock", "adjust"],
        ["list-reservations", "ListReservations, of one for each caller", "list-reservations"],
        ["look-up", "looking up a request id", "look-up"],
        ["list-stock", "ListStock, of 100", "list-stock"],
        ["delete", "an item, created and deleted", "delete"],
    ];
    let names = [
        ["long-sale", "sales of 500 items with long names", "sale --items 500 --names long"],
        ["unicode-sale", "sales of 500 items with non-ASCII names", "sale --items 500 --names unicode"],
        ["long-lock", "a lock each, with long names", "lock --items each --names long"],
        ["unicode-lock", "a lock each, with non-ASCII names", "lock --items each --names unicode"],
        ["sold-out", "a sold-out item", "sold-out"],
    ];
    let calls = calls
        .into_iter()
        .flat_map(|call| [1, 1000].map(|callers| build_row_with_callers("calls", call, callers)));
    calls.chain(names.map(|call| build_row_with_callers("calls", call, 100))).collect()
}

fn build_topology_rows() -> Vec<Row> {
    let replicated = [
        build_row("topologies/replica-sale", "100 callers buy one item; WAIT for a replica", "sale"),
        build_row("topologies/ensemble-hot-lock", "100 callers, one lock; three servers", "lock")
            .with_peers(&[Curator]),
        build_row(
            "topologies/ensemble-own-locks",
            "100 callers, a lock each; three servers",
            "lock --items each",
        )
        .with_peers(&[Curator]),
        build_row("topologies/ensemble-alone", "one caller, one lock; three servers", "lock -c 1")
            .with_peers(&[Curator]),
    ];
    let summary = [2, 4, 16].map(|count| {
        build_row(
            &format!("topologies/spread-{count}"),
            &format!("100 callers, one lock, {count} sidecars"),
            "lock",
        )
        .with_sidecars(count)
    });
    let mixed = "100 callers buy one item, beside 10 threads of the classic service on its lock";
    let rows = summary.into_iter().chain([build_probe_row(
        "topologies/beside-classic",
        mixed,
        Probe::BesideClassic,
    )]);
    rows.chain(replicated.map(|row| Row { servers: Topology::Replicated, ..row })).collect()
}

fn build_interface_rows() -> Vec<Row> {
    let loads = [("sale", "100 callers buy one item"), ("lock", "100 callers, one lock")];
    let rows = loads.into_iter().flat_map(|(workload, title)| {
        let build_variant = |id: &str, name: &str, flags: &str| {
            build_row(
                &format!("interfaces/{id}-{workload}"),
                &format!("{title}; {name}"),
                &format!("{workload} {flags}"),
            )
        };
        [
            build_variant("grpc", "gRPC", "").repeated(),
            Row { uses_unix_socket: true, ..build_variant("socket", "gRPC on a Unix socket", "") },
            build_variant("json", "JSON over HTTP/1.1", "--protocol json").repeated(),
        ]
    });
    rows.chain([
        build_probe_row("interfaces/run", "`lockusher run`", Probe::Run),
        build_probe_row("interfaces/ready", "start", Probe::Ready),
        build_probe_row("interfaces/metrics", "metrics", Probe::Metrics),
    ])
    .collect()
}

fn build_scale_rows() -> Vec<Row> {
    vec![
        build_probe_row("scale/waiters", "waiters on one lock", Probe::Waiters),
        build_probe_row("scale/leases", "held locks", Probe::Leases),
        build_probe_row(
            "scale/records",
            "100 callers buy an item that has a million request records",
            Probe::Records,
        ),
        build_probe_row(
            "scale/lapse",
            "100 callers buy an item while 100,000 of its reservations expire",
            Probe::ReservationExpiry,
        ),
        Row {
            systems: vec![Lockusher],
            ..build_probe_row("scale/import", "importing 100,000 items from CSV", Probe::Import)
        },
        build_row("scale/list-1000-items", "one caller lists 1,000 items", "list-stock -c 1 --items 1000"),
        build_row("scale/list-10000-items", "one caller lists 10,000 items", "list-stock -c 1 --items 10000"),
    ]
}
