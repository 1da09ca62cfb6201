//! Tests of the real binary on real servers, with a module for each topic.

mod admission;
mod bench;
mod chaos;
mod cli;
mod client;
mod deploy;
mod docs;
mod examples;
mod golden;
mod locks;
mod server;
#[path = "../servers/mod.rs"]
mod servers;
mod simulation;
mod stock;
mod stock_faults;
mod support;
