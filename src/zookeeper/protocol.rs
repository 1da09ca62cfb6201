//! The lock engine's requests to ZooKeeper, and the responses and events, as plain data. Paths are absolute.

use std::time::{Duration, Instant};

use super::ZooKeeperError;

/// One operation of an atomic write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteOp {
    /// A container, unless `persistent`. On `NoNode` its ancestors are created, so that a retry can succeed.
    CreateParent {
        path: String,
        persistent: bool,
    },
    /// An ephemeral znode named `prefix` and a sequence number.
    CreateLockNode {
        prefix: String,
        data: Vec<u8>,
    },
    Delete(String),
    SetData {
        path: String,
        data: Vec<u8>,
        version: i32,
    },
}

impl WriteOp {
    pub fn path(&self) -> &str {
        match self {
            Self::CreateParent { path, .. } | Self::Delete(path) => path,
            Self::CreateLockNode { prefix: path, .. } | Self::SetData { path, .. } => path,
        }
    }

    /// The approximate encoded size.
    pub fn estimate_bytes(&self) -> usize {
        let data = match self {
            Self::CreateLockNode { data, .. } | Self::SetData { data, .. } => data.len(),
            Self::CreateParent { .. } | Self::Delete(_) => 0,
        };
        64 + self.path().len() + data
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Query {
    Children(String),
    Data(String),
}

impl Query {
    pub fn path(&self) -> &str {
        match self {
            Self::Children(path) | Self::Data(path) => path,
        }
    }
}

/// When the watch budget is nearly used, `Low` watches are replaced by polling first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchPriority {
    /// A waiter depends on the watch.
    High,
    Low,
}

/// Each gets exactly one [`Response`], in order, unless the session expires first. Any request can get `Failed`
/// or a connection loss.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// An atomic write.
    Write(Vec<WriteOp>),
    /// Returns a result for each query. The queries are not one snapshot, and may execute after later requests.
    Read(Vec<Query>),
    /// Returns one result. Unless it is `Missing`, [`Event::WatchFired`] follows a change, or occurs spuriously.
    Watch(Query, WatchPriority),
    /// Like `Watch`, but a missing znode is watched for its creation.
    WatchOrCreation(Query),
    /// A write that changes nothing, but is committed by the quorum.
    Heartbeat,
    /// Returns the paths of all this session's ephemeral znodes.
    GetEphemerals,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Send(Request),
    Unwatch(Query),
}

/// Why a server rejected an operation of a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteError {
    NoNode,
    NodeExists,
    NotEmpty,
    BadVersion,
    /// An ACL, a quota, or another cause that a retry does not resolve.
    Denied(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub data: Vec<u8>,
    pub version: i32,
    pub created_zxid: i64,
    /// By ZooKeeper's wall clock.
    pub created_unix_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadResult {
    Children(Vec<String>),
    Node(Node),
    Missing,
    Denied,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    /// The paths of the created lock nodes, in order, and their zxid if there are any.
    Written {
        paths: Vec<String>,
        zxid: i64,
    },
    /// Nothing was written. Only the first failing op is known.
    Rejected {
        index: usize,
        code: WriteError,
    },
    Read(Vec<ReadResult>),
    Acknowledged,
    Ephemerals(Vec<String>),
    /// The server returned an error for the whole request.
    Failed(ZooKeeperError),
    /// The connection was lost. A write may have applied, or may apply later.
    ConnectionLoss,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A new session, with its negotiated timeout and a time before it was created.
    Opened {
        timeout: Duration,
        requested_at: Instant,
        /// Whether the root's data shows that a sidecar with lock caching created it.
        is_root_marked: bool,
    },
    /// An attempt to open a session failed. Attempts continue.
    OpenFailed(ZooKeeperError),
    /// The session may still be valid. Requests wait for the next connection.
    Disconnected,
    /// The session has ended. Its watches are removed, and its pending requests get no response.
    Expired,
    Response(Response),
    WatchFired(Query),
}
