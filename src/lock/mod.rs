//! Fair locks on ZooKeeper: a state machine that does no I/O, and the task that drives it.

pub mod catalog;
mod command;
pub mod data;
mod driver;
mod engine;
mod errors;
mod handle;
mod holder_watch;
mod idempotency;
mod inspect;
mod max_hold;
mod min_hold;
pub mod namespace;
mod output;
pub mod queue;
mod request;
mod snapshot;
mod start;
mod state;

pub use self::{
    engine::Engine,
    handle::{AcquireGuard, Hold, Locks},
    idempotency::IdempotentRequests,
    inspect::Inspector,
    min_hold::MinHold,
    output::{LeaseOutcome, LockStatus, Output},
    request::{CallerId, ExcludedItems, LockEvent, LockRequest, Renewal},
    start::start,
    state::watch_registry::MAX_OWN_NODE_WATCHES,
};
pub use crate::zookeeper::SettingsError as StartError;
