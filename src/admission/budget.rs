//! Divides `--max-memory` among classes of work.
//!
//! Each class has a guaranteed share, and borrows beyond it from a pool that all classes share. So no class, and
//! no mix of classes, can take the guaranteed share of another.

use std::sync::{Mutex, MutexGuard};

use bytesize::ByteSize;
use strum::{EnumCount, VariantArray};

use super::cost::BASELINE_BYTES;
use crate::model::{Reason, RequestError};

/// Memory belongs to the process, so there is one budget. It has no limit until [`MemoryBudget::set_limit`].
pub static BUDGET: MemoryBudget = MemoryBudget::new();

const SHARE_COUNT: usize = 32;
/// The shares that no class is guaranteed.
const POOL_SHARES: usize = 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum MemoryClass {
    /// Waiters, leases, single stock calls and small batches.
    Interactive,
    /// Large batches.
    Bulk,
    /// Listings, inspections and watches.
    Read,
    /// The sweeper's expiry of reservations.
    Expiry,
    Connection,
    /// Stock writes with a `lease_id` whose own class is full.
    LeaseWrite,
    /// Short-lived connections for holders, while [`Self::Connection`] is full.
    OverflowConnection,
    /// The same for probes and scrapes on the admin port.
    AdminConnection,
}

impl MemoryClass {
    /// Returns the guaranteed shares, and the maximum that the class may borrow from the pool.
    const fn get_shares(self) -> (usize, usize) {
        match self {
            Self::Interactive => (2, POOL_SHARES),
            Self::Bulk => (1, 16),
            Self::Read => (1, 12),
            Self::Expiry => (1, 1),
            Self::Connection => (1, 20),
            Self::LeaseWrite => (2, 0),
            Self::OverflowConnection | Self::AdminConnection => (1, 0),
        }
    }

    fn describe_work(self) -> &'static str {
        match self {
            Self::Interactive => "waiters, leases and stock calls",
            Self::Bulk => "large batches",
            Self::Read => "listings and watches",
            Self::Expiry => "expiring reservations",
            Self::Connection | Self::OverflowConnection | Self::AdminConnection => "connections",
            Self::LeaseWrite => "writes with a lease_id",
        }
    }
}

pub struct MemoryBudget(Mutex<Usage>);

struct Usage {
    max_memory_bytes: usize,
    share_bytes: usize,
    used_bytes: [usize; MemoryClass::COUNT],
    /// The sum of all classes' use beyond their guaranteed shares.
    borrowed_bytes: usize,
    is_pool_suspended: bool,
}

impl Usage {
    fn get_borrowed_bytes(&self, class: MemoryClass, used_bytes: usize) -> usize {
        used_bytes.saturating_sub(class.get_shares().0 * self.share_bytes)
    }

    fn has_capacity(&self, class: MemoryClass, added_bytes: usize) -> bool {
        let used_bytes = self.used_bytes[class as usize];
        let after = self.get_borrowed_bytes(class, used_bytes + added_bytes);
        after == 0
            || !self.is_pool_suspended
                && after <= class.get_shares().1 * self.share_bytes
                && self.borrowed_bytes - self.get_borrowed_bytes(class, used_bytes) + after
                    <= POOL_SHARES * self.share_bytes
    }

    fn update_class(&mut self, class: MemoryClass, removed_bytes: usize, added_bytes: usize) {
        let before = self.used_bytes[class as usize];
        let after = before - removed_bytes + added_bytes;
        self.used_bytes[class as usize] = after;
        self.borrowed_bytes -= self.get_borrowed_bytes(class, before);
        self.borrowed_bytes += self.get_borrowed_bytes(class, after);
    }
}

impl MemoryBudget {
    const fn new() -> Self {
        Self(Mutex::new(Usage {
            max_memory_bytes: usize::MAX,
            share_bytes: usize::MAX / SHARE_COUNT,
            used_bytes: [0; MemoryClass::COUNT],
            borrowed_bytes: 0,
            is_pool_suspended: false,
        }))
    }

    /// Must precede the first reservation. An eighth of the limit is left for the allocator's fragmentation.
    pub fn set_limit(&self, max_memory_bytes: usize) {
        let mut usage = self.lock_usage();
        usage.max_memory_bytes = max_memory_bytes;
        usage.share_bytes = (max_memory_bytes / 8 * 7).saturating_sub(BASELINE_BYTES) / SHARE_COUNT;
    }

    pub fn get_limit(&self) -> usize {
        self.lock_usage().max_memory_bytes
    }

    /// The most that `class` can use, while no other class borrows.
    pub fn get_class_limit(&self, class: MemoryClass) -> usize {
        let (guaranteed_shares, borrowed_shares) = class.get_shares();
        (guaranteed_shares + borrowed_shares) * self.lock_usage().share_bytes
    }

    pub fn get_used_bytes(&self, class: MemoryClass) -> usize {
        self.lock_usage().used_bytes[class as usize]
    }

