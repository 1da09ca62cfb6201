//! What keeps one load from harming another: the memory budget, and bounds on reads and CPU-heavy steps.

mod budget;
mod coalescer;
pub mod cost;
mod pacing;
mod resident;

pub use budget::{BUDGET, MemoryBudget, MemoryClass, Reservation};
pub use coalescer::ReadCoalescer;
pub use pacing::{run_blocking, yield_before_bulk_step};
pub use resident::{monitor_resident_size, request_resident_size_check};
