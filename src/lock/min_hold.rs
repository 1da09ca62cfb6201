//! `min_hold`, built on an ordinary reentrant lease.

use std::time::Duration;

use tokio::time::sleep_until;

use super::{
    command::CallerPermit,
    handle::Locks,
    request::{LockEvent, LockRequest},
};
use crate::model::{Lease, LeaseId, RequestError};

/// Keeps a lock for a minimum time through a reentrant lease, which is independent of how its parent ends.
pub struct MinHold {
    locks: Locks,
    request: LockRequest,
    duration: Duration,
    /// For the reentrant lease. Reserved on arrival, so that no limit rejects a request after its grant.
    permit: CallerPermit,
}

impl MinHold {
    /// Returns `None` if `duration` is unset or zero. Boxed, so that a waiter without one stays small.
    pub fn new(
        locks: &Locks,
        request: &LockRequest,
        duration: Option<Duration>,
    ) -> Result<Option<Box<Self>>, RequestError> {
        let Some(duration) = duration.filter(|duration| !duration.is_zero()) else { return Ok(None) };
        let permit = locks.admit_caller(request)?;
        Ok(Some(Box::new(Self { locks: locks.clone(), request: request.clone(), duration, permit })))
    }

    /// Call this before the caller receives `lease`. On an error, `lease` is released.
    pub async fn start(self: Box<Self>, lease: &Lease) -> Result<(), RequestError> {
        let locks = self.locks.clone();
        let result = self.reenter_lease(lease).await;
        if result.is_err() {
            _ = locks.release(lease.id).await;
        }
        result
    }

    async fn reenter_lease(self, parent: &Lease) -> Result<(), RequestError> {
        let request = LockRequest { parent: Some(parent.id), ttl: None, ..self.request };
        let mut hold = self.locks.hold_with_permit(request, self.permit)?;
        let id: LeaseId = match hold.receive_event().await {
            Some(LockEvent::Held(lease) | LockEvent::AtRisk(lease)) => lease.id,
            Some(LockEvent::Ended(error)) => return Err(error),
            _ => return Err(RequestError::shutting_down()),
        };
        let (locks, ends_at) = (self.locks, parent.issued_at + self.duration);
        tokio::spawn(async move {
            tokio::select! {
                () = sleep_until(ends_at.into()) => {}
                () = async { while hold.receive_event().await.is_some() {} } => {}
            }
            // No caller works under this lease, so it need not last for its `ttl` after a revocation.
            _ = locks.release(id).await;
        });
        Ok(())
    }
}
