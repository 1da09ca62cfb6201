//! The command-line interface, tested through the binary.

mod client_command;
mod commands;
mod dev;
mod flag_values;
mod help;
mod import;
mod orders;
mod run;
mod run_jobs;

use client_command::client;
