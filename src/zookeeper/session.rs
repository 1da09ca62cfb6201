//! The session that holds the locks. It is reopened whenever it ends.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt, TryFutureExt,
    future::{AbortHandle, Abortable, BoxFuture, abortable},
    stream::{FuturesOrdered, FuturesUnordered},
};
use tokio::sync::mpsc;
use zookeeper_client::{Client, Error, SessionState};

use super::{
    Backoff, ChangeFuture, Connector, Effect, ErrorKind, Event, MultiReadSplitter, Query, ReadResult,
    Request, Response, ZooKeeperError, connect::REJECTED_SESSION_BACKOFF, error::ErrorLog, reads,
    store::Store, watches::WatchBudget, writes::Root,
};

const CONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(1));
const CERTIFICATE_RELOAD_INTERVAL: Duration = Duration::from_secs(5);

pub enum SessionMessage {
    /// The channel for the next session's effects. Each session has its own, so it gets no stale effects.
    EffectChannel(mpsc::UnboundedSender<Effect>),
    Event(Event),
}

/// Keeps a session open and sends its events to `messages`. Creates `root_path` if it is missing.
pub async fn maintain_session(
    connector: Connector,
    root_path: String,
    store: Store,
    messages: mpsc::UnboundedSender<SessionMessage>,
) -> ! {
    let servers = connector.servers();
    loop {
        let (client, root, requested_at) = open_with_retries(&connector, &root_path, &messages).await;
        store.attach(&client, &root_path, &root.acl);
        let timeout = client.session_timeout();
        tracing::info!(servers, session = %client.session_id(), ?timeout, "ZooKeeper session opened");
        let (effect_sender, effects) = mpsc::unbounded_channel();
        _ = messages.send(SessionMessage::EffectChannel(effect_sender));
        let is_root_marked = root.is_marked;
        _ = messages.send(SessionMessage::Event(Event::Opened { timeout, requested_at, is_root_marked }));
        let error_log = ErrorLog::default();
        let state = Session::new(&client, &root, &messages, &error_log).run(effects, &connector).await;
        tracing::warn!(servers, ?state, "ZooKeeper session ended; its leases are lost");
        _ = messages.send(SessionMessage::Event(Event::Expired));
    }
}

/// Also returns the time at which the successful attempt started.
async fn open_with_retries(
    connector: &Connector,
    root_path: &str,
    messages: &mpsc::UnboundedSender<SessionMessage>,
) -> (Client, Root, Instant) {
    let (mut connect_backoff, mut rejection_backoff) = (CONNECT_BACKOFF, REJECTED_SESSION_BACKOFF);
    let mut last_error = None;
    loop {
        let requested_at = Instant::now();
        let attempt = async {
            let (client, root) = connector.open_session(root_path).await?;
            root.check_ephemeral_support(&client).await?;
            Ok((client, root, requested_at))
        };
        let error: ZooKeeperError = match attempt.await {
            Ok(session) => return session,
            Err(error) => error,
        };
        let backoff =
            if error.kind == ErrorKind::Connection { &mut connect_backoff } else { &mut rejection_backoff };
        if last_error.as_ref() != Some(&error) {
            _ = messages.send(SessionMessage::Event(Event::OpenFailed(error.clone())));
            tracing::warn!(servers = connector.servers(), %error, "can't open a ZooKeeper session; retrying");
            last_error = Some(error);
        }
        tokio::time::sleep(backoff.take_delay()).await;
    }
}

/// A response, and the watch that its request set.
type Completion = (Response, Option<(Query, ChangeFuture)>);

struct Session<'a> {
    client: &'a Client,
    root: &'a Root,
    messages: &'a mpsc::UnboundedSender<SessionMessage>,
    error_log: &'a ErrorLog,
    splitter: MultiReadSplitter,
    watch_budget: WatchBudget,
    pending_requests: FuturesOrdered<BoxFuture<'a, Completion>>,
    watches: FuturesUnordered<Abortable<BoxFuture<'static, Query>>>,
    watch_handles: HashMap<Query, AbortHandle>,
}

