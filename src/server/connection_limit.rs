//! Admits connections. At the limit, a few short-lived overflow connections let holders renew and release.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    admission::{BUDGET, MemoryClass, Reservation, cost},
    model::limits::{MAX_CONNECTIONS, MAX_OVERFLOW_CONNECTIONS},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The connections of one listener.
pub struct ConnectionLimit {
    regular: Arc<Semaphore>,
    overflow: Arc<Semaphore>,
    overflow_class: MemoryClass,
}

pub struct ConnectionPermit {
    reservation: Reservation,
    _permit: OwnedSemaphorePermit,
}

impl ConnectionLimit {
    pub fn for_api() -> Self {
        Self::new(MemoryClass::OverflowConnection)
    }

    /// The overflow class differs, so that a flood of API connections can't delay a liveness probe.
    pub fn for_admin() -> Self {
        Self::new(MemoryClass::AdminConnection)
    }

    fn new(overflow_class: MemoryClass) -> Self {
        Self {
            overflow_class,
            regular: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            overflow: Arc::new(Semaphore::new(MAX_OVERFLOW_CONNECTIONS)),
        }
    }

    pub async fn wait_for_permit(&self, is_tls: bool) -> ConnectionPermit {
        let byte_count = cost::CONNECTION_BYTES + if is_tls { cost::TLS_BYTES } else { 0 };
        let try_admit = |permits: &Arc<Semaphore>, class| {
            let _permit = permits.clone().try_acquire_owned().ok()?;
            Some(ConnectionPermit { reservation: BUDGET.reserve(class, byte_count).ok()?, _permit })
        };
        loop {
            let permit = try_admit(&self.regular, MemoryClass::Connection)
                .or_else(|| try_admit(&self.overflow, self.overflow_class));
            match permit {
                Some(permit) => return permit,
                None => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }
}

impl ConnectionPermit {
    pub fn is_overflow(&self) -> bool {
        self.reservation.get_class() != MemoryClass::Connection
    }
}
