//! A second session, opened on first use, so that operators' reads and watches never delay a lock.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Mutex;
use zookeeper_client::{Client, Error, SessionState};

use super::{
    Backoff, ChangeFuture, Connector, ErrorKind, MultiReadSplitter, Query, ReadResult, ZooKeeperError,
    connect::REJECTED_SESSION_BACKOFF, error::ErrorLog, reads, watches::WatchBudget,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct Session {
    client: Client,
    watch_budget: WatchBudget,
    splitter: MultiReadSplitter,
}

enum SessionSlot {
    Empty,
    Open(Session),
    /// Requests get `error` until `retry_at`, so that callers can't cause a new session each.
    Rejected {
        error: ZooKeeperError,
        retry_at: Instant,
        backoff: Backoff,
    },
}

#[derive(Clone)]
pub struct Observer {
    connector: Connector,
    root_path: Arc<str>,
    session: Arc<Mutex<SessionSlot>>,
    error_log: Arc<ErrorLog>,
}

impl Observer {
    pub fn new(connector: Connector, root_path: &str) -> Self {
        let session = Arc::new(Mutex::new(SessionSlot::Empty));
        Self { connector, root_path: root_path.into(), session, error_log: Arc::default() }
    }

    /// Waits until the connected server has the leader's state, so that reads include a caller's last write.
    pub async fn sync_with_leader(&self) -> Result<(), ZooKeeperError> {
        self.send_request("sync", 1, |session| async move { session.client.sync("/").await }).await
    }

    pub async fn read_queries(&self, queries: &[Query]) -> Result<Vec<ReadResult>, ZooKeeperError> {
        self.send_request("read", 1, |session| async move {
            reads::read_queries(&session.client, &session.splitter, queries.to_vec()).await
        })
        .await
    }

    /// Watches a missing znode for its creation.
    pub async fn watch_query(&self, query: &Query) -> Result<(ReadResult, ChangeFuture), ZooKeeperError> {
        self.send_request("watch", 1, |session| async move {
            session.watch_budget.watch_query_or_creation(&session.client, query).await
        })
        .await
    }

    /// Returns false if the znode was changed or deleted after `version` was read.
    pub async fn replace_data(&self, path: &str, data: &[u8], version: i32) -> Result<bool, ZooKeeperError> {
        self.send_request("setData", 0, |session| async move {
            match session.client.set_data(path, data, Some(version)).await {
                Err(Error::BadVersion | Error::NoNode) => Ok(false),
                result => result.map(|_| true),
            }
        })
        .await
    }

    /// Retries up to `max_retries` times, and never after a definite error.
    async fn send_request<T, F: Future<Output = Result<T, Error>>>(
        &self,
        request_name: &str,
        max_retries: usize,
        send: impl Fn(Session) -> F,
    ) -> Result<T, ZooKeeperError> {
        let attempts = async {
            let mut retry_count = 0;
            loop {
                match send(self.get_session().await?).await.map_err(ZooKeeperError::from) {
                    Err(error) if !error.is_definite() && retry_count < max_retries => retry_count += 1,
                    result => return result,
                }
            }
        };
        let result = tokio::time::timeout(REQUEST_TIMEOUT, attempts).await.unwrap_or_else(|_| {
            Err(ZooKeeperError::new(ErrorKind::Connection, format!("no response in {REQUEST_TIMEOUT:?}")))
        });
        result.inspect_err(|error| self.error_log.record_error(request_name, &error.message))
    }

    /// The session owns no znodes, so it is replaced as soon as it is disconnected.
    async fn get_session(&self) -> Result<Session, ZooKeeperError> {
        let mut slot = self.session.lock().await;
        let mut backoff = match &*slot {
            SessionSlot::Open(session) if session.client.state() == SessionState::SyncConnected => {
                return Ok(session.clone());
            }
            SessionSlot::Rejected { error, retry_at, .. } if Instant::now() < *retry_at => {
                return Err(error.clone());
            }
            SessionSlot::Rejected { backoff, .. } => backoff.clone(),
            SessionSlot::Empty | SessionSlot::Open(_) => REJECTED_SESSION_BACKOFF,
        };
        match self.connector.open_session(&self.root_path).await {
            Ok((client, _)) => {
                let session = Session {
                    client,
                    watch_budget: WatchBudget::default(),
                    splitter: MultiReadSplitter::default(),
                };
                *slot = SessionSlot::Open(session.clone());
                Ok(session)
            }
            Err(error) => {
                if error.kind != ErrorKind::Connection {
                    let retry_at = Instant::now() + backoff.take_delay();
                    *slot = SessionSlot::Rejected { error: error.clone(), retry_at, backoff };
                }
                Err(error)
            }
        }
    }
}
