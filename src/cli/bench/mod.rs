//! `lockusher bench` and its load generator.
//!
//! [`runner::run_workload`] runs a workload on sidecars. To measure another system with the same method, pass
//! custom callers to [`driver::run_callers`], or custom lock clients to [`lock_checker::run_lock_clients`].

pub mod client;
mod command;
pub mod driver;
pub mod expected_stock;
pub mod failure;
pub mod fixture;
pub mod grpc;
pub mod json;
pub mod lock_checker;
pub mod locks;
pub mod names;
mod orders;
pub mod report;
pub mod request_fields;
pub mod rpc;
pub mod runner;
pub mod stock;
pub mod workload;

pub(super) use command::{Args, run};
