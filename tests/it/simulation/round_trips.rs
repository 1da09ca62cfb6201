//! The ZooKeeper requests that lock caching sends, for specific orders of events on a virtual clock.

use std::time::{Duration, Instant};

use lockusher::{
    config::{LockCaching, LockConfig, ZnodePath},
    lock::{CallerId, Engine, LockEvent, LockRequest, Output, Renewal, namespace::Namespace},
    model::{Lease, LockName, Mode, Owner},
    zookeeper::{Effect, Event, Query, Request, Response, WriteOp},
};
use rand::{SeedableRng, rngs::StdRng};

use super::tree::{SessionId, Tree};

const SESSION_TIMEOUT: Duration = Duration::from_secs(30);
const ROUND_TRIP: Duration = Duration::from_millis(1);
/// The time from a response to the caller's next request.
const CALL_GAP: Duration = Duration::from_micros(100);

/// An engine with one caller at a time.
struct Sidecar {
    engine: Engine,
    session: SessionId,
    caller_count: u64,
    lease: Option<Lease>,
    is_caller_removed: bool,
}

impl Sidecar {
    fn new(session: SessionId, now: Instant) -> Self {
        let config = LockConfig {
            zk_root: ZnodePath("/locks".into()),
            lock_path: Vec::new(),
            lock_recipe: Vec::new(),
            lock_caching: LockCaching::On,
            fairness_window: Duration::from_millis(10),
        };
        let (namespace, rng) =
            (Namespace::new(&ZnodePath::default(), &config), StdRng::seed_from_u64(session as u64));
        let mut engine = Engine::new(namespace, config.fairness_window, SESSION_TIMEOUT, rng, now);
        engine.handle_event(
            now,
            Event::Opened { timeout: SESSION_TIMEOUT, requested_at: now, is_root_marked: false },
        );
        Self { engine, session, caller_count: 0, lease: None, is_caller_removed: false }
    }

    fn send_acquire(&mut self, name: &str, now: Instant) {
        let request = LockRequest {
            names: [LockName::new(name).unwrap()].into(),
            mode: Mode::Exclusive,
            wait: None,
            response_deadline: None,
            ttl: None,
            owner: Owner::new("caller").unwrap(),
            parent: None,
        };
        (self.caller_count, self.is_caller_removed) = (self.caller_count + 1, false);
        self.engine.handle_acquire(now, CallerId(self.caller_count), request, Renewal::ByCaller);
    }

    /// Asserts that the `Release` responds at once, and returns the requests that it causes.
    fn release_lease(&mut self, now: Instant) -> Vec<Request> {
        self.engine.handle_release(now, self.lease.take().expect("the lock was granted").id);
        let requests = self.flush(now);
        assert!(self.is_caller_removed, "the Release waits for ZooKeeper");
        requests
    }

    fn flush(&mut self, now: Instant) -> Vec<Request> {
        self.engine.flush(now);
        let mut requests = Vec::new();
        while let Some(output) = self.engine.poll_output() {
            match output {
                Output::ZooKeeper(Effect::Send(request)) => requests.push(request),
                Output::Event(_, LockEvent::Held(lease)) => self.lease = Some(lease),
                Output::CallerRemoved(_) => self.is_caller_removed = true,
                _ => {}
            }
        }
        requests
    }

    fn respond(&mut self, tree: &mut Tree, requests: &[Request], now: Instant) {
        for request in requests {
            let response = match request {
                Request::Write(ops) => tree.write(self.session, ops),
                Request::Read(queries) => {
                    Response::Read(queries.iter().map(|query| tree.read(query)).collect())
                }
                Request::Watch(query, _) => Response::Read(vec![tree.read(query)]),
                request => panic!("unexpected {request:?}"),
            };
            self.engine.handle_event(now, Event::Response(response));
        }
    }

    /// Runs batches until the engine sends no further request, and returns them.
    fn run_until_idle(&mut self, tree: &mut Tree, now: &mut Instant) -> Vec<Vec<Request>> {
        let mut batches = Vec::new();
        while let requests = self.flush(*now)
            && !requests.is_empty()
        {
            *now += ROUND_TRIP;
            self.respond(tree, &requests, *now);
            batches.push(requests);
        }
        batches
    }
}

#[test]
fn lock_with_new_name_costs_one_multi() {
    let (mut tree, mut now) = (Tree::default(), Instant::now());
    let mut sidecar = Sidecar::new(0, now);
    for index in 0..100 {
        sidecar.send_acquire(&format!("job-{index}"), now);
        let batches = sidecar.run_until_idle(&mut tree, &mut now);
        assert!(matches!(&batches.concat()[..], [Request::Write(ops)] if ops.len() <= 3), "{batches:?}");
        assert_eq!(sidecar.release_lease(now), []);
        now += CALL_GAP;
    }
    now += Duration::from_millis(1);
    sidecar.run_until_idle(&mut tree, &mut now);
    assert!(!tree.has_children());
}

#[test]
fn reacquisition_costs_one_batch_per_fairness_window_and_tokens_increase() {
    let (mut tree, started_at) = (Tree::default(), Instant::now());
    let (mut sidecar, mut now) = (Sidecar::new(0, started_at), started_at);
    let (mut batch_count, mut last_token) = (0, 0);
    for _ in 0..1_000 {
        sidecar.send_acquire("job", now);
        batch_count += sidecar.run_until_idle(&mut tree, &mut now).len();
        let token = sidecar.lease.as_ref().unwrap().token;
        assert!(std::mem::replace(&mut last_token, token) < token);
        assert_eq!(sidecar.release_lease(now), []);
        now += CALL_GAP;
    }
    let window_count = (now - started_at).as_millis() as usize / 10;
    assert!(
        (window_count..=window_count + 2).contains(&batch_count),
        "{batch_count} in {window_count} windows"
    );
    now += Duration::from_millis(10);
    sidecar.run_until_idle(&mut tree, &mut now);
    assert!(!tree.has_children());
}

#[test]
fn handover_costs_one_delete_one_watch_event_and_one_listing() {
    const SIDECAR_COUNT: usize = 4;
    let (mut tree, mut now) = (Tree::default(), Instant::now());
    let mut sidecars = Vec::from_iter((0..SIDECAR_COUNT).map(|session| Sidecar::new(session, now)));
    for sidecar in &mut sidecars {
        sidecar.send_acquire("job", now);
        sidecar.run_until_idle(&mut tree, &mut now);
    }
    for index in 0..3 * SIDECAR_COUNT {
        let holder = &mut sidecars[index % SIDECAR_COUNT];
        let mut requests = holder.release_lease(now);
        // The first holder listed the lock before the others queued.
        if index == 0 {
            now += Duration::from_millis(1);
            requests = holder.flush(now);
        }
        let [Request::Write(ops)] = &requests[..] else { panic!("{requests:?}") };
        let [WriteOp::Delete(path)] = &ops[..] else { panic!("{ops:?}") };
        holder.respond(&mut tree, &requests, now);
        holder.send_acquire("job", now);
        holder.run_until_idle(&mut tree, &mut now);
        assert!(holder.lease.is_none());

        let successor = &mut sidecars[(index + 1) % SIDECAR_COUNT];
        successor.engine.handle_event(now, Event::WatchFired(Query::Data(path.clone())));
        let listing = Request::Read(vec![Query::Children("/locks/job".into())]);
        assert_eq!(successor.run_until_idle(&mut tree, &mut now), [[listing]]);
    }
}
