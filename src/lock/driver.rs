//! The task that owns the engine. It passes in commands, ZooKeeper events and the time, and dispatches the
//! outputs. It reads its channels before each flush, and never awaits I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    command::{CallerPermit, Command, EventSink},
    engine::Engine,
    output::{LeaseOutcome, LockStatus, LostLease, Output},
    request::CallerId,
};
use crate::{
    model::RequestError,
    telemetry::{METRICS, audit},
    zookeeper::{Effect, Event, Request, SessionMessage},
};

/// How long a drain waits for ZooKeeper after the last lease has expired.
const DRAIN_CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);
/// Bounds the delay that a high command rate adds to ZooKeeper's responses.
const MAX_COMMANDS_PER_FLUSH: usize = 1024;

struct CallerChannels {
    /// `None` after the last event.
    sink: Option<EventSink>,
    release_response: Option<oneshot::Sender<bool>>,
    _permit: Option<CallerPermit>,
}

struct PendingDrain {
    response: oneshot::Sender<()>,
    deadline: Instant,
}

pub(super) struct Driver {
    engine: Engine,
    callers: HashMap<CallerId, CallerChannels>,
    /// The channel to the current session.
    effects: Option<mpsc::UnboundedSender<Effect>>,
    status: watch::Sender<LockStatus>,
    unready_cause: watch::Sender<Option<RequestError>>,
    drains: Vec<PendingDrain>,
}

impl Driver {
    pub fn new(
        engine: Engine,
        status: watch::Sender<LockStatus>,
        unready_cause: watch::Sender<Option<RequestError>>,
    ) -> Self {
        Self { engine, callers: HashMap::new(), effects: None, status, unready_cause, drains: Vec::new() }
    }

    /// Returns when every handle has been dropped.
    pub async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut messages: mpsc::UnboundedReceiver<SessionMessage>,
    ) {
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let mut is_timer_set = true;
        loop {
            tokio::select! {
                biased;
                Some(message) = messages.recv() => self.handle_session_message(message),
                command = commands.recv() => match command {
                    Some(command) => self.handle_command(command),
                    None => return,
                },
                () = &mut timer, if is_timer_set => is_timer_set = false,
            }
            while let Ok(message) = messages.try_recv() {
                self.handle_session_message(message);
            }
            for _ in 0..MAX_COMMANDS_PER_FLUSH {
                let Ok(command) = commands.try_recv() else { break };
                self.handle_command(command);
            }
            self.flush();

            // A timer that fires early is harmless, and costs less than a reset for every command.
            let drain_deadlines = self.drains.iter().map(|drain| drain.deadline);
            if let Some(deadline) = drain_deadlines.chain(self.engine.poll_timeout()).min()
                && (!is_timer_set || deadline < timer.deadline().into_std())
            {
                timer.as_mut().reset(deadline.into());
                is_timer_set = true;
            }
        }
    }

    fn handle_session_message(&mut self, message: SessionMessage) {
        match message {
            SessionMessage::EffectChannel(effects) => {
                METRICS.zookeeper_sessions.inc();
                self.effects = Some(effects);
            }
            SessionMessage::Event(event) => {
                if matches!(event, Event::WatchFired(_)) {
                    METRICS.zookeeper_watch_events.inc();
                }
                self.engine.handle_event(Instant::now(), event);
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        let now = Instant::now();
        match command {
            Command::Acquire { caller, request, sink, permit } => {
                self.engine.handle_acquire(now, caller, request, sink.get_renewal());
                let channels = CallerChannels { sink: Some(sink), release_response: None, _permit: permit };
                self.callers.insert(caller, channels);
            }
            Command::Cancel(caller) => self.engine.handle_cancel(now, caller),
            Command::Abandon(caller) => self.engine.handle_abandon(now, caller),
            Command::Revoke { caller, cause } => self.engine.handle_revoke(now, caller, &cause),
            Command::Renew { lease, ttl, response } => {
                _ = response.send(self.engine.handle_renew(now, lease, ttl))
            }
            Command::Release { lease, response } => {
                match self.engine.handle_release(now, lease).and_then(|caller| self.callers.get_mut(&caller))
                {
                    Some(channels) => channels.release_response = Some(response),
                    None => _ = response.send(false),
                }
            }
            Command::Drain(response) => {
                self.engine.handle_drain(now);
                let deadline = self.engine.get_last_lease_expiry().unwrap_or(now) + DRAIN_CLEANUP_TIMEOUT;
                self.drains.push(PendingDrain { response, deadline });
            }
        }
    }

    fn flush(&mut self) {
        let now = Instant::now();
        self.engine.flush(now);
        while let Some(output) = self.engine.poll_output() {
            self.dispatch_output(output);
        }
        self.unready_cause.send_if_modified(|cause| {
            *cause = self.engine.get_unready_cause();
            // It is only read on demand, so there is no receiver to notify.
            false
        });
        // Only a change of readiness notifies receivers. The counts are read on demand.
        self.status.send_if_modified(|status| {
            let was_ready = std::mem::replace(status, self.engine.get_status()).is_ready;
            was_ready != status.is_ready
        });
        for drain in self.drains.extract_if(.., |drain| now >= drain.deadline || self.engine.is_drained()) {
            _ = drain.response.send(());
        }
    }

    fn dispatch_output(&mut self, output: Output) {
        match output {
            Output::ZooKeeper(effect) => {
                if let Effect::Send(Request::Write(ops)) = &effect {
                    METRICS.zookeeper_batch_size.observe(ops.len() as f64);
                }
                if let Some(effects) = &self.effects {
                    _ = effects.send(effect);
                }
            }
            Output::Event(caller, event) => {
                if let Some(channels) = self.callers.get_mut(&caller) {
                    channels.sink = channels.sink.take().and_then(|sink| sink.send_event(caller, event));
                }
            }
            Output::CallerRemoved(caller) => {
                if let Some(response) =
                    self.callers.remove(&caller).and_then(|channels| channels.release_response)
                {
                    _ = response.send(true);
                }
            }
            Output::LeaseLost(lease) => log_lease_loss(&lease),
            Output::WaitEnded { duration } => METRICS.lock_wait_seconds.observe(duration.as_secs_f64()),
            Output::LeaseEnded { duration, outcome, is_internal } => {
                if !is_internal {
                    METRICS.lock_hold_seconds.observe(duration.as_secs_f64());
                }
                METRICS.leases_lost.inc_by((outcome == LeaseOutcome::Lost).into());
            }
        }
    }
}

fn log_lease_loss(LostLease { names, owner, token, cause, force_release }: &LostLease) {
    let lease = audit::AuditedLease { names, owner, token: *token };
    match force_release {
        Some(request) => {
            audit::log_force_release("lease force-released", &lease, &request.requester, &request.reason)
        }
        None => audit::log_lost_lease(&lease, cause),
    }
}
