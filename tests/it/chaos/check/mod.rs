//! The guarantees, as functions from a history to its violations.

mod all;
mod leases;
mod memory;
mod rollback;
mod stock;
#[cfg(test)]
mod tests;

pub use all::find_violations;
pub use memory::{MIN_MEMORY_CHECK_DURATION, get_median, get_memory_trend};
