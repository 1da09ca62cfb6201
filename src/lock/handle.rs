//! The handle to the lock task. Each method sends a command, and dropping a guard sends a cancel.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use super::{
    catalog::build_catalog_request,
    command::{CallerPermit, Command, EventSink},
    max_hold::wait_for_max_hold,
    namespace::Namespace,
    output::LockStatus,
    request::{CallerId, LockEvent, LockRequest},
};
use crate::{
    admission::{BUDGET, MemoryClass, cost},
    model::{Lease, LeaseId, Owner, Reason, RequestError, limits},
    zookeeper::Store,
};

/// A cloneable handle to the lock task.
#[derive(Clone)]
pub struct Locks {
    commands: mpsc::UnboundedSender<Command>,
    admission: Arc<Semaphore>,
    next_caller_id: Arc<AtomicU64>,
    status: watch::Receiver<LockStatus>,
    unready_cause: watch::Receiver<Option<RequestError>>,
    store: Store,
    namespace: Arc<Namespace>,
}

impl Locks {
    pub(super) fn new(
        commands: mpsc::UnboundedSender<Command>,
        status: watch::Receiver<LockStatus>,
        unready_cause: watch::Receiver<Option<RequestError>>,
        store: Store,
        namespace: Arc<Namespace>,
    ) -> Self {
        let admission = Arc::new(Semaphore::new(limits::MAX_LOCK_CALLERS));
        Self { commands, admission, next_caller_id: Arc::default(), status, unready_cause, store, namespace }
    }

    /// Persistent znodes on the session that holds the locks.
    pub fn get_store(&self) -> Store {
        self.store.clone()
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Waits for a lease that the caller renews and releases. Dropping the future cancels the request.
    pub fn acquire(
        &self,
        request: LockRequest,
    ) -> Result<impl Future<Output = Result<Lease, RequestError>> + use<>, RequestError> {
        self.acquire_with_guard(request, None)
    }

    /// Like [`Self::acquire`]. `caller_guard` is dropped when the request fails or its lease ends.
    pub(super) fn acquire_with_guard(
        &self,
        request: LockRequest,
        caller_guard: Option<Box<dyn Send>>,
    ) -> Result<impl Future<Output = Result<Lease, RequestError>> + use<>, RequestError> {
        let (sender, receiver) = oneshot::channel();
        let permit = CallerPermit { _guard: caller_guard, ..self.admit_caller(&request)? };
        let guard = self.send_acquire(request, EventSink::Acquire(sender), Some(permit))?;
        Ok(receiver.map(|event| {
            guard.disarm();
            match event {
                Ok(LockEvent::Held(lease)) => Ok(lease),
                Ok(LockEvent::Ended(error)) => Err(error),
                _ => Err(RequestError::shutting_down()),
            }
        }))
    }

    pub async fn renew(&self, lease: LeaseId, ttl: Option<Duration>) -> Result<Lease, RequestError> {
        self.send_command(|response| Command::Renew { lease, ttl, response }).await?
    }

    /// Returns false if the lease had already ended.
    pub async fn release(&self, lease: LeaseId) -> Result<bool, RequestError> {
        self.send_command(|response| Command::Release { lease, response }).await
    }

    /// Requests a lease that is renewed until the [`Hold`] is dropped.
    pub fn hold(&self, request: LockRequest) -> Result<Hold, RequestError> {
        let permit = self.admit_caller(&request)?;
        self.hold_with_permit(request, permit)
    }

    /// Like [`Self::hold`], with a `permit` from an earlier [`Self::admit_caller`].
    pub(super) fn hold_with_permit(
        &self,
        request: LockRequest,
        permit: CallerPermit,
    ) -> Result<Hold, RequestError> {
        let (sender, events) = watch::channel(None);
        Ok(Hold { guard: self.send_acquire(request, EventSink::Hold(sender), Some(permit))?, events })
    }

    /// Like [`Self::hold`], for stock operations: many leases share the `events` channel, and each receives
    /// [`LockEvent::Contended`] when it blocks another contender. With a `parent`, the parent's locks stay
    /// held until the guard is dropped.
    pub fn hold_cached(
        &self,
        request: LockRequest,
        events: mpsc::UnboundedSender<(CallerId, LockEvent)>,
    ) -> Result<AcquireGuard, RequestError> {
        self.send_acquire(request, EventSink::Cached(events), None)
    }

    /// Like [`Self::hold_cached`], for a [catalog lease](super::catalog).
    pub fn hold_catalog(
        &self,
        owner: Owner,
        events: mpsc::UnboundedSender<(CallerId, LockEvent)>,
    ) -> Result<AcquireGuard, RequestError> {
        self.send_acquire(build_catalog_request(owner), EventSink::Catalog(events), None)
    }

    /// Rejects waiters, new requests and renewals. Returns when every lease has ended, and the lock nodes are
    /// deleted or ZooKeeper is unreachable. That takes at most the maximum ttl plus two seconds.
    pub async fn drain(&self) {
        _ = self.send_command(Command::Drain).await;
    }

    pub fn get_status(&self) -> LockStatus {
        *self.status.borrow()
    }

    /// Why locks can't be granted, as the error to give a caller. `None` while the lock task is ready.
    pub fn get_unready_cause(&self) -> Option<RequestError> {
        self.unready_cause.borrow().clone()
    }

    /// `permit` is `None` for the stock task: it bounds its own leases, and a write with a `lease_id` needs one
    /// even at the limit.
    fn send_acquire(
        &self,
        request: LockRequest,
        sink: EventSink,
        permit: Option<CallerPermit>,
    ) -> Result<AcquireGuard, RequestError> {
        let caller = CallerId(self.next_caller_id.fetch_add(1, Ordering::Relaxed));
        self.commands
            .send(Command::Acquire { caller, request, sink, permit })
            .map_err(|_| RequestError::shutting_down())?;
        Ok(AcquireGuard { caller, commands: Some(self.commands.clone()) })
    }

    pub(super) fn admit_caller(&self, request: &LockRequest) -> Result<CallerPermit, RequestError> {
        let _permit = self.admission.clone().try_acquire_owned().map_err(|_| {
            let limit = limits::MAX_LOCK_CALLERS;
            let message = format!("this sidecar is at its limit of {limit} waiters and leases; release some");
            RequestError::new(Reason::LimitReached, message).with("limit", limit)
        })?;
        let name_bytes: usize = request.names.iter().map(|name| cost::LOCK_NAME_BYTES + 2 * name.len()).sum();
        let _memory = BUDGET.reserve(MemoryClass::Interactive, cost::LOCK_CALLER_BYTES + name_bytes)?;
        Ok(CallerPermit { _permit, _memory, _guard: None })
    }

    async fn send_command<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, RequestError> {
        let (response, receiver) = oneshot::channel();
        _ = self.commands.send(command(response));
        receiver.await.map_err(|_| RequestError::shutting_down())
    }
}

/// A pending request or its lease. Dropping the guard cancels the request, or releases the lease.
pub struct AcquireGuard {
    caller: CallerId,
    commands: Option<mpsc::UnboundedSender<Command>>,
}

impl AcquireGuard {
    pub fn caller_id(&self) -> CallerId {
        self.caller
    }