    /// While the pool is suspended, each class is limited to its guaranteed share.
    pub(super) fn set_pool_suspended(&self, is_suspended: bool) {
        self.lock_usage().is_pool_suspended = is_suspended;
    }

    /// Returns a reservation of zero bytes.
    pub fn create_reservation(&'static self, class: MemoryClass) -> Reservation {
        Reservation { budget: self, class, byte_count: 0 }
    }

    pub fn reserve(
        &'static self,
        class: MemoryClass,
        byte_count: usize,
    ) -> Result<Reservation, RequestError> {
        let mut reservation = self.create_reservation(class);
        if reservation.try_resize(class, byte_count) {
            return Ok(reservation);
        }
        Err(self.build_limit_error(class, byte_count))
    }

    /// Records memory that is already allocated, even beyond the limit of `class`.
    pub fn force_reserve(&'static self, class: MemoryClass, byte_count: usize) -> Reservation {
        self.lock_usage().update_class(class, 0, byte_count);
        Reservation { budget: self, class, byte_count }
    }

    /// Returns the error for a call that could not reserve `byte_count` bytes.
    pub fn build_limit_error(&self, class: MemoryClass, byte_count: usize) -> RequestError {
        let (limit, class_limit, work) =
            (self.get_limit(), self.get_class_limit(class), class.describe_work());
        let [max_memory, needed, allowed] =
            [limit, byte_count, class_limit].map(|size| ByteSize(size as u64));
        let message = if byte_count > class_limit {
            format!(
                "the call needs {needed} of memory, and --max-memory ({max_memory}) allows {allowed} for {work}; \
                 make the call smaller, or raise --max-memory"
            )
        } else {
            format!("--max-memory ({max_memory}) has no capacity left for {work}; retry with backoff")
        };
        RequestError::new(Reason::LimitReached, message)
            .with("limit", limit)
            .with("class", <&str>::from(class))
    }

    fn lock_usage(&self) -> MutexGuard<'_, Usage> {
        self.0.lock().expect("a panic ends the process")
    }
}

/// Bytes of the budget, which are returned on drop.
pub struct Reservation {
    budget: &'static MemoryBudget,
    class: MemoryClass,
    byte_count: usize,
}

impl Reservation {
    pub fn get_class(&self) -> MemoryClass {
        self.class
    }

    pub fn get_byte_count(&self) -> usize {
        self.byte_count
    }

    /// Changes the class and the size. Returns false, and changes nothing, if `class` lacks the capacity.
    pub fn try_resize(&mut self, class: MemoryClass, byte_count: usize) -> bool {
        let mut usage = self.budget.lock_usage();
        usage.update_class(self.class, self.byte_count, 0);
        let is_shrinking = class == self.class && byte_count <= self.byte_count;
        let is_resized = is_shrinking || usage.has_capacity(class, byte_count);
        if is_resized {
            (self.class, self.byte_count) = (class, byte_count);
        }
        usage.update_class(self.class, 0, self.byte_count);
        is_resized
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.byte_count > 0 {
            self.budget.lock_usage().update_class(self.class, self.byte_count, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{MemoryClass::*, *};

    const LIMIT_BYTES: usize = 64 << 20;

    fn create_budget() -> &'static MemoryBudget {
        let budget = Box::leak(Box::new(MemoryBudget::new()));
        budget.set_limit(LIMIT_BYTES);
        budget
    }

    fn fill_class(budget: &'static MemoryBudget, class: MemoryClass) -> Vec<Reservation> {
        std::iter::from_fn(|| budget.reserve(class, 64 << 10).ok()).collect()
    }

    #[test]
    fn every_class_keeps_its_share_when_all_others_are_full() {
        let budget = create_budget();
        for &class in MemoryClass::VARIANTS {
            let others = MemoryClass::VARIANTS.iter().filter(|&&other| other != class);
            let _others = Vec::from_iter(others.map(|&other| fill_class(budget, other)));
            let _own = fill_class(budget, class);
            assert_eq!(budget.get_used_bytes(class), class.get_shares().0 << 20, "{class:?}");
            let total_bytes: usize = budget.lock_usage().used_bytes.iter().sum();
            assert_eq!(total_bytes + BASELINE_BYTES + LIMIT_BYTES / 8, LIMIT_BYTES);
        }
        assert_eq!(budget.lock_usage().borrowed_bytes, 0);
    }

    #[test]
    fn failed_resize_keeps_reservation_and_suspended_pool_lends_nothing() {
        let budget = create_budget();
        let mut reservation = budget.reserve(Interactive, 5 << 20).unwrap();
        assert!(!reservation.try_resize(Bulk, 18 << 20));
        assert_eq!([Interactive, Bulk].map(|class| budget.get_used_bytes(class)), [5 << 20, 0]);
        budget.set_pool_suspended(true);
        assert!(budget.reserve(Interactive, 1).is_err() && budget.reserve(Bulk, 1 << 20).is_ok());
        assert!(reservation.try_resize(Interactive, 4 << 20));
    }
}
