//! The state machine of all locks. It does no I/O and reads no clock.
//!
//! `components` defines [`Engine`], and `api` has its inputs and outputs. Each other file implements one
//! part of the protocol by coordinating the components in `lock::state`.

mod acquire;
mod api;
mod batching;
mod catalog;
mod components;
mod connection;
mod deferred_release;
mod entries;
mod invariants;
mod leases;
mod listings;
mod parents;
mod publishing;
mod recipes;
mod recovery;
mod responses;
mod timeouts;

pub use self::{components::Engine, publishing::PUBLISH_DELAY};
