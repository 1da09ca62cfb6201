//! A model of ZooKeeper's data: the locks' parents, and the ephemeral znodes under them.

use std::rc::Rc;

use lockusher::zookeeper::{Node, Query, ReadResult, Response, WriteError, WriteOp};

pub type SessionId = usize;

/// The modification zxid with which a missing znode is watched for its creation.
pub const MISSING_ZXID: i64 = -1;

#[derive(Clone)]
pub struct Child {
    pub name: Rc<str>,
    pub session: SessionId,
    pub data: Rc<[u8]>,
    pub version: i32,
    pub created_zxid: i64,
    changed_zxid: i64,
}

#[derive(Clone)]
struct Parent {
    path: Rc<str>,
    counter: i32,
    changed_zxid: i64,
    /// Oldest first.
    children: Vec<Child>,
}

#[derive(Clone, Default)]
pub struct Tree {
    parents: Vec<Parent>,
    zxid: i64,
    /// The initial sequence counter of the next parent, to simulate long use.
    pub initial_sequence: i32,
}

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap()
}

impl Tree {
    pub fn write(&mut self, session: SessionId, ops: &[WriteOp]) -> Response {
        self.zxid += 1;
        let before = (ops.len() > 1).then(|| self.clone());
        let mut paths = Vec::new();
        for (index, op) in ops.iter().enumerate() {
            if let Err(code) = self.apply(session, op, &mut paths) {
                before.into_iter().for_each(|before| *self = before);
                return Response::Rejected { index, code };
            }
        }
        Response::Written { zxid: if paths.is_empty() { 0 } else { self.zxid }, paths }
    }

    fn apply(&mut self, session: SessionId, op: &WriteOp, paths: &mut Vec<String>) -> Result<(), WriteError> {
        let zxid = self.zxid;
        match op {
            WriteOp::CreateParent { path, .. } if self.has_parent(path) => {
                return Err(WriteError::NodeExists);
            }
            WriteOp::CreateParent { path, .. } => self.parents.push(Parent {
                path: path.as_str().into(),
                counter: std::mem::take(&mut self.initial_sequence),
                changed_zxid: zxid,
                children: Vec::new(),
            }),
            WriteOp::CreateLockNode { prefix, data } => {
                let parent = self.parent_mut(split(prefix).0)?;
                // An exhausted counter repeats its value, or becomes negative while writes overlap.
                let wraps = parent.counter == i32::MAX && zxid % 3 == 0;
                let path = format!("{prefix}{:010}", if wraps { i32::MIN } else { parent.counter });
                parent.counter = parent.counter.saturating_add(1);
                parent.changed_zxid = zxid;
                parent.children.push(Child {
                    name: split(&path).1.into(),
                    session,
                    data: data.as_slice().into(),
                    version: 0,
                    created_zxid: zxid,
                    changed_zxid: zxid,
                });
                paths.push(path);
            }
            WriteOp::Delete(path) if !self.children(path).is_empty() => return Err(WriteError::NotEmpty),
            WriteOp::Delete(path) if self.has_parent(path) => {
                self.parents.retain(|parent| *parent.path != **path)
            }
            WriteOp::Delete(path) => {
                let (parent, index) = self.find_child_mut(path)?;
                parent.children.remove(index);
                parent.changed_zxid = zxid;
            }
            WriteOp::SetData { path, data, version } => {
                let (parent, index) = self.find_child_mut(path)?;
                let child = &mut parent.children[index];
                if child.version != *version {
                    return Err(WriteError::BadVersion);
                }
                (child.data, child.version, child.changed_zxid) = (data.as_slice().into(), version + 1, zxid);
            }
        }
        Ok(())
    }

    pub fn read(&self, query: &Query) -> ReadResult {
        let result = match query {
            // Newest first, since ZooKeeper guarantees no order.
            Query::Children(path) => self.parent(path).map(|parent| {
                ReadResult::Children(
                    parent.children.iter().rev().map(|child| child.name.to_string()).collect(),
                )
            }),
            Query::Data(path) => self.child(path).map(|child| {
                let Child { version, created_zxid, .. } = *child;
                ReadResult::Node(Node {
                    data: child.data.to_vec(),
                    version,
                    created_zxid,
                    created_unix_ms: 0,
                })
            }),
        };
        result.unwrap_or(ReadResult::Missing)
    }

    pub fn list_ephemerals(&self, session: SessionId) -> Vec<String> {
        let mut owned = Vec::new();
        for parent in &self.parents {
            let children = parent.children.iter().filter(|child| child.session == session);
            owned.extend(children.map(|child| format!("{}/{}", parent.path, child.name)));
        }
        owned
    }

    /// A watch on `query` fires when this value changes.
    pub fn get_modified_zxid(&self, query: &Query) -> Option<i64> {
        match query {
            Query::Children(path) => self.parent(path).map(|parent| parent.changed_zxid),
            Query::Data(path) => self.child(path).map(|child| child.changed_zxid),
        }
    }

    pub fn expire(&mut self, session: SessionId) {
        self.zxid += 1;
        for parent in &mut self.parents {
            if parent.children.extract_if(.., |child| child.session == session).count() > 0 {
                parent.changed_zxid = self.zxid;
            }
        }
    }

    /// Deletes the empty container znodes, and returns whether there were any.
    pub fn delete_empty_containers(&mut self) -> bool {
        self.parents.extract_if(.., |parent| parent.children.is_empty()).count() > 0
    }

    pub fn has_parent(&self, path: &str) -> bool {
        self.parent(path).is_some()
    }

    pub fn has_children(&self) -> bool {
        self.parents.iter().any(|parent| !parent.children.is_empty())
    }

    pub fn children(&self, path: &str) -> &[Child] {
        self.parent(path).map_or(&[], |parent| &parent.children)
    }

    pub fn child(&self, path: &str) -> Option<&Child> {
        let (parent, name) = split(path);
        self.children(parent).iter().find(|child| *child.name == *name)
    }

    fn parent(&self, path: &str) -> Option<&Parent> {
        self.parents.iter().find(|parent| *parent.path == *path)
    }

    fn parent_mut(&mut self, path: &str) -> Result<&mut Parent, WriteError> {
        self.parents.iter_mut().find(|parent| *parent.path == *path).ok_or(WriteError::NoNode)
    }

    fn find_child_mut(&mut self, path: &str) -> Result<(&mut Parent, usize), WriteError> {
        let (parent, name) = split(path);
        let parent = self.parent_mut(parent)?;
        let index =
            parent.children.iter().position(|child| *child.name == *name).ok_or(WriteError::NoNode)?;
        Ok((parent, index))
    }
}
