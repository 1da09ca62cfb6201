//! Fault injection, including other clients' changes to a lock.

use std::time::Duration;

use lockusher::{
    lock::{Engine, data::NodeData},
    zookeeper::{Event, Request, Response, WriteOp},
};

use super::{
    Coverage,
    callers::{EXTERNAL_SESSION, State},
    ensemble::ConnectionState,
    plan::{LockSet, PATHS, SELLERS_PATH},
    tree::Child,
    world::World,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The connection may close right after the server applies a write.
    LostResponse,
    DelayedResponse,
    /// A closed connection's writes are applied after newer ones, and move the session to their server.
    ReorderedWrites,
    Disconnect,
    Lag,
    PartitionedFollower,
    /// The ensemble is down, and resets every session's timeout when it restarts.
    Outage,
    Pause,
    Crash,
    Drain,
    SpuriousWatch,
    DeleteEmptyContainers,
    ForceRelease,
    /// The server returns errors for some requests.
    ServerError,
    ExternalDelete,
}

impl Fault {
    pub const WITHIN_ASSUMPTIONS: &[Self] = &[
        Self::LostResponse,
        Self::DelayedResponse,
        Self::ReorderedWrites,
        Self::Disconnect,
        Self::Lag,
        Self::PartitionedFollower,
        Self::Outage,
        Self::Pause,
        Self::Crash,
        Self::Drain,
        Self::SpuriousWatch,
        Self::DeleteEmptyContainers,
        Self::ForceRelease,
        Self::ServerError,
    ];
}

