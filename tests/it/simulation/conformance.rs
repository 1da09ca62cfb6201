//! Sends the same random requests to the model and to a real server, and compares responses and watch events.

use std::collections::{BTreeMap, BTreeSet};

use lockusher::{
    config::{ZooKeeperAuth, ZooKeeperConfig},
    zookeeper,
    zookeeper::{
        Effect, Event, Query, ReadResult, Request, Response, SessionMessage, WatchPriority, WriteOp,
    },
};
use tokio::{sync::mpsc, task::JoinHandle};

use super::{
    plan::{PATHS, SimRng},
    tree::{MISSING_ZXID, SessionId, Tree},
};
use crate::{
    servers::{ZooKeeper, ZooKeeperOptions},
    support::{TEST_TIMEOUT, with_timeout},
};

const REQUEST_COUNT: usize = 1_500;

struct Client {
    id: SessionId,
    task: JoinHandle<!>,
    effects: mpsc::UnboundedSender<Effect>,
    messages: mpsc::UnboundedReceiver<SessionMessage>,
    /// The watches that the model expects, each with the modification zxid at the time of its read.
    watches: BTreeMap<Query, i64>,
    fired: BTreeSet<Query>,
}

impl Client {
    async fn open(id: SessionId, server: &ZooKeeper, session_timeout: std::time::Duration) -> Self {
        let config = ZooKeeperConfig {
            session_timeout,
            zk_credentials_file: None,
            zk_auth: ZooKeeperAuth::Digest,
            zk_tls_ca: None,
            zk_tls_cert: None,
            zk_tls_key: None,
        };
        let connector =
            zookeeper::Connector::new(&server.address().to_string().parse().unwrap(), &config).unwrap();
        let (message_sender, mut messages) = mpsc::unbounded_channel();
        let task = tokio::spawn(zookeeper::maintain_session(
            connector,
            "/locks".into(),
            Default::default(),
            message_sender,
        ));
        let Some(SessionMessage::EffectChannel(effects)) = with_timeout("a session", messages.recv()).await
        else {
            panic!()
        };
        Self { id, task, effects, messages, watches: BTreeMap::new(), fired: BTreeSet::new() }
    }

    async fn receive_response(&mut self) -> Option<Response> {
        match with_timeout("an event", self.messages.recv()).await {
            Some(SessionMessage::Event(Event::Response(response))) => return Some(response),
            Some(SessionMessage::Event(Event::WatchFired(query))) => _ = self.fired.insert(query),
            Some(SessionMessage::Event(Event::Opened { .. })) => {}
            _ => panic!("the session was disconnected or expired"),
        }
        None
    }

    /// Waits for the watch events that the model predicts, and asserts that there are no others.
    async fn assert_watch_events(&mut self, tree: &Tree) {
        let changed = self.watches.extract_if(.., |query, modified_zxid| {
            tree.get_modified_zxid(query).unwrap_or(MISSING_ZXID) != *modified_zxid
        });
        let expected: BTreeSet<Query> = changed.map(|(query, _)| query).collect();
        while !self.fired.is_superset(&expected) {
            assert_eq!(self.receive_response().await, None);
        }
        assert_eq!(std::mem::take(&mut self.fired), expected);
    }
}

#[derive(Default)]
struct Comparison {
    tree: Tree,
    /// The server's zxid for each of the model's.
    zxids: BTreeMap<i64, i64>,
    outcomes: BTreeSet<String>,
}

impl Comparison {
    async fn compare_request(&mut self, client: &mut Client, request: Request) {
        let mut expected = match &request {
            Request::Write(ops) => self.tree.write(client.id, ops),
            Request::Read(queries) => {
                Response::Read(queries.iter().map(|query| self.tree.read(query)).collect())
            }
            Request::Watch(query, _) => {
                client.watches.extend(
                    self.tree.get_modified_zxid(query).map(|modified_zxid| (query.clone(), modified_zxid)),
                );
                Response::Read(vec![self.tree.read(query)])
            }
            Request::WatchOrCreation(query) => {
                client
                    .watches
                    .insert(query.clone(), self.tree.get_modified_zxid(query).unwrap_or(MISSING_ZXID));
                Response::Read(vec![self.tree.read(query)])
            }
            Request::Heartbeat => Response::Acknowledged,
            Request::GetEphemerals => Response::Ephemerals(self.tree.list_ephemerals(client.id)),
        };
        client.effects.send(Effect::Send(request.clone())).unwrap();
        let mut actual = loop {
            if let Some(response) = client.receive_response().await {
                break response;
            }
        };
        match (&mut expected, &actual) {
            (Response::Written { zxid: model_zxid @ 1.., .. }, &Response::Written { zxid, .. }) => {
                assert!(self.zxids.values().all(|&earlier| earlier < zxid));
                self.zxids.insert(std::mem::replace(model_zxid, zxid), zxid);
            }
            (Response::Rejected { code, index }, _) => {
                _ = self.outcomes.insert(format!("{code:?} {}", *index > 0))
            }
            _ => {}
        }
        normalize_response(&mut expected, |zxid| self.zxids[&zxid]);
        normalize_response(&mut actual, |zxid| zxid);
        assert_eq!(actual, expected, "{request:?}");
    }
}

