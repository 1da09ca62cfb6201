//! Atomic writes. Each request is sent when its function is called, not when the future is awaited.

use futures_util::{FutureExt, future::BoxFuture};
use zookeeper_client::{
    Acl, Acls, Client, CreateMode, CreateOptions, Error, MultiWriteError, MultiWriteResult, MultiWriter,
};

use super::{
    ErrorKind, Response, WriteError, WriteOp, ZooKeeperError,
    error::{EPHEMERAL_ON_LOCAL_SESSION, ErrorLog},
};

/// The data of a root that was created by a sidecar with lock caching.
const ROOT_MARKER: &[u8] = br#"{"lockusher":1,"lock_caching":true}"#;

/// The parent znode of all locks, and the ACL that they inherit from it.
pub(super) struct Root {
    /// Empty for `/`.
    path: String,
    pub acl: Vec<Acl>,
    pub is_marked: bool,
    /// Created, updated and deleted within one multi, so no read returns it.
    scratch_path: String,
}

impl Root {
    /// Creates the root if it is missing. With `private`, only the session's identity gets access. Only with
    /// `uses_marker` is [`ROOT_MARKER`] written or read.
    pub async fn open(client: &Client, path: &str, private: bool, uses_marker: bool) -> Result<Self, Error> {
        let existing = if path.is_empty() { "/" } else { path };
        let mut acl = match client.get_acl(existing).await {
            Err(Error::NoNode) => {
                let acl = if private { Acls::creator_all() } else { Acls::anyone_all() };
                create_root(client, path, acl, uses_marker).await?;
                client.get_acl(existing).await?.0
            }
            result => result?.0,
        };
        // Without the admin permission, `getACL` masks digests, so the ACL can't be copied.
        if acl.iter().any(|entry| entry.scheme() == "digest" && entry.id().ends_with(":x")) {
            acl = Acls::creator_all().to_vec();
        }
        let is_marked = uses_marker
            && match client.get_data(existing).await {
                Err(Error::NoAuth) => false,
                result => result?.0 == ROOT_MARKER,
            };
        Ok(Self {
            path: path.into(),
            acl,
            is_marked,
            scratch_path: format!("{path}/%zxid-{}", client.session_id()),
        })
    }

