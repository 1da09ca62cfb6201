//! Stock in Redis. One task batches all callers' operations into calls of one Lua script, under cached shared
//! leases on the items' locks.

mod batch;
mod batcher;
mod catalog_lease;
mod handle;
mod job;
mod job_queue;
mod keys;
mod lease_cache;
mod lease_provider;
mod list;
mod lock_admission;
mod log_backlog;
mod monitor;
mod operation;
mod page_reads;
mod readiness;
mod redis;
mod rollback;
mod scan;
mod scheduler;
mod script;
mod sender;
mod start;
mod sweeper;
mod ticks;

pub use handle::Stock;
pub use job::JobClass;
pub use operation::{Action, Operation, OperationDetails, Precondition, StockResponse};
pub use start::{StartError, start};