    fn disarm(mut self) {
        self.commands = None;
    }

    fn send_final_command(&mut self, command: fn(CallerId) -> Command) {
        if let Some(commands) = self.commands.take() {
            _ = commands.send(command(self.caller));
        }
    }
}

impl Drop for AcquireGuard {
    fn drop(&mut self) {
        self.send_final_command(Command::Cancel);
    }
}

/// A lease that the engine renews. Dropping it releases the lease.
pub struct Hold {
    guard: AcquireGuard,
    events: watch::Receiver<Option<LockEvent>>,
}

impl Hold {
    /// Waits for the latest unread event. Returns `None` after `Ended`.
    pub async fn receive_event(&mut self) -> Option<LockEvent> {
        self.events.changed().await.ok()?;
        self.events.borrow_and_update().clone()
    }

    /// Revokes the lease `max_hold` after its grant, whether or not the caller reads its events.
    pub fn revoke_after(&self, max_hold: Duration) {
        let Some(commands) = self.guard.commands.clone() else { return };
        let (caller, events) = (self.guard.caller, self.events.clone());
        tokio::spawn(async move {
            if wait_for_max_hold(events, max_hold).await {
                let cause = format!("reached its max_hold of {}", humantime::format_duration(max_hold));
                _ = commands.send(Command::Revoke { caller, cause });
            }
        });
    }

    /// Lets the lease expire instead of releasing it, for an unresponsive caller that may still be running.
    pub fn abandon(&mut self) {
        self.guard.send_final_command(Command::Abandon);
    }
}
