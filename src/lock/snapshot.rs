//! A snapshot of one lock's nodes and their data, converted to holders and waiters.

use std::time::{Duration, SystemTime};

use super::{data, data::NodeData, queue::Queue};
use crate::{
    model::{LockName, Mode, Reason, RequestError, recipe::Recipe},
    proto::{Holder, InspectLockResponse, LockMode, Waiter},
    zookeeper::{Node, Observer, Query, ReadResult},
};

pub(super) fn get_children(result: &ReadResult) -> &[String] {
    if let ReadResult::Children(children) = result { children } else { &[] }
}

pub(super) fn check_list_access(path: &str, listing: &ReadResult) -> Result<(), RequestError> {
    if *listing == ReadResult::Denied {
        let message = format!("the ACL of {path:?} denies listing it; check --zk-credentials-file");
        return Err(RequestError::new(Reason::ZookeeperDenied, message));
    }
    Ok(())
}

struct SnapshotNode {
    name: String,
    mode: Mode,
    /// False for a node that keeps its initial data, which identifies its only holder.
    publishes_holders: bool,
    node: Node,
    /// `None` for another client's node.
    node_data: Option<NodeData>,
}

pub(super) struct Snapshot {
    holding: Vec<SnapshotNode>,
    /// A listed holder whose znode was deleted before its data was read. The lock may have a successor.
    deleted_holder: Option<Holder>,
    /// The first waiters, up to the requested count.
    waiting: Vec<SnapshotNode>,
    queue_length: usize,
}

impl Snapshot {
    /// Reads the data of the listed holders, and of the first `max_waiters` waiters.
    pub async fn read(
        observer: &Observer,
        path: &str,
        listing: &ReadResult,
        max_waiters: usize,
    ) -> Result<Self, RequestError> {
        check_list_access(path, listing)?;
        let queue = Queue::new(get_children(listing));
        let (holder_count, contenders) = (queue.count_holders(), queue.contenders());
        let selected = &contenders[..contenders.len().min(holder_count + max_waiters)];
        let queries: Vec<_> =
            selected.iter().map(|child| Query::Data(format!("{path}/{}", child.name))).collect();

        let mut snapshot = Self {
            holding: Vec::new(),
            deleted_holder: None,
            waiting: Vec::new(),
            queue_length: contenders.len() - holder_count,
        };
        for (index, (child, result)) in
            selected.iter().zip(observer.read_queries(&queries).await?).enumerate()
        {
            let node = match result {
                ReadResult::Node(node) => node,
                ReadResult::Missing if index < holder_count => {
                    let (mode, permits) = encode_mode(child.mode());
                    snapshot.deleted_holder =
                        Some(Holder { mode, permits, znode: child.name.into(), ..Holder::default() });
                    continue;
                }
                ReadResult::Missing => continue,
                _ => Node::default(),
            };
            let znode = SnapshotNode {
                name: child.name.into(),
                mode: child.mode(),
                publishes_holders: child.node_type.recipe.is_none_or(Recipe::allows_data_changes),
                node_data: NodeData::decode(&node.data),
                node,
            };
            if index < holder_count { &mut snapshot.holding } else { &mut snapshot.waiting }.push(znode);
        }
        Ok(snapshot)
    }

    /// False if an acquired lockusher node has no published holder, or if a holder changed during the read.
    pub fn is_fully_published(&self) -> bool {
        self.deleted_holder.is_none()
            && self
                .holding
                .iter()
                .filter(|znode| znode.publishes_holders)
                .flat_map(|znode| &znode.node_data)
                .all(|node_data| node_data.is_cached || !node_data.holders.is_empty())
    }

    /// Whether a lockusher node may have granted `token` since it last published its holders.
    pub fn may_publish_token(&self, token: i64) -> bool {
        self.holding.iter().any(|znode| {
            let first = data::compute_token(znode.node.created_zxid, 0).unwrap_or(i64::MAX);
            let is_in_token_range =
                (first..first.saturating_add(data::MAX_CALLERS_PER_ENTRY as i64)).contains(&token);
            let has_only_older_tokens =
                |node_data: &NodeData| node_data.holders.iter().all(|published| published.token < token);
            is_in_token_range
                && znode.publishes_holders
                && znode
                    .node_data
                    .as_ref()
                    .is_some_and(|node_data| !node_data.is_cached && has_only_older_tokens(node_data))
        })
    }

