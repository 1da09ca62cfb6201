//! The Lua scripts, and the encoding of their arguments and replies.

mod errors;
mod fields;
mod pack;
mod reply;
mod reply_code;

use std::sync::LazyLock;

pub(super) use pack::Packer;
pub(super) use reply::{OperationOutcome, parse_reply};

pub(super) struct Script {
    pub source: &'static str,
    pub digest: String,
}

macro_rules! script {
    ($($file:literal),+) => {
        LazyLock::new(|| {
            let source = &*reply_code::inline_reply_codes(concat!($(include_str!($file)),+)).leak();
            Script { source, digest: redis::Script::new(source).get_hash().into() }
        })
    };
}

/// The only script that changes stock.
pub(super) static BATCH: LazyLock<Script> = script!(
    "keys.lua",
    "arguments.lua",
    "dataset.lua",
    "batch.lua",
    "values.lua",
    "plain_sales.lua",
    "items.lua",
    "log.lua",
    "sales.lua",
    "inventory.lua",
    "requests.lua",
    "transitions.lua",
    "updates.lua",
    "partial_refunds.lua",
    "lookups.lua",
    "dispatch.lua"
);
pub(super) static SWEEP: LazyLock<Script> = script!("keys.lua", "sweep.lua");
pub(super) static SCAN: LazyLock<Script> = script!("keys.lua", "scan.lua");
pub(super) static READINESS: LazyLock<Script> = script!("keys.lua", "readiness.lua");
pub(super) static VERIFY: LazyLock<Script> = script!("keys.lua", "dataset.lua", "verify.lua");
pub(super) static ACCEPT: LazyLock<Script> = script!("keys.lua", "dataset.lua", "accept.lua");
pub(super) static BACKLOG: LazyLock<Script> =
    script!("keys.lua", "backlog_arguments.lua", "values.lua", "log.lua", "backlog.lua");
/// The scripts that every primary must have loaded.
pub(super) static SCRIPTS: [&LazyLock<Script>; 7] =
    [&BACKLOG, &BATCH, &SWEEP, &SCAN, &READINESS, &VERIFY, &ACCEPT];

impl Script {
    /// The command, with the key and the argument that `keys.lua` reads.
    pub fn build_command(&self, base: &str, prefix: &str) -> redis::Cmd {
        let mut command = redis::cmd("EVALSHA");
        command.arg(&self.digest).arg(1).arg(base).arg(prefix);
        command
    }
}
