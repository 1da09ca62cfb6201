//! The errors of the Redis connections. No message contains a password.

use std::sync::Arc;

use crate::config::{CredentialFileError, TextFileError};

/// A `--redis*` setting with which no connection can succeed.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("--redis-tls-ca and --redis-tls-cert need a --redis URL that starts with rediss")]
    TlsFilesWithoutTls,
    #[error("--redis contains a password, and --redis-password-file is set too; keep one")]
    TwoPasswords,
    #[error(transparent)]
    PasswordFile(#[from] TextFileError),
    #[error(transparent)]
    TlsFile(#[from] CredentialFileError),
    #[error("--redis or the --redis-tls files are invalid: {0}")]
    Client(#[from] redis::RedisError),
}

/// Why a Redis command failed or was not sent. `address` is the server's `HOST:PORT`.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RedisError {
    #[error("Redis has not replied yet")]
    NotConnected,
    #[error(transparent)]
    Settings(Arc<SettingsError>),
    #[error("can't connect to Redis at {address}: {cause}")]
    Connect { address: Arc<str>, cause: String },
    #[error("Redis at {address} requires a password (NOAUTH); set it in {flag}")]
    PasswordRequired { address: Arc<str>, flag: &'static str },
    #[error("Redis at {address} did not reply: {cause}")]
    ConnectionLost { address: Arc<str>, cause: String },
    #[error("Redis at {address} replied with an error: {code} {details}")]
    Server { address: Arc<str>, code: String, details: String },
    #[error("Redis at {address} sent a reply of an unexpected form")]
    UnexpectedReply { address: Arc<str> },

    #[error("no Sentinel knows the primary {name:?}: {cause}")]
    NoSentinel { name: String, cause: Box<RedisError> },
    #[error("Redis Cluster at {address} has no slots assigned")]
    NoSlotsAssigned { address: Arc<str> },
    #[error("no node of Redis Cluster serves slot {slot}")]
    SlotNotServed { slot: u16 },

    #[error("Redis at {address} is part of a cluster; start the --redis URL with redis+cluster://")]
    UnexpectedCluster { address: Arc<str> },
    #[error("Redis at {address} is version {version}; stock needs 6.2 or later")]
    UnsupportedVersion { address: Arc<str>, version: String },
    #[error("Redis at {address} is a replica, not a primary")]
    NotPrimary { address: Arc<str> },
    #[error("Redis at {address} is loading its data")]
    Loading { address: Arc<str> },
    #[error(
        "Redis at {address} has maxmemory-policy {policy}, which could evict a request record and so sell \
         twice; set it to noeviction or a volatile-* policy"
    )]
    UnsafeEviction { address: Arc<str>, policy: String },

    #[error("Redis at {address} rejects writes: {cause}")]
    WritesRejected { address: Arc<str>, cause: String },
    #[error(
        "the ACL of Redis at {address} denies EVALSHA or its keys ({cause}); allow the command, the keys \
         lockusher.v1:* and the keys under --stock-key-prefix"
    )]
    AccessDenied { address: Arc<str>, cause: String },
    #[error(
        "Redis at {address} has {online} replicas online, and a write needs {required} (--redis-replicas)"
    )]
    TooFewReplicas { address: Arc<str>, online: usize, required: u16 },
    #[error(
        "{confirmed} replicas of Redis at {address} confirmed the write in time, and --redis-replicas is \
         {required}"
    )]
    ReplicationTimeout { address: Arc<str>, confirmed: u16, required: u16 },
    #[error(
        "Redis at {address} rejects the WAIT command ({cause}); enable WAIT, or set --redis-replicas 0 to \
         acknowledge writes without replication"
    )]
    WaitRejected { address: Arc<str>, cause: String },
    #[error("the write reached Redis at {address} after its deadline")]
    DeadlineExceeded { address: Arc<str> },
    #[error("Redis at {address} restarted or failed over, and its data is being checked for lost writes")]
    Unverified { address: Arc<str> },
}

impl RedisError {
    /// Whether the slot is being moved or has moved. An `ASK` is not followed, because a script needs all keys
    /// of its slot on one server.
    pub fn is_redirection(&self) -> bool {
        self.has_code(&["MOVED", "ASK", "TRYAGAIN"])
    }

    /// Whether the server rejected a script before running it, with a transient error.
    pub fn is_transient_rejection(&self) -> bool {
        self.is_redirection() || self.has_code(&["NOSCRIPT", "CLUSTERDOWN", "LOADING", "BUSY", "MASTERDOWN"])
    }

    fn has_code(&self, codes: &[&str]) -> bool {
        matches!(self, Self::Server { code, .. } if codes.contains(&code.as_str()))
    }

    /// Classifies `message`, the error of a script's first write, which leaves the data unchanged.
    pub fn from_first_write(address: Arc<str>, message: &str) -> Self {
        let cause = message.trim_end_matches('.').to_owned();
        if cause.contains("READONLY") {
            Self::NotPrimary { address }
        } else if ["NOPERM", "ACL", "user executing the script"].iter().any(|text| cause.contains(text)) {
            Self::AccessDenied { address, cause }
        } else {
            Self::WritesRejected { address, cause }
        }
    }
}
