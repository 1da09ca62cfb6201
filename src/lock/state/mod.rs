//! The engine's components. Each owns its fields, changes them only in its own methods, and does not
//! import the engine. Tables return their records by shared reference, so public record fields are read-only.

pub mod entry;
pub mod entry_table;
pub mod ids;
pub mod in_flight;
pub mod intent_table;
pub mod lease_table;
pub mod liveness;
pub mod lock_node;
pub mod lock_table;
pub mod path_budget;
pub mod pending_responses;
pub mod request_queue;
pub mod seller_table;
pub mod session;
pub mod timers;
pub mod waiter_table;
pub mod watch_registry;
pub mod write_batch;
