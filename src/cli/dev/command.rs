//! `lockusher dev`: a sidecar with a temporary ZooKeeper and Redis.

use anyhow::{anyhow, ensure};
use tokio::time::sleep;

use super::{redis::Redis, zookeeper::ZooKeeper};
use crate::{
    cli::{output, serve},
    config::{ListenAddress, SidecarConfig},
    server::{FINAL_FLUSH_TIMEOUT, HEALTH_POLL_INTERVAL, Sidecar},
};

/// With `HEALTH_POLL_INTERVAL`, this gives a readiness timeout of one minute.
const MAX_READINESS_POLLS: u32 = 600;

#[derive(clap::Args)]
#[command(after_help = "The servers listen on loopback. They are stopped and their data is deleted on exit.")]
pub struct Args {
    #[command(flatten)]
    sidecar: SidecarConfig,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let access = &args.sidecar.callers.access;
    let is_unauthenticated = access.token_file.is_none() && access.tls_cert.is_none();
    let (bound, mut signals) = serve::prepare_process(args.sidecar).await?;
    let start = async {
        eprintln!("Starting a private ZooKeeper and Redis...");
        let (zookeeper, redis) = tokio::try_join!(ZooKeeper::start(), Redis::start())?;
        let ensemble = zookeeper.address().to_string().parse().map_err(|error: String| anyhow!(error))?;
        let sidecar = bound.start(&ensemble, Some(&redis.url()))?;
        for _ in 0..MAX_READINESS_POLLS {
            if sidecar.health.get_unready_causes().is_empty() {
                break;
            }
            sleep(HEALTH_POLL_INTERVAL).await;
        }
        let causes = sidecar.health.get_unready_causes();
        ensure!(causes.is_empty(), "{}; check the --zk- and --redis- flags", causes.join("; "));
        Ok((zookeeper, redis, sidecar))
    };
    let (zookeeper, redis, sidecar) = tokio::select! {
        started = start => started?,
        () = signals.wait_for_signal() => return Ok(()),
    };
    serve::print_addresses(&sidecar);
    let calls = if is_unauthenticated { format_example_calls(&sidecar) } else { String::new() };
    let (zk, url) = (zookeeper.address(), redis.url());
    let servers = format!(
        "ZooKeeper is at {zk} and Redis at {url}. Ctrl-C stops all three.\n\
         Another sidecar can join them with --zk {zk} --redis {url}"
    );
    _ = output::print_text(&format!("{servers}\n{calls}"));
    // No lock can be granted after ZooKeeper stops, so the drain need not wait for leases to expire.
    signals.serve_until_signal(sidecar, FINAL_FLUSH_TIMEOUT).await
}

fn format_example_calls(sidecar: &Sidecar) -> String {
    let address = &sidecar.address;
    // Use `argv[0]`, because a fresh build is not on the PATH.
    let program = std::env::args_os().next().unwrap_or_default().display().to_string();
    let program = if program.contains(' ') { format!("{program:?}") } else { program };
    let (grpcurl, curl) = match address {
        ListenAddress::Tcp(_) => (address.to_string(), format!("http://{address}")),
        ListenAddress::Unix(path) => {
            (format!("-authority localhost {address}"), format!("--unix-socket {path:?} http://localhost"))
        }
    };
    format!(
        r#"
Take a lock, stock an item, and sell one:

  grpcurl -plaintext -d '{{"name": "door"}}' {grpcurl} lockusher.v1.LockService/Acquire
  grpcurl -plaintext -d '{{"stock_id": "7", "quantity": 5}}' {grpcurl} lockusher.v1.StockService/SetStock
  grpcurl -plaintext -d '{{"stock_id": "7", "quantity": 1, "request_id": "order-1"}}' {grpcurl} lockusher.v1.StockService/DecrStock

Or without grpcurl:

  curl --json '{{"name": "gate"}}' {curl}/lockusher.v1.LockService/Acquire
  {program} run --address {address} report -- date
  {program} stock set --address {address} 8 5

"#
    )
}