fn normalize_response(response: &mut Response, to_server_zxid: impl Fn(i64) -> i64) {
    if let Response::Ephemerals(znodes) = response {
        znodes.sort();
    }
    let Response::Read(results) = response else { return };
    for result in results {
        match result {
            ReadResult::Children(children) => children.sort(),
            ReadResult::Node(node) => {
                (node.created_zxid, node.created_unix_ms) = (to_server_zxid(node.created_zxid), 0)
            }
            ReadResult::Missing | ReadResult::Denied => {}
        }
    }
}

/// Returns the paths of a lock and of a child, which usually exists.
fn pick_target(rng: &mut SimRng, tree: &Tree) -> (String, String) {
    let lock = rng.pick(&PATHS);
    let children = tree.children(lock);
    let child =
        children.get(rng.random_index(children.len() + 1)).map_or("node-0000000000", |child| &child.name);
    (lock.into(), format!("{lock}/{child}"))
}

fn generate_request(rng: &mut SimRng, tree: &Tree) -> Request {
    let op = |rng: &mut SimRng| {
        let ((lock, znode), data) = (pick_target(rng, tree), rng.random_seed().to_string().into_bytes());
        match rng.random_index(9) {
            0 => WriteOp::CreateParent { path: lock, persistent: false },
            1 => WriteOp::Delete(lock),
            2 | 3 => WriteOp::CreateLockNode { prefix: format!("{lock}/node-"), data },
            4 | 5 => WriteOp::SetData { path: znode, data, version: rng.pick(&[0, 0, 1]) },
            _ => WriteOp::Delete(znode),
        }
    };
    let query = |rng: &mut SimRng| {
        let (lock, znode) = pick_target(rng, tree);
        if rng.one_in(2) { Query::Children(lock) } else { Query::Data(znode) }
    };
    match rng.random_index(12) {
        0 if rng.one_in(2) => Request::Heartbeat,
        0 => Request::GetEphemerals,
        1 | 2 => Request::Read((0..=rng.random_index(3)).map(|_| query(rng)).collect()),
        3 if rng.one_in(2) => Request::WatchOrCreation(Query::Children(pick_target(rng, tree).0)),
        3 | 4 => Request::Watch(query(rng), WatchPriority::High),
        _ => Request::Write((0..rng.pick(&[1, 1, 2, 3])).map(|_| op(rng)).collect()),
    }
}

#[tokio::test]
async fn model_matches_real_server() {
    let options = ZooKeeperOptions::for_tests().jvm_flag("-Dznode.container.checkIntervalMs=86400000");
    let server = ZooKeeper::start_with(options).await.unwrap();
    let mut clients =
        [Client::open(0, &server, TEST_TIMEOUT).await, Client::open(1, &server, TEST_TIMEOUT / 6).await];
    let (mut rng, mut comparison) = (SimRng::new(1), Comparison::default());
    for _ in 0..REQUEST_COUNT {
        let request = generate_request(&mut rng, &comparison.tree);
        comparison.compare_request(&mut clients[rng.random_index(2)], request).await;
        for client in &mut clients {
            client.assert_watch_events(&comparison.tree).await;
        }
    }
    assert_eq!(
        comparison.outcomes.len(),
        8,
        "expected each error code, at the first op of a multi and at a later op: {:?}",
        comparison.outcomes
    );

    let [mut observer, mut expiring] = clients;
    let create_node = WriteOp::CreateLockNode { prefix: format!("{}/node-", PATHS[0]), data: Vec::new() };
    for op in [WriteOp::CreateParent { path: PATHS[0].into(), persistent: false }, create_node] {
        comparison.compare_request(&mut expiring, Request::Write(vec![op])).await;
        observer.assert_watch_events(&comparison.tree).await;
    }
    comparison
        .compare_request(&mut observer, Request::Watch(Query::Children(PATHS[0].into()), WatchPriority::High))
        .await;
    expiring.task.abort();
    comparison.tree.expire(expiring.id);
    observer.assert_watch_events(&comparison.tree).await;
    comparison
        .compare_request(&mut observer, Request::Read(PATHS.map(|path| Query::Children(path.into())).into()))
        .await;
}
