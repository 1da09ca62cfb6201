//! `lockusher locks`.

use std::time::SystemTime;

use super::{client::Client, output};
use crate::{
    model::limits::MAX_LOCK_PAGE_SIZE,
    proto::{
        ForceReleaseRequest, Holder, InspectLockRequest, ListLocksRequest, ListLocksResponse, LockMode,
        WatchLockRequest, lock_service_client::LockServiceClient,
    },
    telemetry::escape_control_characters,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the locks that are held or waited for
    #[command(alias = "ls")]
    List {
        /// Only names that start with this
        prefix: Option<String>,
        #[command(flatten)]
        client: Client,
    },
    /// Show who holds a lock and who waits for it
    Inspect(Target),
    /// Print a lock's holders now and after each change, until Ctrl-C
    Watch(Target),
    /// End a holder's lease. The lock is freed when the holder releases it or its ttl expires
    ForceRelease {
        /// The holder's fencing token, from `lockusher locks inspect`, so that a successor can't be hit
        #[arg(long)]
        token: i64,
        /// Why, for the logs of this sidecar and the holder's
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The lock
    name: String,
    #[command(flatten)]
    client: Client,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::List { prefix, client } => list(prefix.unwrap_or_default(), client).await,
        Command::Inspect(target) => inspect(target).await,
        Command::Watch(target) => watch(target).await,
        Command::ForceRelease { token, reason, target } => {
            force_release(target, token, reason.unwrap_or_default()).await
        }
    }
}

async fn list(prefix: String, client: Client) -> anyhow::Result<()> {
    let mut service = LockServiceClient::new(client.connect().await?);
    let mut request =
        ListLocksRequest { prefix, page_size: MAX_LOCK_PAGE_SIZE.try_into()?, ..Default::default() };
    let mut all = ListLocksResponse::default();
    loop {
        let page = client.call(service.list_locks(request.clone())).await?;
        all.locks.extend(page.locks);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    if client.json {
        return output::print_message(&all);
    }
    let rows = all
        .locks
        .iter()
        .map(|lock| [lock.name.clone(), lock.holding().to_string(), lock.waiting().to_string()]);
    Ok(output::print_table(["NAME", "HOLDING", "WAITING"], rows)?)
}

async fn inspect(Target { name, client }: Target) -> anyhow::Result<()> {
    let mut service = LockServiceClient::new(client.connect().await?);
    let lock = client.call(service.inspect_lock(InspectLockRequest { name: name.clone() })).await?;
    if client.json {
        return output::print_message(&lock);
    }
    if lock.holders.is_empty() && lock.queue.is_empty() {
        return Ok(output::print_text(&format!("{name:?} is free\n"))?);
    }
    let holders = lock.holders.iter().map(|holder| {
        let state = if holder.force_release_requested { "ending" } else { "holds" };
        let kind = format_mode(holder.mode(), holder.permits, holder.foreign);
        [state.into(), holder.owner.clone(), kind, format_token(holder), output::format_age(holder.age)]
    });
    let waiters = lock.queue.iter().map(|waiter| {
        let kind = format_mode(waiter.mode(), waiter.permits, waiter.foreign);
        ["waits".into(), waiter.owner.clone(), kind, "-".into(), output::format_age(waiter.age)]
    });
    output::print_table(["STATE", "OWNER", "MODE", "TOKEN", "AGE"], holders.chain(waiters))?;
    match usize::try_from(lock.queue_length())?.saturating_sub(lock.queue.len()) {
        0 => Ok(()),
        more => Ok(output::print_text(&format!("and {more} more wait\n"))?),
    }
}

async fn watch(Target { name, client }: Target) -> anyhow::Result<()> {
    let mut service = LockServiceClient::new(client.connect().await?);
    let mut changes = client.call(service.watch_lock(WatchLockRequest { name })).await?;
    while let Some(change) = changes.message().await.map_err(|status| client.build_error(&status))? {
        if client.json {
            output::print_message(&change)?;
            continue;
        }
        let holders = Vec::from_iter(change.holders.iter().map(format_holder)).join(", ");
        let state = match change.holders.first() {
            None => "free".into(),
            Some(holder) if !holder.foreign && holder.fencing_token == 0 => {
                "held (the holder changes too often to be identified)".into()
            }
            Some(_) => format!("held by {holders}"),
        };
        output::print_text(&format!("{}  {state}\n", humantime::format_rfc3339_millis(SystemTime::now())))?;
    }
    Ok(())
}

async fn force_release(
    Target { name, client }: Target,
    fencing_token: i64,
    reason: String,
) -> anyhow::Result<()> {
    let mut service = LockServiceClient::new(client.connect().await?);
    let request = ForceReleaseRequest { name, fencing_token, reason, requester: get_requester() };
    let reply = client.call(service.force_release(request)).await?;
    if client.json {
        return output::print_message(&reply);
    }
    let holder = format_holder(&reply.holder.unwrap_or_default());
    Ok(output::print_text(&format!(
        "{holder} is being revoked. The lock is freed when it is released or its ttl expires\n"
    ))?)
}

/// Returns `USER@HOST`, truncated to fit the limit of `requester`.
fn get_requester() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|variable| std::env::var(variable).ok());
    let host = nix::unistd::gethostname().unwrap_or_default();
    format!("{:.30}@{:.30}", user.as_deref().unwrap_or("unknown"), host.to_string_lossy())
}

fn format_holder(holder: &Holder) -> String {
    format!("{} (token {})", escape_control_characters(&holder.owner), format_token(holder))
}

fn format_token(holder: &Holder) -> String {
    if holder.foreign { "-".into() } else { holder.fencing_token.to_string() }
}

fn format_mode(mode: LockMode, permits: i32, foreign: bool) -> String {
    match (foreign, permits, mode) {
        (true, ..) => "foreign".into(),
        (_, 1.., _) => format!("1 of {permits}"),
        (.., LockMode::Shared) => "shared".into(),
        _ => "exclusive".into(),
    }
}
