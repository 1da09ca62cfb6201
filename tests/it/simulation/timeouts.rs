//! A caller's result when its `wait` elapses, for specific orders of events on a virtual clock.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use lockusher::{
    config::{LockCaching, LockConfig, ZnodePath},
    lock::{CallerId, Engine, LockEvent, LockRequest, Output, Renewal, namespace::Namespace},
    model::{
        LockName, Mode, Owner, Reason,
        recipe::{Recipe, format_node_prefix},
    },
    zookeeper::{Effect, Event, Query, Request, Response, WriteOp},
};
use rand::{SeedableRng, rngs::StdRng};
use uuid::Uuid;

use super::tree::{SessionId, Tree};

const LOCAL_SESSION: SessionId = 0;
const REMOTE_SESSION: SessionId = 1;
const TIMEOUT: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(1);

struct EngineFixture {
    engine: Engine,
    tree: Tree,
    now: Instant,
    /// Each caller's first event.
    first_events: BTreeMap<u64, LockEvent>,
}

impl EngineFixture {
    fn new() -> Self {
        let config = LockConfig {
            zk_root: ZnodePath("/locks".into()),
            lock_path: Vec::new(),
            lock_recipe: Vec::new(),
            lock_caching: LockCaching::Auto,
            fairness_window: TICK,
        };
        let (namespace, now) = (Namespace::new(&ZnodePath::default(), &config), Instant::now());
        let engine = Engine::new(namespace, config.fairness_window, TIMEOUT, StdRng::seed_from_u64(1), now);
        let mut fixture = Self { engine, tree: Tree::default(), now, first_events: BTreeMap::new() };
        fixture.open_session();
        fixture
    }

    fn open_session(&mut self) {
        self.engine.handle_event(
            self.now,
            Event::Opened { timeout: TIMEOUT, requested_at: self.now, is_root_marked: false },
        );
    }

    fn send_acquire(&mut self, caller: u64, name: &str, mode: Mode, wait: Option<Duration>) {
        let (names, owner) = ([LockName::new(name).unwrap()].into(), Owner::new("caller").unwrap());
        let request =
            LockRequest { names, mode, wait, response_deadline: None, ttl: None, owner, parent: None };
        self.engine.handle_acquire(self.now, CallerId(caller), request, Renewal::ByCaller);
    }

    fn create_remote_holder(&mut self, name: &str, mode: Mode) {
        self.create_remote_node(name, &Recipe::default().format_node_suffix(mode));
    }

    /// Returns the node's path.
    fn create_remote_node(&mut self, name: &str, suffix: &str) -> String {
        let parent = format!("/locks/{name}");
        let prefix = format!("{parent}/{}{suffix}", format_node_prefix(Uuid::nil()));
        let create_node = WriteOp::CreateLockNode { prefix, data: Vec::new() };
        self.tree.write(REMOTE_SESSION, &[WriteOp::CreateParent { path: parent.clone(), persistent: false }]);
        self.tree.write(REMOTE_SESSION, &[create_node]);
        format!("{parent}/{}", self.tree.children(&parent).last().unwrap().name)
    }

    /// Applies another session's change of a node, and fires the watch on that node.
    fn change_remote_node(&mut self, change: WriteOp) {
        let query = Query::Data(change.path().into());
        self.tree.write(REMOTE_SESSION, &[change]);
        self.engine.handle_event(self.now, Event::WatchFired(query));
        self.run_until_idle();
    }

    /// Sends a batch, and returns its requests.
    fn flush(&mut self) -> Vec<Request> {
        self.engine.flush(self.now);
        let mut requests = Vec::new();
        while let Some(output) = self.engine.poll_output() {
            match output {
                Output::ZooKeeper(Effect::Send(request)) => requests.push(request),
                Output::Event(CallerId(caller), event) => {
                    _ = self.first_events.entry(caller).or_insert(event)
                }
                _ => {}
            }
        }
        requests
    }

    /// Runs batches until the engine sends no further request.
    fn run_until_idle(&mut self) {
        while let requests = self.flush()
            && !requests.is_empty()
        {
            self.now += TICK;
            requests.into_iter().for_each(|request| self.respond(request));
        }
    }

    /// Runs one batch. Meanwhile, `callers` request the lock "pool" with `wait == 0`, one in each tick.
    fn run_batch_with_arrivals(&mut self, callers: Range<u64>, mode: Mode) {
        let requests = self.flush();
        for caller in callers {
            self.now += TICK;
            self.send_acquire(caller, "pool", mode, Some(Duration::ZERO));
        }
        requests.into_iter().for_each(|request| self.respond(request));
    }

    fn respond(&mut self, request: Request) {
        let response = match request {
            Request::Write(ops) => self.tree.write(LOCAL_SESSION, &ops),
            Request::Read(queries) => {
                Response::Read(queries.iter().map(|query| self.tree.read(query)).collect())
            }
            Request::Watch(query, _) | Request::WatchOrCreation(query) => {
                Response::Read(vec![self.tree.read(&query)])
            }
            Request::Heartbeat => Response::Acknowledged,
            Request::GetEphemerals => Response::Ephemerals(self.tree.list_ephemerals(LOCAL_SESSION)),
        };
        self.engine.handle_event(self.now, Event::Response(response));
    }

    fn get_outcome(&self, caller: u64) -> Result<(), Reason> {
        match &self.first_events[&caller] {
            LockEvent::Ended(error) => Err(error.reason),
            _ => Ok(()),
        }
    }
}

fn build_semaphore_mode(permits: u32) -> Mode {
    Mode::Semaphore(permits.try_into().unwrap())
}

