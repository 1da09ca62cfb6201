//! The process's Prometheus metrics. No label ever holds a client's text.

use std::sync::LazyLock;

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use crate::model::Reason;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// [`Metrics::new`] has each metric's help text.
pub struct Metrics {
    pub lock_wait_seconds: Histogram,
    pub lock_hold_seconds: Histogram,
    pub leases_lost: Counter,
    pub waiters: Gauge,
    pub leases: Gauge,
    pub places: Gauge,
    pub zookeeper_ready: Gauge,
    pub zookeeper_sessions: Counter,
    pub zookeeper_watch_events: Counter,
    pub zookeeper_batch_size: Histogram,
    pub redis_ready: Gauge,
    pub redis_latency_seconds: Histogram,
    pub sale_log_backlog: Gauge,
    pub sale_log_limit: Gauge,
    pub stock_batch_size: Histogram,
    pub stock_rolled_back: Gauge,
    pub stock_lock_mismatch: Gauge,
    pub connections: Gauge,
    pub memory_limit_bytes: Gauge,
    pub memory_reserved_bytes: Family<[(&'static str, &'static str); 1], Gauge>,
    calls: Family<[(&'static str, String); 1], Counter>,
    call_durations: Family<[(&'static str, String); 1], Histogram>,
    errors: Family<[(&'static str, &'static str); 1], Counter>,
    registry: Registry,
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("lockusher");
        let r = &mut registry;
        let seconds = || Histogram::new(exponential_buckets(0.000_25, 4.0, 12));
        let sizes = || Histogram::new(exponential_buckets(1.0, 2.0, 11));
        Self {
            lock_wait_seconds: register(r, "lock_wait_seconds", "Time from a call to its grant", seconds()),
            lock_hold_seconds: register(r, "lock_hold_seconds", "Time from a grant to its end", seconds()),
            leases_lost: register_default(r, "leases_lost", "Leases that ended without a release"),
            waiters: register_default(r, "waiters", "Requests that are waiting for a lock"),
            leases: register_default(r, "leases", "Leases that are held"),
            places: register_default(r, "places", "This sidecar's entries in lock queues"),
            zookeeper_ready: register_default(r, "zookeeper_ready", "1 while the session allows grants"),
            zookeeper_sessions: register_default(r, "zookeeper_sessions", "ZooKeeper sessions started"),
            zookeeper_watch_events: register_default(r, "zookeeper_watch_events", "Watches that fired"),
            zookeeper_batch_size: register(
                r,
                "zookeeper_batch_size",
                "Operations in a ZooKeeper write",
                sizes(),
            ),
            redis_ready: register_default(
                r,
                "redis_ready",
                "0 while a configured Redis can't take writes, else 1",
            ),
            redis_latency_seconds: register(
                r,
                "redis_latency_seconds",
                "Round trip of a pipeline of batches, with replication",
                create_latency_histogram(),
            ),
            sale_log_backlog: register_default(
                r,
                "sale_log_backlog",
                "Unacknowledged entries in the longest sale log",
            ),
            sale_log_limit: register_default(r, "sale_log_limit", "The value of --stock-log-limit"),
            stock_batch_size: register(r, "stock_batch_size", "Operations in a Redis script call", sizes()),
            stock_rolled_back: register_default(
                r,
                "stock_rolled_back",
                "1 while a Redis rollback is not accepted",
            ),
            stock_lock_mismatch: register_default(
                r,
                "stock_lock_mismatch",
                "1 while sidecars differ in --stock-lock",
            ),
            connections: register_default(r, "connections", "Open client connections"),
            memory_limit_bytes: register_default(r, "memory_limit_bytes", "The value of --max-memory"),
            memory_reserved_bytes: register_default(
                r,
                "memory_reserved_bytes",
                "Memory budget in use by class",
            ),
            calls: register_default(r, "calls", "Calls by method"),
            call_durations: register(
                r,
                "call_duration_seconds",
                "Duration of unary calls by method",
                Family::new_with_constructor(create_latency_histogram),
            ),
            errors: register_default(r, "refusals", "Rejected calls by reason"),
            registry,
        }
    }

    /// Returns a handle that counts the calls of `method` with no further lookup.
    pub fn get_call_counter(&self, method: &str) -> Counter {
        self.calls.get_or_create_owned(&[("method", method.into())])
    }

    /// Returns a handle that records the durations of `method` with no further lookup.
    pub fn get_call_duration_histogram(&self, method: &str) -> Histogram {
        self.call_durations.get_or_create_owned(&[("method", method.into())])
    }

    pub fn count_error(&self, reason: Reason) {
        self.errors.get_or_create(&[("reason", reason.into())]).inc();
    }

    /// Returns all metrics as OpenMetrics text.
    pub fn render(&self) -> String {
        let mut output = String::new();
        text::encode(&mut output, &self.registry).expect("writing to a string can't fail");
        output
    }
}

fn create_latency_histogram() -> Histogram {
    Histogram::new([0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0])
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn register_default<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    register(registry, name, help, M::default())
}