    fn contains_path(&self, path: &str) -> bool {
        path.strip_prefix(&self.path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// A path outside the root is shared with another service, which must keep its access.
    fn get_acl(&self, path: &str) -> Acls<'_> {
        if self.contains_path(path) { Acls::new(&self.acl) } else { Acls::anyone_all() }
    }

    /// Fails if the session is a local session that the server does not upgrade.
    pub async fn check_ephemeral_support(&self, client: &Client) -> Result<(), ZooKeeperError> {
        // The parent does not exist, so nothing is created. The server checks the session's type first.
        let options = CreateMode::Ephemeral.with_acls(Acls::anyone_all());
        match client.create(&format!("{}/check", self.scratch_path), &[], &options).await {
            Err(error) if error == EPHEMERAL_ON_LOCAL_SESSION => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn send_heartbeat<'a>(&self, client: &'a Client) -> BoxFuture<'a, Result<Response, Error>> {
        let mut multi = client.new_multi_writer();
        multi.add_check_version("/", -1).expect("/ is a valid path");
        let response = multi.commit().map(|result| match result {
            // The quorum also commits a check that an ACL denies.
            Ok(_) | Err(MultiWriteError::OperationFailed { source: Error::NoAuth, .. }) => {
                Ok(Response::Acknowledged)
            }
            Err(error) => Err(error.into()),
        });
        response.boxed()
    }

    /// An error that is specific to one of `ops` is a `Rejected` response, not an `Err`.
    pub fn write_ops<'a>(
        &'a self,
        client: &'a Client,
        ops: Vec<WriteOp>,
        error_log: &'a ErrorLog,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        let response = match ops.as_slice() {
            [WriteOp::CreateLockNode { prefix, data }] => self.send_create(client, prefix, data),
            ops => self.send_multi(client, ops),
        };
        async move {
            let (index, mut error) = match response.await {
                Ok(written) => return Ok(written),
                Err(MultiWriteError::RequestFailed { source }) => return Err(source),
                Err(MultiWriteError::OperationFailed { index, source }) => (index, source),
            };
            let needs_ancestors = matches!(ops.get(index), None | Some(WriteOp::CreateParent { .. }));
            // A failure of the scratch znode is attributed to the last lock node, which needed its zxid.
            let index = if index < ops.len() {
                index
            } else {
                ops.iter().rposition(is_lock_node_create).unwrap_or(0)
            };
            if needs_ancestors
                && error == Error::NoNode
                && let Err(cause) = self.create_ancestors(client, ops[index].path()).await
                && ZooKeeperError::from(cause.clone()).kind != ErrorKind::Connection
            {
                error = cause;
            }
            let code = match error {
                Error::NoNode => WriteError::NoNode,
                Error::NodeExists => WriteError::NodeExists,
                Error::NotEmpty => WriteError::NotEmpty,
                Error::BadVersion => WriteError::BadVersion,
                error if is_denial(&error) => {
                    // Creating a parent is also denied when it exists, in which case the lock works.
                    if !matches!(ops[index], WriteOp::CreateParent { .. }) {
                        error_log.record_error("write", &error.to_string());
                    }
                    WriteError::Denied(error.to_string())
                }
                error => return Err(error),
            };
            Ok(Response::Rejected { index, code })
        }
        .boxed()
    }

    /// Outside a multi, a create returns its own zxid.
    fn send_create<'a>(&self, client: &'a Client, prefix: &str, data: &[u8]) -> WriteFuture<'a> {
        let (prefix, data) = (prefix.to_owned(), data.to_owned());
        let acl = self.get_acl(&prefix).to_vec();
        // The client's future borrows the path, so an async block owns both. One poll sends the request.
        let mut created = async move {
            let options = CreateMode::EphemeralSequential.with_acls(Acls::new(&acl));
            let (stat, sequence) = client
                .create(&prefix, &data, &options)
                .await
                .map_err(|source| MultiWriteError::OperationFailed { index: 0, source })?;
            Ok(Response::Written { paths: vec![format!("{prefix}{sequence}")], zxid: stat.czxid })
        }
        .boxed();
        match (&mut created).now_or_never() {
            Some(outcome) => std::future::ready(outcome).boxed(),
            None => created,
        }
    }

    fn send_multi<'a>(&self, client: &'a Client, ops: &[WriteOp]) -> WriteFuture<'a> {
        let mut multi = client.new_multi_writer();
        let added = ops.iter().enumerate().try_for_each(|(index, op)| {
            self.add_op(&mut multi, op).map_err(|source| MultiWriteError::OperationFailed { index, source })
        });
        let committed = added.and_then(|()| {
            if ops.iter().any(is_lock_node_create) {
                // Before 3.8.2 a create in a multi returns no zxid, but a set-data does.
                multi.add_create(
                    &self.scratch_path,
                    &[],
                    &CreateMode::Ephemeral.with_acls(Acls::anyone_all()),
                )?;
                multi.add_set_data(&self.scratch_path, &[], None)?;
                multi.add_delete(&self.scratch_path, None)?;
            }
            Ok(multi.commit())
        });
        let creates_lock_node: Vec<bool> = ops.iter().map(is_lock_node_create).collect();
        async move {
            let (mut paths, mut zxid) = (Vec::new(), 0);
            for (index, result) in committed?.await?.into_iter().enumerate() {
                match (result, creates_lock_node.get(index)) {
                    (MultiWriteResult::Create { path, .. }, Some(true)) => paths.push(path),
                    (MultiWriteResult::SetData { stat }, None) => zxid = stat.mzxid,
                    _ => {}
                }
            }
            Ok(Response::Written { paths, zxid })
        }
        .boxed()
    }

    fn add_op(&self, multi: &mut MultiWriter<'_>, op: &WriteOp) -> Result<(), Error> {
        let acl = self.get_acl(op.path());
        match op {
            WriteOp::CreateParent { path, persistent } => {
                let mode = if *persistent { CreateMode::Persistent } else { CreateMode::Container };
                multi.add_create(path, &[], &mode.with_acls(acl))
            }
            WriteOp::CreateLockNode { prefix, data } => {
                multi.add_create(prefix, data, &CreateMode::EphemeralSequential.with_acls(acl))
            }
            WriteOp::Delete(path) => multi.add_delete(path, None),
            WriteOp::SetData { path, data, version } => multi.add_set_data(path, data, Some(*version)),
        }
    }

    async fn create_ancestors(&self, client: &Client, path: &str) -> Result<(), Error> {
        create_root(client, &self.path, Acls::new(&self.acl), self.is_marked).await?;
        let parent = get_parent_path(path);
        create_path(client, parent, CreateMode::Container.with_acls(self.get_acl(parent))).await
    }
}

type WriteFuture<'a> = BoxFuture<'a, Result<Response, MultiWriteError>>;

fn is_lock_node_create(op: &WriteOp) -> bool {
    matches!(op, WriteOp::CreateLockNode { .. })
}

fn is_denial(error: &Error) -> bool {
    use Error::{BadArguments, InvalidAcl, NoAuth, NoChildrenForEphemerals, QuotaExceeded};
    matches!(error, NoAuth | InvalidAcl | QuotaExceeded | NoChildrenForEphemerals | BadArguments(_))
}

fn get_parent_path(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// The root's ancestors, such as a chroot, get an open ACL, since other clients may use them.
async fn create_root(client: &Client, path: &str, acl: Acls<'_>, is_marked: bool) -> Result<(), Error> {
    create_path(client, get_parent_path(path), CreateMode::Persistent.with_acls(Acls::anyone_all())).await?;
    if path.is_empty() || client.check_stat(path).await?.is_some() {
        return Ok(());
    }
    let data = if is_marked { ROOT_MARKER } else { &[] };
    match client.create(path, data, &CreateMode::Persistent.with_acls(acl)).await {
        Err(Error::NodeExists) => Ok(()),
        result => result.map(drop),
    }
}

async fn create_path(client: &Client, path: &str, options: CreateOptions<'_>) -> Result<(), Error> {
    // Creating a znode that exists still requires the create permission.
    if path.is_empty() || client.check_stat(path).await?.is_some() {
        return Ok(());
    }
    client.mkdir(path, &options).await
}
