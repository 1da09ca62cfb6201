//! The messages that handles send to the lock task.

use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};

use super::request::{CallerId, LockEvent, LockRequest, Renewal};
use crate::{
    admission::Reservation,
    model::{Lease, LeaseId, RequestError},
};

pub enum Command {
    Acquire { caller: CallerId, request: LockRequest, sink: EventSink, permit: Option<CallerPermit> },
    Cancel(CallerId),
    Abandon(CallerId),
    Revoke { caller: CallerId, cause: String },
    Renew { lease: LeaseId, ttl: Option<Duration>, response: oneshot::Sender<Result<Lease, RequestError>> },
    Release { lease: LeaseId, response: oneshot::Sender<bool> },
    Drain(oneshot::Sender<()>),
}

/// The channel for a caller's events.
pub enum EventSink {
    Acquire(oneshot::Sender<LockEvent>),
    /// Keeps only the latest event, so that a caller that stops reading uses no further memory.
    Hold(watch::Sender<Option<LockEvent>>),
    /// Shared by many cached leases.
    Cached(mpsc::UnboundedSender<(CallerId, LockEvent)>),
    Catalog(mpsc::UnboundedSender<(CallerId, LockEvent)>),
}

impl EventSink {
    pub fn get_renewal(&self) -> Renewal {
        match self {
            Self::Acquire(_) => Renewal::ByCaller,
            Self::Hold(_) => Renewal::ByEngine,
            Self::Cached(_) => Renewal::Cached,
            Self::Catalog(_) => Renewal::Catalog,
        }
    }

    /// Returns the sink if it takes further events. A send error is ignored: the receiver was dropped with
    /// its guard, so a [`Command::Cancel`] follows.
    pub fn send_event(self, caller: CallerId, event: LockEvent) -> Option<Self> {
        let is_last = matches!(event, LockEvent::Ended(_));
        let is_sent = match self {
            Self::Acquire(sender) => {
                _ = sender.send(event);
                return None;
            }
            Self::Hold(ref sender) => sender.send(Some(event)).is_ok(),
            Self::Cached(ref sender) | Self::Catalog(ref sender) => sender.send((caller, event)).is_ok(),
        };
        (is_sent && !is_last).then_some(self)
    }
}

/// The capacity that a caller uses until the lock task removes it.
pub struct CallerPermit {
    pub(super) _permit: OwnedSemaphorePermit,
    pub(super) _memory: Reservation,
    pub(super) _guard: Option<Box<dyn Send>>,
}
