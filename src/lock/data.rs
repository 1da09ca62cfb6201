//! A lock node's data, as UTF-8 JSON, and the format of fencing tokens. Other releases read the data, so
//! fields may be added but never renamed or removed.

use serde::{Deserialize, Serialize};

use crate::model::limits::MAX_OWNER_BYTES;

/// The index of a grant within its queue entry is the low 12 bits of its fencing token.
pub const MAX_CALLERS_PER_ENTRY: usize = 1 << 12;
/// Bounds the size of a node that has many shared holders.
const MAX_RECORDED_FORCE_RELEASES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeData {
    /// It also distinguishes our nodes from Curator's, which have the same names.
    #[serde(rename = "lockusher")]
    pub format_version: u32,
    /// The `owner` of the request that created the node.
    pub owner: String,
    /// The node belongs to a cached lease, which is released on contention and publishes no holders.
    #[serde(rename = "warm", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cached: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<PublishedHolder>,
    /// The latest force-releases, for the log of the node's sidecar.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub force_releases: Vec<ForceRelease>,
}

/// Who requested a force-release, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForceRelease {
    pub token: i64,
    pub requester: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedHolder {
    pub owner: String,
    pub token: i64,
    /// The time from the node's creation to the grant.
    pub waited_ms: u64,
    /// Any sidecar may set this, to request that the node's owner revokes the lease.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force_release: bool,
}

impl NodeData {
    pub fn new(owner: &str, is_cached: bool, holders: Vec<PublishedHolder>) -> Self {
        Self { format_version: 1, owner: owner.into(), is_cached, holders, force_releases: Vec::new() }
    }

    pub fn record_force_release(&mut self, request: ForceRelease) {
        if self.force_releases.len() >= MAX_RECORDED_FORCE_RELEASES {
            self.force_releases.remove(0);
        }
        self.force_releases.push(request);
    }

    /// Returns `None` for another client's data.
    pub fn decode(data: &[u8]) -> Option<Self> {
        serde_json::from_slice(data).ok()
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("strings and numbers always encode")
    }
}

/// Returns the first holder's `owner`, or else the node's. Another client's data is returned as text: Curator
/// stores its address there, and kazoo an identifier.
pub fn decode_owner(data: &[u8]) -> String {
    match NodeData::decode(data) {
        Some(data) => data.holders.into_iter().next().map_or(data.owner, |holder| holder.owner),
        None => String::from_utf8_lossy(&data[..data.len().min(MAX_OWNER_BYTES)]).into(),
    }
}

/// Combines an entry's `czxid` with the index of a grant within the entry. Returns `None` on overflow.
pub fn compute_token(zxid: i64, grant_index: usize) -> Option<i64> {
    zxid.checked_mul(MAX_CALLERS_PER_ENTRY as i64)?.checked_add(grant_index as i64)
}
