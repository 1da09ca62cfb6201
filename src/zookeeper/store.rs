//! Small persistent znodes under the root, read and written on the session that holds the locks.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};
use zookeeper_client::{Acl, Acls, Client, CreateMode, Error, SessionState};

/// Requests wait for the first session for this long after the start, and fail at once without one later.
const FIRST_SESSION_TIMEOUT: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the ZooKeeper session is not connected")]
    Disconnected,
    #[error("ZooKeeper did not respond in time")]
    Timeout,
    #[error(transparent)]
    Client(#[from] Error),
}

struct Session {
    client: Client,
    root_path: String,
    acl: Vec<Acl>,
}

/// A znode is addressed by a `directory`, which is a child of the root, and a `name` in it.
#[derive(Clone)]
pub struct Store {
    session: watch::Sender<Option<Arc<Session>>>,
    created_at: Instant,
}

impl Default for Store {
    fn default() -> Self {
        Self { session: watch::Sender::new(None), created_at: Instant::now() }
    }
}

impl Store {
    pub(super) fn attach(&self, client: &Client, root_path: &str, acl: &[Acl]) {
        let session = Session { client: client.clone(), root_path: root_path.into(), acl: acl.into() };
        self.session.send_replace(Some(Arc::new(session)));
    }

    /// Syncs with the leader first, so that this and later reads show every completed write.
    pub async fn list_children(&self, directory: &str) -> Result<Vec<String>, StoreError> {
        self.run(async |session| {
            session.client.sync("/").await?;
            match session.client.list_children(&format!("{}/{directory}", session.root_path)).await {
                Err(Error::NoNode | Error::NoAuth) => Ok(Vec::new()),
                children => children,
            }
        })
        .await
    }

    /// Returns no data for a znode that is missing or belongs to another identity.
    pub async fn read(&self, directory: &str, name: &str) -> Result<Vec<u8>, StoreError> {
        self.run(async |session| {
            match session.client.get_data(&format!("{}/{directory}/{name}", session.root_path)).await {
                Err(Error::NoNode | Error::NoAuth) => Ok(Vec::new()),
                result => Ok(result?.0),
            }
        })
        .await
    }

    /// Atomically replaces a znode's data with `modify(data)`, unless that is `None`. A missing znode is
    /// created empty first.
    pub async fn update(
        &self,
        directory: &str,
        name: &str,
        modify: impl Fn(&[u8]) -> Option<Vec<u8>>,
    ) -> Result<(), StoreError> {
        self.run(async |session| {
            let Session { client, root_path, acl } = &*session;
            let path = format!("{root_path}/{directory}/{name}");
            loop {
                let (data, stat) = match client.get_data(&path).await {
                    Err(Error::NoNode) => {
                        let options = CreateMode::Persistent.with_acls(Acls::new(acl));
                        // The root is not created here, since it may need a marker.
                        for path in [&format!("{root_path}/{directory}"), &path] {
                            match client.create(path, &[], &options).await {
                                Ok(_) | Err(Error::NodeExists) => {}
                                Err(error) => return Err(error),
                            }
                        }
                        continue;
                    }
                    result => result?,
                };
                let Some(data) = modify(&data) else { return Ok(()) };
                match client.set_data(&path, &data, Some(stat.version)).await {
                    Err(Error::BadVersion) => {}
                    result => return result.map(drop),
                }
            }
        })
        .await
    }

    async fn run<T>(
        &self,
        request: impl AsyncFnOnce(Arc<Session>) -> Result<T, Error>,
    ) -> Result<T, StoreError> {
        let mut sessions = self.session.subscribe();
        _ = timeout_at(self.created_at + FIRST_SESSION_TIMEOUT, sessions.wait_for(Option::is_some)).await;
        let session = sessions.borrow().clone();
        let session = session.filter(|session| session.client.state() == SessionState::SyncConnected);
        let response = timeout(REQUEST_TIMEOUT, request(session.ok_or(StoreError::Disconnected)?)).await;
        Ok(response.map_err(|_| StoreError::Timeout)??)
    }
}