impl<'a> Session<'a> {
    fn new(
        client: &'a Client,
        root: &'a Root,
        messages: &'a mpsc::UnboundedSender<SessionMessage>,
        error_log: &'a ErrorLog,
    ) -> Self {
        Self {
            client,
            root,
            messages,
            error_log,
            splitter: MultiReadSplitter::default(),
            watch_budget: WatchBudget::default(),
            pending_requests: FuturesOrdered::new(),
            watches: FuturesUnordered::new(),
            watch_handles: HashMap::new(),
        }
    }

    /// Returns the state in which the session ended.
    async fn run(
        mut self,
        mut effects: mpsc::UnboundedReceiver<Effect>,
        connector: &Connector,
    ) -> SessionState {
        let mut states = self.client.state_watcher();
        let mut reload_timer = tokio::time::interval(CERTIFICATE_RELOAD_INTERVAL);
        while !states.peek_state().is_terminated() {
            tokio::select! {
                biased;
                Some((response, watch)) = self.pending_requests.next() => {
                    self.send_event(Event::Response(response));
                    if let Some((query, change)) = watch {
                        self.register_watch(query, change);
                    }
                }
                state = states.changed() => match state {
                    SessionState::Disconnected => {
                        tracing::warn!("lost the ZooKeeper connection; reconnecting");
                        connector.reload_certificates();
                        self.send_event(Event::Disconnected);
                    }
                    SessionState::SyncConnected => tracing::info!("reconnected to ZooKeeper"),
                    _ => {}
                },
                Some(effect) = effects.recv() => match effect {
                    Effect::Send(request) => self.send_request(request),
                    Effect::Unwatch(query) => self.watch_handles.remove(&query).iter().for_each(AbortHandle::abort),
                },
                Some(fired) = self.watches.next() => {
                    if let Ok(query) = fired {
                        self.watch_handles.remove(&query);
                        self.send_event(Event::WatchFired(query));
                    }
                }
                _ = reload_timer.tick() => connector.reload_certificates(),
            }
        }
        states.peek_state()
    }

    fn send_request(&mut self, request: Request) {
        let (client, error_log) = (self.client, self.error_log);
        let without_watch = |response| (response, None);
        let (request_name, result): (_, BoxFuture<'a, Result<Completion, Error>>) = match request {
            Request::Heartbeat => {
                ("heartbeat", self.root.send_heartbeat(client).map_ok(without_watch).boxed())
            }
            Request::Write(ops) => {
                ("write", self.root.write_ops(client, ops, error_log).map_ok(without_watch).boxed())
            }
            Request::Read(queries) => {
                let results = reads::read_queries(client, &self.splitter, queries);
                ("read", results.map_ok(Response::Read).map_ok(without_watch).boxed())
            }
            Request::GetEphemerals => (
                "getEphemerals",
                client.list_ephemerals("/").map_ok(Response::Ephemerals).map_ok(without_watch).boxed(),
            ),
            Request::Watch(query, priority) => {
                let completion =
                    self.watch_budget.watch_query(client, &query, priority).map_ok(|(result, change)| {
                        let watch = (result != ReadResult::Missing).then_some((query, change));
                        (Response::Read(vec![result]), watch)
                    });
                ("watch", completion.boxed())
            }
            Request::WatchOrCreation(query) => {
                let watch_budget = self.watch_budget.clone();
                let completion = async move {
                    let (result, change) = watch_budget.watch_query_or_creation(client, &query).await?;
                    Ok((Response::Read(vec![result]), Some((query, change))))
                };
                ("watch", completion.boxed())
            }
        };
        let completion = result.unwrap_or_else(move |error| match ZooKeeperError::from(error) {
            // The change of the session's state is logged instead.
            error if error.kind == ErrorKind::Connection => (Response::ConnectionLoss, None),
            error => {
                error_log.record_error(request_name, &error.message);
                (Response::Failed(error), None)
            }
        });
        self.pending_requests.push_back(completion.boxed());
    }

    fn register_watch(&mut self, query: Query, change: ChangeFuture) {
        let fired_query = query.clone();
        let (watch, handle) = abortable(change.map(|()| fired_query).boxed());
        self.watches.push(watch);
        if let Some(replaced) = self.watch_handles.insert(query, handle) {
            replaced.abort();
        }
    }

    fn send_event(&self, event: Event) {
        _ = self.messages.send(SessionMessage::Event(event));
    }
}