#[test]
fn try_once_burst_on_full_semaphore_gets_lock_busy() {
    let mut fixture = EngineFixture::new();
    fixture.create_remote_holder("pool", build_semaphore_mode(1));
    (0..5_000).for_each(|caller| {
        fixture.send_acquire(caller, "pool", build_semaphore_mode(1), Some(Duration::ZERO))
    });
    fixture.run_until_idle();
    (0..5_000).for_each(|caller| assert_eq!(fixture.get_outcome(caller), Err(Reason::LockBusy), "{caller}"));
}

#[test]
fn try_once_behind_backlog_gets_lock_busy() {
    let mut fixture = EngineFixture::new();
    fixture.create_remote_holder("pool", build_semaphore_mode(1));
    fixture.run_batch_with_arrivals(0..3_000, build_semaphore_mode(1));
    (3_000..9_000)
        .step_by(10)
        .for_each(|first| fixture.run_batch_with_arrivals(first..first + 10, build_semaphore_mode(1)));
    fixture.run_until_idle();
    (3_000..9_000)
        .for_each(|caller| assert_eq!(fixture.get_outcome(caller), Err(Reason::LockBusy), "{caller}"));
}

#[test]
fn semaphore_with_free_permits_grants_every_caller_of_a_batch() {
    let mut fixture = EngineFixture::new();
    let mode = build_semaphore_mode(10_000);
    (0..6_000).step_by(10).for_each(|first| fixture.run_batch_with_arrivals(first..first + 10, mode));
    let grant_count =
        fixture.first_events.keys().filter(|&&caller| fixture.get_outcome(caller).is_ok()).count();
    // The first of the 600 batches has no caller, and the grants of the last batch have not been polled.
    assert_eq!(grant_count, 598 * 10);
}

#[test]
fn try_once_without_response_fails_2_s_after_send_and_within_3_s() {
    for (sent_after, rejected_after) in [(0, 2_000), (500, 2_500), (1_900, 2_700)] {
        let mut fixture = EngineFixture::new();
        fixture.send_acquire(1, "other", Mode::Exclusive, None);
        let (earlier_batch, requested_at) = (fixture.flush(), fixture.now);
        fixture.send_acquire(2, "job", Mode::Exclusive, Some(Duration::ZERO));
        fixture.flush();
        fixture.now += sent_after * TICK;
        earlier_batch.into_iter().for_each(|request| fixture.respond(request));
        while fixture.now < requested_at + rejected_after * TICK {
            fixture.flush();
            fixture.now += TICK;
        }
        assert!(!fixture.first_events.contains_key(&2));
        fixture.flush();
        assert_eq!(fixture.get_outcome(2), Err(Reason::ZookeeperUnavailable));
    }
}

#[test]
fn node_with_rolled_back_delete_does_not_cause_lock_busy() {
    let mut fixture = EngineFixture::new();
    fixture.send_acquire(1, "job", Mode::Exclusive, None);
    fixture.send_acquire(2, "job", Mode::Shared, None);
    fixture.run_until_idle();
    assert_eq!(fixture.get_outcome(1), Ok(()));

    fixture.engine.handle_cancel(fixture.now, CallerId(1));
    fixture.now += 2 * TICK;
    fixture.send_acquire(3, "job", Mode::Shared, Some(Duration::ZERO));
    // The engine's create of this parent fails, in the multi that has the delete.
    fixture
        .tree
        .write(REMOTE_SESSION, &[WriteOp::CreateParent { path: "/locks/other".into(), persistent: false }]);
    fixture.send_acquire(4, "other", Mode::Exclusive, None);
    fixture.now += TICK;
    fixture.run_until_idle();
    assert_eq!(fixture.get_outcome(3), Ok(()));
}

#[test]
fn listing_from_expired_session_does_not_cause_lock_busy() {
    let mut fixture = EngineFixture::new();
    fixture.create_remote_holder("job", Mode::Exclusive);
    fixture.send_acquire(1, "job", Mode::Exclusive, Some(100 * TICK));
    fixture.run_until_idle();
    assert!(fixture.first_events.is_empty());

    [REMOTE_SESSION, LOCAL_SESSION].into_iter().for_each(|session| fixture.tree.expire(session));
    fixture.engine.handle_event(fixture.now, Event::Expired);
    fixture.open_session();
    fixture.now += 100 * TICK;
    fixture.run_until_idle();
    assert_eq!(fixture.get_outcome(1), Ok(()));
}

/// Returns the paths of a node with deferred release and of a sale's node, which caller 1's try-once follows.
fn queue_try_once_behind_sale(fixture: &mut EngineFixture) -> [String; 2] {
    let paths =
        ["deferred-lock-", "shared-deferred-lock-"].map(|suffix| fixture.create_remote_node("job", suffix));
    fixture.send_acquire(1, "job", Mode::Exclusive, Some(Duration::ZERO));
    fixture.run_until_idle();
    assert!(fixture.first_events.is_empty());
    paths
}

#[test]
fn try_once_behind_deferred_release_and_queued_sale_is_granted() {
    let mut fixture = EngineFixture::new();
    for path in queue_try_once_behind_sale(&mut fixture) {
        fixture.change_remote_node(WriteOp::Delete(path));
    }
    assert_eq!(fixture.get_outcome(1), Ok(()));
}

#[test]
fn try_once_behind_queued_sale_is_busy_once_holder_is_published() {
    let mut fixture = EngineFixture::new();
    let [path, _] = queue_try_once_behind_sale(&mut fixture);
    fixture.change_remote_node(WriteOp::SetData { path, data: Vec::new(), version: 0 });
    assert_eq!(fixture.get_outcome(1), Err(Reason::LockBusy));
}
