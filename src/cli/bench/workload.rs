//! The workloads and their command-line options.

use clap::{ValueEnum, value_parser};

use super::names::{ItemDistribution, NameStyle, Names};

/// Bounds memory and setup time: each name has an entry in the run's state, and each item must be created
/// and deleted.
const MAX_NAMES: usize = 1_000_000;
/// Each held lock needs an open `Hold` stream.
const MAX_HELD_LOCKS: usize = 10_000;
/// At this exponent, 99.9% of the calls already select the first name.
const MAX_ZIPF_EXPONENT: f64 = 10.0;

/// The operation that each caller repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Workload {
    /// Buy one unit, with a request id
    Sale,
    /// Buy one unit of an item that has a buyer limit
    Limited,
    /// Attempt to buy an item whose stock is 0
    SoldOut,
    /// Buy a cart of --size items [3]
    Cart,
    /// Buy single units in BatchStock calls of --size sales [100]
    Batch,
    /// Reserve one unit
    Reserve,
    /// Reserve one unit, and confirm the reservation
    Confirm,
    /// Reserve one unit, and cancel the reservation
    Cancel,
    /// Buy one unit, and refund it
    Refund,
    /// Change the quantity and the ttl of a reservation, which is replaced after 20 updates
    Update,
    /// Reserve two units, and confirm one
    PartialConfirm,
    /// Refund one unit of a sale, which is replaced after 20 refunds
    PartialRefund,
    /// Write off one unit
    Adjust,
    /// List a page of an item's reservations, of which each caller makes one
    ListReservations,
    /// Read an item
    Get,
    /// Add one unit
    Incr,
    /// Compare-and-set the caller's own item
    Set,
    /// Look up a sale by its request id
    LookUp,
    /// List all of --items [100] items
    ListStock,
    /// Delete the caller's own item, and create it again
    Delete,
    /// Acquire and release a lock
    Lock,
    /// Acquire and release a shared lock
    Shared,
    /// Like shared, but one caller in ten acquires the lock exclusively
    ReadWrite,
    /// Acquire and release a semaphore with --size permits [10]
    Counted,
    /// Acquire and release --size locks at once [3]
    Several,
    /// Acquire a lock with Hold, and cancel the call
    Hold,
    /// Acquire a lock, force its release, and release it
    ForceRelease,
    /// Renew a lease
    Renew,
    /// Re-enter a held lock, and release that lease
    Reenter,
    /// Inspect a held lock
    Inspect,
    /// Watch a held lock until the first message
    Watch,
    /// List all of --items [100] held locks
    List,
}

/// How a workload is set up and checked.
#[derive(PartialEq)]
pub(super) enum WorkloadKind {
    Stock,
    AcquireRelease,
    HeldLocks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Protocol {
    /// One HTTP/2 connection to each sidecar
    Grpc,
    /// One HTTP/1.1 connection for each caller
    Json,
    /// Like grpc, but through the generated tonic client, which uses more CPU
    Tonic,
}

/// A workload and its parameters.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct WorkloadSpec {
    /// The operation that each caller repeats
    #[arg(default_value = "lock", ignore_case = true)]
    pub workload: Workload,
    /// Number of concurrent callers
    #[arg(long, short, default_value = "100", value_parser = value_parser!(u32).range(1..=100_000))]
    callers: u32,
    /// Number of locks or items to select from; `each` for one per caller; `new` for a new lock per call
    /// [default: the minimum that the workload needs]
    #[arg(long, value_name = "N|each|new")]
    items: Option<ItemDistribution>,
    /// Select from --items N with a Zipf distribution of this exponent, such as 1 [default: uniform]
    #[arg(long, value_name = "EXPONENT", value_parser = parse_zipf_exponent)]
    zipf: Option<f64>,
    /// For cart, batch, counted and several: the number of items, sales, permits or locks
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    size: Option<u32>,
    /// Length and character set of the names
    #[arg(long, value_name = "STYLE", default_value = "plain", ignore_case = true)]
    names: NameStyle,
    /// Transport protocol
    #[arg(long, default_value = "grpc", ignore_case = true)]
    pub protocol: Protocol,
}

