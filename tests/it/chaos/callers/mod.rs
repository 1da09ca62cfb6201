//! The callers, which generate the load and record the responses.

mod caller;
mod locks;
mod lossy_stock;
mod order_changes;
mod orders;
mod stock;
mod workload;

pub use locks::probe_waiters;
pub use lossy_stock::{probe_lossy_sales, run_lossy_callers, set_lossy_stock};
pub use stock::{ITEMS, create_items, record_final_items};
pub use workload::{REQUIRED_OPERATIONS, probe_locks, probe_sales, run_callers};
