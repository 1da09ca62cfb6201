//! `lockusher serve`.

use std::{io, panic, process, time::Duration};

use anyhow::bail;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::output;
use crate::{
    config::{Ensemble, SidecarConfig},
    server::{BoundSidecar, Sidecar},
    telemetry,
};

/// `EX_SOFTWARE`.
const PANIC_EXIT_CODE: i32 = 70;

#[derive(clap::Args)]
#[command(after_help = "Example: lockusher serve --zk zk1:2181,zk2:2181,zk3:2181 --redis redis://redis:6379")]
pub struct Args {
    /// The ZooKeeper servers. `lockusher dev` needs none
    #[arg(long, env = "LOCKUSHER_ZK", value_name = "HOST:PORT[,...][/chroot]")]
    zk: Ensemble,

    /// The Redis that holds stock: redis://HOST:PORT[/DB], redis+sentinel://HOST:PORT[,...]/NAME or
    /// redis+cluster://HOST:PORT[,...], with rediss for TLS [default: none, for locks only]
    // A `String`, because clap's error for an invalid URL would quote its password.
    #[arg(long, env = "LOCKUSHER_REDIS", value_name = "URL")]
    redis: Option<String>,

    #[command(flatten)]
    sidecar: SidecarConfig,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (bound, mut signals) = prepare_process(args.sidecar).await?;
    let sidecar = bound.start(&args.zk, args.redis.as_deref().filter(|url| !url.is_empty()))?;
    print_addresses(&sidecar);
    signals.serve_until_signal(sidecar, Duration::MAX).await
}

/// Sets up the panic hook, logging, resource limits and signal handlers, and binds the listeners.
pub(super) async fn prepare_process(
    config: SidecarConfig,
) -> anyhow::Result<(BoundSidecar, ShutdownSignals)> {
    config.locks.validate_recipe_rules().map_err(anyhow::Error::msg)?;
    // Unwinding would drop leases and close the session while their holders still use the locks.
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        process::exit(PANIC_EXIT_CODE)
    }));
    telemetry::start_logs(&config.telemetry);
    // Client connections must not exhaust the file descriptors that a reconnect to ZooKeeper or Redis needs.
    _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard_limit)| setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit));
    let signals = ShutdownSignals::register()?;
    Ok((BoundSidecar::bind(config).await?, signals))
}

/// Scripts read this line to learn which ports were chosen.
pub(super) fn print_addresses(sidecar: &Sidecar) {
    _ = output::print_text(&format!(
        "listening on {}, admin on {}\n",
        sidecar.address, sidecar.admin_address
    ));
}

/// SIGTERM and SIGINT.
pub(super) struct ShutdownSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl ShutdownSignals {
    fn register() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn wait_for_signal(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// The first signal starts a drain. A later SIGINT aborts the drain, which is as safe as a crash.
    pub async fn serve_until_signal(
        &mut self,
        sidecar: Sidecar,
        drain_timeout: Duration,
    ) -> anyhow::Result<()> {
        let (shutdown_sender, shutdown) = tokio::sync::oneshot::channel();
        let second_interrupt = async {
            self.wait_for_signal().await;
            _ = shutdown_sender.send(());
            self.interrupt.recv().await
        };
        tokio::select! {
            result = sidecar.serve_until(async { _ = shutdown.await }, drain_timeout) => Ok(result?),
            _ = second_interrupt => bail!("drain aborted; held locks are released when the ZooKeeper session expires"),
        }
    }
}