impl World<'_> {
    /// For faults that are injected at a specific step instead of a random time.
    pub fn should_inject(&mut self, fault: Fault) -> bool {
        self.plan.faults.contains(&fault) && self.is_injecting_faults() && self.rng.one_in(4)
    }

    pub fn inject_fault(&mut self) {
        let (fault, id) = (self.rng.pick(&self.plan.faults), self.rng.random_index(self.sidecars.len()));
        let duration = self.rng.random_millis(if fault == Fault::PartitionedFollower {
            &[2000]
        } else {
            &[10, 100, 1000, 2000]
        });
        self.trace(format_args!("{fault:?} at sidecar {id} for {duration:?}"));
        let (until, sidecar) = (self.now + duration, &mut self.sidecars[id]);
        let connection = &mut sidecar.connection;
        match fault {
            Fault::LostResponse | Fault::ReorderedWrites | Fault::Disconnect => self.disconnect(id, duration),
            Fault::DelayedResponse => connection.deliver_at = Some(until),
            Fault::Lag => self.start_follower_lag(id),
            Fault::PartitionedFollower => {
                if let (ConnectionState::Up, Some(session)) = (&connection.state, connection.session) {
                    (connection.state, connection.restore_at) =
                        (ConnectionState::Partitioned(self.tree.clone()), Some(until));
                    self.sessions[session].drop_unreported_activity(self.now);
                }
            }
            Fault::Outage => {
                self.sessions.iter_mut().for_each(|session| session.touch(until));
                (0..self.sidecars.len()).for_each(|id| self.disconnect(id, duration));
            }
            Fault::Pause => sidecar.paused_until = sidecar.paused_until.max(until),
            Fault::Crash => self.restart(id),
            Fault::Drain if sidecar.paused_until > self.now => {}
            Fault::Drain => {
                sidecar.is_draining = true;
                self.send_input(id, Engine::handle_drain);
            }
            Fault::SpuriousWatch => {
                for (query, _) in std::mem::take(&mut connection.watches) {
                    self.queue_event(id, Event::WatchFired(query), None);
                }
            }
            Fault::DeleteEmptyContainers => {
                let has_deleted = self.tree.delete_empty_containers();
                self.record_coverage_if(has_deleted, Coverage::ContainerDeleted);
                self.handle_tree_change();
            }
            Fault::ServerError => connection.errors_until = Some(until),
            Fault::ForceRelease => _ = self.force_release(),
            Fault::ExternalDelete if !self.tree.children(SELLERS_PATH).is_empty() && self.rng.one_in(2) => {
                let path = format!("{SELLERS_PATH}/{}", self.tree.children(SELLERS_PATH)[0].name);
                self.was_seller_deleted = true;
                self.record_coverage(Coverage::SellerDeleted);
                self.commit(EXTERNAL_SESSION, &[WriteOp::Delete(path)]);
            }
            Fault::ExternalDelete => {
                if let Some((lock, child)) = self.pick_node() {
                    let is_held = self.callers.iter().any(|caller| caller.zxid() == Some(child.created_zxid));
                    self.record_coverage_if(is_held, Coverage::HolderDeleted);
                    self.externally_modified.insert(lock);
                    self.commit(
                        EXTERNAL_SESSION,
                        &[WriteOp::Delete(format!("{}/{}", PATHS[lock], child.name))],
                    );
                }
            }
        }
    }

    pub fn start_follower_lag(&mut self, id: usize) {
        let connection = &mut self.sidecars[id].connection;
        if matches!(connection.state, ConnectionState::Up) {
            connection.state = ConnectionState::Lagging(self.tree.clone());
            connection.restore_at = Some(self.now + self.rng.random_millis(&[20, 100]));
        }
    }

    /// In-flight responses are lost, and in-flight requests may still be applied.
    pub fn disconnect(&mut self, id: usize, duration: Duration) {
        let connection = &mut self.sidecars[id].connection;
        let Some(session) =
            connection.session.filter(|_| !matches!(connection.state, ConnectionState::Down { .. }))
        else {
            return;
        };
        (connection.state, connection.restore_at) =
            (ConnectionState::Down { since: self.now }, Some(self.now + duration));

        let session_start = connection
            .events
            .iter()
            .rposition(|(event, _)| matches!(event, Event::Opened { .. }))
            .unwrap_or(0);
        let mut lost_zxids = Vec::new();
        for index in session_start + self.rng.random_index(connection.events.len() - session_start + 1)
            ..connection.events.len()
        {
            if let (Event::Response(response), watch) = &mut connection.events[index] {
                if let Response::Written { zxid, .. } = std::mem::replace(response, Response::ConnectionLoss)
                {
                    lost_zxids.push(zxid);
                }
                watch.take().inspect(|query| connection.unwatch(query));
            }
        }
        let sent: Vec<_> =
            connection.requests.drain(..self.rng.random_index(connection.requests.len() + 1)).collect();
        let mut events = vec![Event::Response(Response::ConnectionLoss); sent.len()];
        events.insert(self.rng.random_index(sent.len() + 1), Event::Disconnected);
        events.into_iter().for_each(|event| self.queue_event(id, event, None));

        let created_nodes =
            self.created_nodes.iter_mut().filter(|created_node| lost_zxids.contains(&created_node.zxid));
        let lost_creates = created_nodes.map(|created_node| created_node.is_outcome_unknown = true).count();
        self.record_coverage_if(lost_creates > 0, Coverage::LostCreateResponse);
        let session = &mut self.sessions[session];
        session.drop_unreported_activity(self.now);
        for request in sent {
            if let (Request::Write(ops), Some(_)) = (request, session.expires_at) {
                let apply_at = self.now + self.rng.random_millis(&[5, 50]);
                session.late_writes.get_or_insert((apply_at, Vec::new())).1.push(ops);
            }
        }
    }

    /// The old session is not closed, and holders use their locks until their leases expire.
    pub fn restart(&mut self, id: usize) {
        self.disconnect(id, Duration::ZERO);
        let is_local = |sidecar| sidecar == Some(id);
        let is_held =
            self.callers.iter().any(|caller| is_local(caller.spec.sidecar) && caller.is_valid(self.now));
        self.record_coverage_if(is_held, Coverage::CrashDuringLease);
        for caller in
            self.callers.iter_mut().filter(|caller| is_local(caller.spec.sidecar) && caller.is_known())
        {
            (caller.state, caller.next_action_at) = (State::Removed, None);
        }
        self.sidecars[id] = self.new_sidecar();
    }

    fn pick_node(&mut self) -> Option<(usize, Child)> {
        let lock = self.rng.random_index(self.plan.locks);
        let children = self.tree.children(PATHS[lock]);
        let candidate_count = self.rng.pick(&[1, children.len().max(1)]);
        Some((lock, children.get(self.rng.random_index(candidate_count))?.clone()))
    }

    pub fn force_release(&mut self) -> Option<()> {
        let (lock, child) = self.pick_node()?;
        let mut data = NodeData::decode(&child.data)?;
        let holder = data.holders.last_mut()?;
        holder.force_release = true;
        for caller in
            self.callers.iter_mut().filter(|caller| caller.spec.locks.intersects(LockSet::one(lock)))
        {
            caller.is_force_released |=
                caller.lease.as_ref().is_some_and(|lease| lease.token == holder.token);
        }
        let path = format!("{}/{}", PATHS[lock], child.name);
        self.commit(
            EXTERNAL_SESSION,
            &[WriteOp::SetData { path, data: data.encode(), version: child.version }],
        );
        Some(())
    }
}
