//! The command-line interface.

pub mod bench;
mod client;
pub mod dev;
mod diagnostics;
mod locks;
mod output;
mod run;
mod runtime;
mod serve;
mod stock;

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches};

use self::{diagnostics::print_error, runtime::block_on};

/// Fair locks on ZooKeeper, and stock in Redis that never oversells, for any language
#[derive(clap::Parser)]
#[command(name = "lockusher", version, max_term_width = 110)]
#[command(after_help = "Start with `lockusher dev`. In another terminal, try `lockusher run door -- date`.")]
enum Cli {
    /// Run the sidecar
    Serve(Box<serve::Args>),
    /// Run a sidecar with a temporary ZooKeeper and Redis, for development
    Dev(Box<dev::Args>),
    /// Run a command while holding a lock
    Run(run::Args),
    /// List, inspect, watch and force-release locks
    #[command(subcommand, alias = "lock")]
    Locks(locks::Command),
    /// Sell, reserve, refund, count, import and export stock
    #[command(subcommand)]
    Stock(stock::Command),
    /// Generate load on a sidecar, and report its throughput and latency
    Bench(bench::Args),
    /// Print a shell's completion script
    #[command(after_help = "For bash, add this to ~/.bashrc: source <(lockusher completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

/// Builds the clap command. Help omits the values of environment variables, which may be secrets.
pub fn command() -> clap::Command {
    fn hide_env_values(command: clap::Command) -> clap::Command {
        command
            .mut_args(|arg| if arg.get_env().is_some() { arg.hide_env_values(true) } else { arg })
            .mut_subcommands(hide_env_values)
    }
    hide_env_values(Cli::command())
}

pub fn main() -> ExitCode {
    if let Some(code) = run::run_if_helper() {
        return code;
    }
    let result = match Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit()) {
        Cli::Serve(args) => block_on(serve::run(*args)),
        Cli::Dev(args) => block_on(dev::run(*args)),
        Cli::Run(args) => return run::run(&args),
        Cli::Stock(command) => block_on(stock::run(command)),
        Cli::Locks(command) => block_on(locks::run(command)),
        Cli::Bench(args) => block_on(bench::run(args)),
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "lockusher", &mut script);
            output::print_text(&String::from_utf8_lossy_owned(script)).map_err(Into::into)
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader closed the pipe, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            match error.downcast_ref() {
                Some(client::JsonFormattedError(json)) => eprintln!("{json}"),
                None => print_error(format_args!("{error:#}")),
            }
            ExitCode::FAILURE
        }
    }
}
