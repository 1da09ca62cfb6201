//! A model of ZooKeeper's sessions, and of the client and follower between a sidecar and the leader.

use std::{
    collections::VecDeque,
    mem::take,
    rc::Rc,
    time::{Duration, Instant},
};

use lockusher::zookeeper::{Effect, Event, MultiReadSplitter, Query, Request, Response, WriteError, WriteOp};

use super::{
    Coverage,
    faults::Fault,
    plan::{PATHS, TICK, TIMEOUT},
    safety::is_sequence_exhausted,
    server_errors::read_with_limit,
    tree::{MISSING_ZXID, SessionId, Tree, split},
    world::World,
};

pub struct Session {
    /// `None` once it has expired.
    pub expires_at: Option<Instant>,
    /// The latest activity that the follower has not reported to the leader, and the time of the report.
    unreported_activity: Option<(Instant, Instant)>,
    /// Writes from a closed connection, and the time at which they reach the leader.
    pub late_writes: Option<(Instant, Vec<Vec<WriteOp>>)>,
    /// Whether `late_writes` may be applied after a newer write. Otherwise they precede it, or are dropped.
    is_reordered: bool,
    /// The leader has assigned the session to another server, and closes the connection at the next write.
    pub is_moved: bool,
}

impl Session {
    pub fn get_next_deadline(&self) -> Option<Instant> {
        let expires_at = self.expires_at?;
        Some(self.late_writes.as_ref().map_or(expires_at, |&(at, _)| at.min(expires_at)))
    }

    pub fn apply_reported_activity(&mut self, now: Instant) {
        if let Some((active_at, _)) = self.unreported_activity.take_if(|&mut (_, report_at)| report_at <= now)
        {
            self.touch(active_at);
        }
    }

    pub fn touch(&mut self, at: Instant) {
        self.expires_at = self.expires_at.map(|previous| previous.max(at + TIMEOUT));
    }

    pub fn drop_unreported_activity(&mut self, now: Instant) {
        self.apply_reported_activity(now);
        self.unreported_activity = None;
    }
}

/// A record of a lock node's creation, kept after its deletion.
pub struct CreatedNode {
    pub lock: usize,
    pub name: Rc<str>,
    pub session: SessionId,
    pub zxid: i64,
    pub at: Instant,
    pub is_outcome_unknown: bool,
}

pub enum ConnectionState {
    Up,
    /// The follower serves reads from this stale tree until a write makes it catch up.
    Lagging(Tree),
    /// The follower serves reads from this stale tree, and can't reach the leader.
    Partitioned(Tree),
    Down {
        since: Instant,
    },
}

pub struct Connection {
    pub state: ConnectionState,
    pub restore_at: Option<Instant>,
    pub session: Option<SessionId>,
    pub requests: VecDeque<Request>,
    pub serve_at: Option<Instant>,
    /// Each event, with the watch that its request set.
    pub events: VecDeque<(Event, Option<Query>)>,
    pub deliver_at: Option<Instant>,
    /// Each watch, with the modification zxid at the time of its read.
    pub watches: Vec<(Query, i64)>,
    /// Until this time, the server fails some requests.
    pub errors_until: Option<Instant>,
    splitter: MultiReadSplitter,
}

impl Connection {
    pub fn down_until(at: Instant) -> Self {
        Self {
            state: ConnectionState::Down { since: at },
            restore_at: Some(at),
            session: None,
            requests: VecDeque::new(),
            serve_at: None,
            events: VecDeque::new(),
            deliver_at: None,
            watches: Vec::new(),
            errors_until: None,
            splitter: MultiReadSplitter::default(),
        }
    }

    pub fn unwatch(&mut self, query: &Query) {
        self.watches.retain(|(watched, _)| watched != query);
    }
}

