//! Constructors for the errors that lock requests return.

use std::{num::NonZeroU32, time::Duration};

use humantime::format_duration;

use crate::model::{LockName, Reason, RequestError};

pub fn lock_busy(name: &LockName, holder: Option<&str>) -> RequestError {
    let holder = holder.filter(|holder| !holder.is_empty());
    let held_by = holder.map_or_default(|holder| format!(", held by {holder:?}"));
    let message = format!("lock {name:?} is busy{held_by}; retry, or increase wait");
    let error = RequestError::new(Reason::LockBusy, message).with("name", &**name);
    holder.into_iter().fold(error, |error, holder| error.with("holder", holder))
}

/// `cause` follows the words "the lease" in the message.
pub fn lease_lost(cause: &str) -> RequestError {
    RequestError::new(Reason::LeaseLost, format!("the lease {cause}; stop the work that it guards"))
}

pub fn zookeeper_unavailable() -> RequestError {
    let message = "ZooKeeper is unreachable or did not respond in time; retry the request";
    RequestError::new(Reason::ZookeeperUnavailable, message)
}

pub fn access_denied(path: &str, cause: &str) -> RequestError {
    let message =
        format!("ZooKeeper denies access to {path:?} ({cause}); check its ACL and --zk-credentials-file");
    RequestError::new(Reason::ZookeeperDenied, message)
}

pub fn ttl_too_long(ttl: Duration, max_ttl: Duration) -> RequestError {
    let (ttl, max_ttl) = (format_duration(ttl), format_duration(max_ttl));
    let problem = format_args!(
        "is {ttl}; the maximum is {max_ttl}, half the ZooKeeper session timeout. \
         To keep a lock for longer, call Renew, or use Hold"
    );
    RequestError::invalid("ttl", problem).with("limit", max_ttl)
}

pub fn permits_mismatch(name: &LockName, permits: NonZeroU32) -> RequestError {
    let message =
        format!("lock {name:?} is in use with permits {permits}; all its callers must use that value");
    RequestError::new(Reason::PermitsMismatch, message).with("name", &**name).with("permits", permits)
}

pub fn path_limit_reached(limit: usize) -> RequestError {
    let message = format!(
        "this sidecar's znodes have reached {limit} bytes of paths, the limit of one ZooKeeper session; \
         release some locks, shorten their names or --zk-root, or distribute them over more sidecars"
    );
    RequestError::new(Reason::LimitReached, message).with("limit", limit)
}

pub fn tokens_exhausted() -> RequestError {
    let message = "the ensemble's zxid is too large for a fencing token; migrate to a new ensemble";
    RequestError::new(Reason::TokensExhausted, message)
}