fn parse_zipf_exponent(text: &str) -> Result<f64, String> {
    let exponent = text.trim().parse().ok().filter(|exponent| (0.0..=MAX_ZIPF_EXPONENT).contains(exponent));
    exponent.ok_or_else(|| format!("expected a number from 0 to {MAX_ZIPF_EXPONENT}"))
}

impl WorkloadSpec {
    pub fn callers(&self) -> usize {
        self.callers as usize
    }

    pub fn size(&self) -> usize {
        self.size.or(self.default_size()).unwrap_or(1) as usize
    }

    pub fn items(&self) -> ItemDistribution {
        self.items.unwrap_or(match self.workload {
            Workload::List | Workload::ListStock => ItemDistribution::Count(100),
            Workload::ForceRelease => ItemDistribution::Each,
            _ if self.needs_name_per_caller() => ItemDistribution::Each,
            _ => ItemDistribution::Count(self.width()),
        })
    }

    /// Generates names with a new random prefix.
    pub fn generate_names(&self) -> Names {
        let mut names = Names::new(self.names, self.items(), self.callers(), self.width());
        if let Some(exponent) = self.zipf {
            names = names.with_zipf(exponent);
        }
        if self.workload == Workload::Cart { names.with_hash_tag() } else { names }
    }

    pub(super) fn kind(&self) -> WorkloadKind {
        use Workload::*;
        match self.workload {
            Lock | Shared | ReadWrite | Counted | Several | Hold | ForceRelease => {
                WorkloadKind::AcquireRelease
            }
            Renew | Reenter | Inspect | Watch | List => WorkloadKind::HeldLocks,
            _ => WorkloadKind::Stock,
        }
    }

    fn default_size(&self) -> Option<u32> {
        match self.workload {
            Workload::Cart | Workload::Several => Some(3),
            Workload::Counted => Some(10),
            Workload::Batch => Some(100),
            _ => None,
        }
    }

    /// Whether each caller needs its own item or lease. A lease is valid only at the sidecar that granted it.
    fn needs_name_per_caller(&self) -> bool {
        matches!(self.workload, Workload::Set | Workload::Delete | Workload::Renew | Workload::Reenter)
    }

    /// The number of names in one call.
    fn width(&self) -> usize {
        if matches!(self.workload, Workload::Cart | Workload::Several) { self.size() } else { 1 }
    }

    pub(super) fn validate(&self, names: &Names) -> Result<(), String> {
        use Workload::*;
        let (workload, items, width) = (self.workload, self.items(), self.width());
        let max_names = if self.kind() == WorkloadKind::HeldLocks { MAX_HELD_LOCKS } else { MAX_NAMES };
        Err(if self.size.is_some() && self.default_size().is_none() {
            format!("`{workload}` takes no --size; cart, batch, counted and several do")
        } else if items == ItemDistribution::New && self.kind() != WorkloadKind::AcquireRelease {
            format!(
                "`{workload}` uses items or locks that are created before the run, so --items can't be `new`"
            )
        } else if items != ItemDistribution::Each && self.needs_name_per_caller() {
            format!("in `{workload}` each caller has its own item or lease, so --items must be `each`")
        } else if matches!(items, ItemDistribution::Count(count) if count < width) {
            format!("--items must be at least --size, which is {width}")
        } else if self.zipf.is_some() && !matches!(items, ItemDistribution::Count(2..)) {
            format!("--zipf requires --items to be a number from 2, not `{items}`")
        } else if names.count() > max_names {
            format!(
                "`{workload}` can use at most {max_names} names, not {}: lower --items or --callers",
                names.count()
            )
        } else if self.protocol != Protocol::Grpc && matches!(workload, Hold | Watch) {
            format!("`{workload}` is a stream, so --protocol must be `grpc`")
        } else {
            return Ok(());
        })
    }
}