impl World<'_> {
    fn sample_arrival_time(&mut self) -> Instant {
        self.now + self.rng.random_millis(&[1, 1, 1, 1, 1, 2, 2, 12])
    }

    pub fn send(&mut self, id: usize, effect: Effect) {
        let connection = &mut self.sidecars[id].connection;
        let is_for_last_session = connection.events.iter().any(|(event, _)| *event == Event::Expired);
        match effect {
            _ if is_for_last_session => {}
            Effect::Unwatch(query) => connection.unwatch(&query),
            Effect::Send(request) => {
                connection.requests.push_back(request);
                self.schedule_serving(id);
            }
        }
    }

    fn schedule_serving(&mut self, id: usize) {
        let connection = &self.sidecars[id].connection;
        if connection.serve_at.is_none() && !connection.requests.is_empty() {
            self.sidecars[id].connection.serve_at = Some(self.sample_arrival_time());
        }
    }

    pub fn queue_event(&mut self, id: usize, event: Event, watch: Option<Query>) {
        self.sidecars[id].connection.events.push_back((event, watch));
        if self.sidecars[id].connection.deliver_at.is_none() {
            self.sidecars[id].connection.deliver_at = Some(self.sample_arrival_time());
        }
    }

    /// Returns the number of events that the sidecar receives now.
    pub fn count_delivered_events(&mut self, id: usize) -> usize {
        let connection = &mut self.sidecars[id].connection;
        let count = connection.events.len();
        if connection.deliver_at.take_if(|at| *at <= self.now).is_none() {
            0
        } else if count > 1 && self.rng.one_in(3) {
            self.sidecars[id].connection.deliver_at = Some(self.sample_arrival_time());
            1 + self.rng.random_index(count - 1)
        } else {
            count
        }
    }

    pub fn serve_requests(&mut self, id: usize) {
        self.sidecars[id].connection.serve_at = None;
        while let connection = &mut self.sidecars[id].connection
            && let (Some(session), Some(request)) = (connection.session, connection.requests.front())
        {
            let needs_leader = matches!(request, Request::Write(_) | Request::Heartbeat);
            match connection.state {
                ConnectionState::Down { .. } => return,
                ConnectionState::Partitioned(_) if needs_leader => return,
                ConnectionState::Partitioned(_) => {
                    self.record_coverage(Coverage::ReadFromPartitionedFollower)
                }
                ConnectionState::Lagging(_) if needs_leader => return self.restore_connection(id),
                ConnectionState::Lagging(_) | ConnectionState::Up => self.record_activity(session),
            }
            if needs_leader && self.sessions[session].is_moved {
                return self.disconnect(id, Duration::from_millis(1));
            }
            let request = self.sidecars[id].connection.requests.pop_front().unwrap();
            if needs_leader {
                self.order_late_writes(session);
            }
            let loses_response =
                matches!(request, Request::Write(_)) && self.should_inject(Fault::LostResponse);
            self.respond(id, session, request);
            if loses_response {
                let downtime = self.rng.random_millis(&[3, 30]);
                return self.disconnect(id, downtime);
            } else if self.rng.one_in(4) {
                if self.should_inject(Fault::Lag) {
                    self.start_follower_lag(id);
                }
                return self.schedule_serving(id);
            }
        }
    }

    fn record_activity(&mut self, session: SessionId) {
        let session = &mut self.sessions[session];
        session.apply_reported_activity(self.now);
        let report_at = session
            .unreported_activity
            .map_or_else(|| self.now + self.rng.random_duration(TICK), |(_, report_at)| report_at);
        session.unreported_activity = Some((self.now, report_at));
    }

    fn respond(&mut self, id: usize, session: SessionId, request: Request) {
        if let Some(error) = self.inject_server_error(id, session, &request) {
            return self.queue_event(id, Event::Response(Response::Failed(error)), None);
        }
        let connection = &self.sidecars[id].connection;
        let stale = if let ConnectionState::Lagging(previous) | ConnectionState::Partitioned(previous) =
            &connection.state
        {
            Some(previous)
        } else {
            None
        };
        let view = stale.unwrap_or(&self.tree);
        let (response, watch) = match request {
            Request::Heartbeat => (Response::Acknowledged, None),
            Request::GetEphemerals => (Response::Ephemerals(view.list_ephemerals(session)), None),
            Request::Write(ops) => (self.commit(session, &ops), None),
            Request::Read(queries) => {
                self.check_reads_are_needed(id, &queries);
                let result =
                    read_with_limit(view, &connection.splitter, &queries, self.plan.multi_read_max_ops);
                let is_stale = queries
                    .iter()
                    .any(|query| view.get_modified_zxid(query) != self.tree.get_modified_zxid(query));
                self.record_coverage_if(is_stale, Coverage::StaleRead);
                self.record_coverage_if(
                    queries.len() > self.plan.multi_read_max_ops,
                    Coverage::MultiReadSplit,
                );
                (Response::Read(result), None)
            }
            Request::Watch(ref query, _) | Request::WatchOrCreation(ref query) => {
                let query = query.clone();
                self.check_watch_is_needed(id, session, &query);
                let missing_zxid = matches!(request, Request::WatchOrCreation(_)).then_some(MISSING_ZXID);
                let (result, modified_zxid) =
                    (view.read(&query), view.get_modified_zxid(&query).or(missing_zxid));
                let connection = &mut self.sidecars[id].connection;
                connection.unwatch(&query);
                connection.watches.extend(modified_zxid.map(|modified_zxid| (query.clone(), modified_zxid)));
                (Response::Read(vec![result]), Some(query))
            }
        };
        self.queue_event(id, Event::Response(response), watch);
    }

    pub fn commit(&mut self, session: SessionId, ops: &[WriteOp]) -> Response {
        let response = self.tree.write(session, ops);
        self.trace(format_args!(
            "session {session} commits {:?}: {response:?}",
            ops.iter().map(WriteOp::path)
        ));
        match &response {
            Response::Written { paths, zxid } => {
                for (parent, name) in paths.iter().map(|path| split(path)) {
                    let Some(lock) = PATHS.iter().position(|path| *path == parent) else { continue };
                    self.record_coverage_if(is_sequence_exhausted(name), Coverage::ExhaustedSequence);
                    self.record_coverage_if(name.contains("lock--"), Coverage::OverflowedSequence);
                    let (name, zxid, at) = (name.into(), *zxid, self.now);
                    self.created_nodes.push(CreatedNode {
                        lock,
                        name,
                        session,
                        zxid,
                        at,
                        is_outcome_unknown: false,
                    });
                }
                self.handle_tree_change();
            }
            Response::Rejected { index, code } => {
                let is_node_create = |op: &WriteOp| matches!(op, WriteOp::CreateLockNode { .. });
                self.record_coverage_if(
                    ops.iter().filter(|op| is_node_create(op)).count() > 1,
                    Coverage::FailedBatch,
                );
                self.record_coverage_if(is_node_create(&ops[*index]), Coverage::ParentMissing);
                self.record_coverage_if(*code == WriteError::BadVersion, Coverage::StaleVersion);
            }
            _ => unreachable!(),
        }
        response
    }

    pub fn handle_tree_change(&mut self) {
        self.check_leases_have_znodes();
        self.check_catalog_leases();
        (0..self.sidecars.len()).for_each(|id| self.fire_watches(id));
        self.grant_foreign_callers();
    }

    fn fire_watches(&mut self, id: usize) {
        let connection = &mut self.sidecars[id].connection;
        if matches!(connection.state, ConnectionState::Up) {
            let has_changed = |(query, modified_zxid): &mut (Query, i64)| {
                self.tree.get_modified_zxid(query).unwrap_or(MISSING_ZXID) != *modified_zxid
            };
            for (query, _) in connection.watches.extract_if(.., has_changed).collect::<Vec<_>>() {
                self.queue_event(id, Event::WatchFired(query), None);
            }
        }
    }

    fn order_late_writes(&mut self, id: SessionId) {
        let may_reorder = self.plan.faults.contains(&Fault::ReorderedWrites);
        let session = &mut self.sessions[id];
        let Some((apply_at, _)) = session.late_writes.as_mut().filter(|_| !session.is_reordered) else {
            return;
        };
        if may_reorder {
            *apply_at = self.now + self.rng.random_millis(&[5, 50, 500]);
            session.is_reordered = true;
        } else {
            self.apply_late_writes(id);
        }
    }

    fn apply_late_writes(&mut self, session: SessionId) {
        let Some((_, writes)) = self.sessions[session].late_writes.take() else { return };
        let is_reordered = take(&mut self.sessions[session].is_reordered);
        self.sessions[session].is_moved |= is_reordered;
        for ops in &writes[..self.rng.random_index(writes.len() + 2).min(writes.len())] {
            let first_index = self.created_nodes.len();
            let applied = matches!(self.commit(session, ops), Response::Written { .. });
            self.created_nodes[first_index..]
                .iter_mut()
                .for_each(|created_node| created_node.is_outcome_unknown = true);
            self.record_coverage_if(applied, Coverage::LateWriteApplied);
            self.record_coverage_if(
                is_reordered && self.created_nodes.len() > first_index,
                Coverage::CreateAfterBarrier,
            );
        }
    }

    pub fn advance_session(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        session.apply_reported_activity(self.now);
        if session.expires_at.take_if(|at| *at <= self.now).is_some() {
            session.late_writes = None;
            self.trace(format_args!("session {id} expires"));
            if let Some(sidecar) =
                self.sidecars.iter().position(|sidecar| sidecar.connection.session == Some(id))
            {
                self.record_coverage(Coverage::SessionExpired);
                if !matches!(self.sidecars[sidecar].connection.state, ConnectionState::Partitioned(_)) {
                    self.disconnect(sidecar, Duration::from_millis(1));
                }
            }
            self.tree.expire(id);
            self.handle_tree_change();
        } else if session.late_writes.as_ref().is_some_and(|&(at, _)| at <= self.now) {
            self.apply_late_writes(id);
        }
    }

    /// Ends the connection's current fault.
    pub fn restore_connection(&mut self, id: usize) {
        let connection = &mut self.sidecars[id].connection;
        connection.restore_at = None;
        match (&connection.state, connection.session) {
            (ConnectionState::Partitioned(_), _) => return self.disconnect(id, Duration::from_millis(1)),
            (ConnectionState::Down { .. }, None) => {
                connection.session = Some(self.sessions.len());
                self.sessions.push(Session {
                    expires_at: Some(self.now + TIMEOUT),
                    unreported_activity: None,
                    late_writes: None,
                    is_reordered: false,
                    is_moved: false,
                });
                self.queue_event(
                    id,
                    Event::Opened { timeout: TIMEOUT, requested_at: self.now, is_root_marked: false },
                    None,
                );
            }
            (&ConnectionState::Down { since }, Some(session)) => {
                let is_alive = self.sessions[session].expires_at.is_some();
                // The client expires a session locally after 1.4 session timeouts without a connection.
                if !is_alive || self.now - since > TIMEOUT * 14 / 10 {
                    let (events, deliver_at) = (take(&mut connection.events), connection.deliver_at);
                    *connection = Connection {
                        events,
                        deliver_at,
                        ..Connection::down_until(self.now + self.rng.random_millis(&[20]))
                    };
                    self.record_coverage_if(is_alive, Coverage::SessionOutlivedItsClient);
                    return self.queue_event(id, Event::Expired, None);
                }
                self.sessions[session].touch(self.now);
                self.sessions[session].is_moved = false;
            }
            (ConnectionState::Up | ConnectionState::Lagging(_), _) => {}
        }
        self.sidecars[id].connection.state = ConnectionState::Up;
        self.fire_watches(id);
        self.schedule_serving(id);
    }
}
