//! `lockusher stock`.

mod args;
mod batch;
mod command;
mod csv_escape;
mod csv_rows;
mod export;
mod import;
mod items;
mod orders;

pub use command::{Command, run};
