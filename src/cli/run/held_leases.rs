//! The leases of the enclosing `run` commands, which a nested `run` re-enters.

use std::env;

use serde::{Deserialize, Serialize};

use super::args::Args;

/// The environment variable with the leases as JSON, from the outermost to the innermost.
pub const HELD_LEASES_VARIABLE: &str = "LOCKUSHER_HELD_LEASES";

#[derive(Serialize, Deserialize)]
struct HeldLease {
    lease_id: String,
    names: Vec<String>,
    is_shared: bool,
}

/// Returns the id of the innermost lease on all of `args.names`. Otherwise it returns a conflicting lease on some of
/// them: the sidecar rejects that parent, whereas a new request would deadlock.
pub fn find_parent_lease_id(args: &Args) -> Option<String> {
    // Reentrant leases share one permit, so any number of commands could run under it.
    if args.permits.is_some() {
        return None;
    }
    let count_held_names =
        |lease: &HeldLease| args.names.iter().filter(|name| lease.names.contains(name)).count();
    let leases = read_held_leases().into_iter().filter(|lease| {
        let (held_count, is_conflicting) = (count_held_names(lease), !(args.shared && lease.is_shared));
        held_count == args.names.len() || (held_count > 0 && is_conflicting)
    });
    leases.max_by_key(count_held_names).map(|lease| lease.lease_id)
}

/// Returns the value of [`HELD_LEASES_VARIABLE`] for a command that also holds this lease.
pub fn encode_held_leases(lease_id: &str, args: &Args) -> String {
    let mut leases = read_held_leases();
    leases.push(HeldLease { lease_id: lease_id.into(), names: args.names.clone(), is_shared: args.shared });
    serde_json::to_string(&leases).expect("strings and booleans always encode")
}

fn read_held_leases() -> Vec<HeldLease> {
    env::var(HELD_LEASES_VARIABLE).ok().and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
}