    pub fn iter_holders(&self, now: SystemTime) -> impl Iterator<Item = Holder> {
        let holders = self.holding.iter().flat_map(move |znode| {
            let Waiter { owner, age, mode, permits, foreign, znode: name } = znode.to_waiter(now, 0);
            let base_holder = Holder { owner, age, mode, permits, foreign, znode: name, ..Holder::default() };
            match &znode.node_data {
                Some(node_data) if node_data.is_cached || !znode.publishes_holders => {
                    vec![Holder {
                        fencing_token: data::compute_token(znode.node.created_zxid, 0).unwrap_or(0),
                        ..base_holder
                    }]
                }
                Some(node_data) if !node_data.holders.is_empty() => (node_data.holders.iter())
                    .map(|published| Holder {
                        owner: published.owner.clone(),
                        fencing_token: published.token,
                        age: znode.to_waiter(now, published.waited_ms).age,
                        force_release_requested: published.force_release,
                        ..base_holder.clone()
                    })
                    .collect(),
                _ => vec![base_holder],
            }
        });
        // An empty result would report a lock as free that was held when it was listed.
        holders.chain(self.deleted_holder.clone().filter(|_| self.holding.is_empty()))
    }

    pub fn build_response(&self, path: String, now: SystemTime) -> InspectLockResponse {
        InspectLockResponse {
            holders: self.iter_holders(now).collect(),
            queue: self.waiting.iter().map(|znode| znode.to_waiter(now, 0)).collect(),
            queue_length: Some(self.queue_length as i32),
            path,
        }
    }

    /// Returns the name and version of the node that publishes `token`, and its data with `force_release` set.
    pub fn build_force_release(
        &self,
        name: &LockName,
        token: i64,
    ) -> Result<(String, i32, NodeData), RequestError> {
        for znode in &self.holding {
            let Some(mut node_data) = znode.node_data.clone() else {
                let (owner, znode) = (data::decode_owner(&znode.node.data), &znode.name);
                let message = format!(
                    "lock {name:?} is held by {owner:?} ({znode:?}), which is not lockusher and would not \
                     detect a force-release; stop that client instead"
                );
                return Err(RequestError::new(Reason::ForeignHolder, message));
            };
            if !znode.publishes_holders
                && !node_data.is_cached
                && data::compute_token(znode.node.created_zxid, 0) == Some(token)
            {
                let recipe = Recipe::CuratorLatch;
                let message = format!(
                    "lock {name:?} has the recipe {recipe}: a force-release would change the data of {:?}, \
                     and a waiting LeaderLatch would then never acquire; stop the holder instead",
                    znode.name
                );
                let error = RequestError::new(Reason::IncompatibleRecipe, message);
                return Err(error.with("name", &**name).with("child", &znode.name).with("recipe", recipe));
            }
            if let Some(holder) = node_data.holders.iter_mut().find(|holder| holder.token == token) {
                holder.force_release = true;
                return Ok((znode.name.clone(), znode.node.version, node_data));
            }
        }
        let message = if self
            .holding
            .iter()
            .flat_map(|znode| &znode.node_data)
            .any(|node_data| node_data.is_cached)
        {
            format!(
                "no lease on lock {name:?} has the token {token}; stock operations hold it with a cached lease, which is released on contention"
            )
        } else {
            format!("no holder of lock {name:?} has the token {token}; InspectLock shows who holds it now")
        };
        Err(RequestError::new(Reason::NoSuchHolder, message))
    }
}

/// Returns the values of the `mode` and `permits` fields.
fn encode_mode(mode: Mode) -> (i32, i32) {
    match mode {
        Mode::Exclusive => (LockMode::Exclusive.into(), 0),
        Mode::Shared => (LockMode::Shared.into(), 0),
        Mode::Semaphore(permits) => (LockMode::Exclusive.into(), permits.get() as i32),
    }
}

impl SnapshotNode {
    /// The age is measured from `after_ms` after the node's creation.
    fn to_waiter(&self, now: SystemTime, after_ms: u64) -> Waiter {
        let since_ms = self.node.created_unix_ms.unsigned_abs().saturating_add(after_ms);
        let age = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(Duration::from_millis(since_ms));
        let (mode, permits) = encode_mode(self.mode);
        Waiter {
            owner: data::decode_owner(&self.node.data),
            age: Duration::from_millis(age.as_millis() as u64).try_into().ok(),
            mode,
            permits,
            foreign: self.node_data.is_none(),
            znode: self.name.clone(),
        }
    }
}
