//! The limits that callers can reach, each with its reason. `docs/limits.md` lists them for users.

use std::time::Duration;

// Locks

/// Fits a URL or a file path, and keeps hundreds of the longest within one session's path bytes.
pub const MAX_LOCK_NAME_BYTES: usize = 512;
/// Fits any host or pod name.
pub const MAX_OWNER_BYTES: usize = 256;
/// The creates of one caller share a ZooKeeper request, which must stay far below 1 MiB.
pub const MAX_LOCKS_PER_LEASE: usize = 100;
/// Each holder of a semaphore is a child in every `getChildren` response for the lock.
pub const MAX_PERMITS: u32 = 10_000;
/// Waiters and leases together. `--max-memory` may allow fewer.
pub const MAX_LOCK_CALLERS: usize = 100_000;
/// Closing a session writes all its paths in one transaction, and one over 1 MiB can stop an ensemble.
pub const MAX_SESSION_PATH_BYTES: usize = 512 << 10;
/// The longest timed wait. `Hold` can wait for as long as its call lasts.
pub const MAX_WAIT: Duration = Duration::from_secs(24 * 60 * 60);
/// Applies when a unary request's `wait` is unset. The Rust client derives its timeouts from it.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(5);
/// `min_hold` and `max_hold`. Covers a monthly job.
pub const MAX_HOLD_DURATION: Duration = Duration::from_secs(31 * 24 * 60 * 60);
/// The `reason` of a `ForceRelease`, which is stored in the holder's znode. Holds a sentence and a URL.
pub const MAX_FORCE_RELEASE_REASON_BYTES: usize = 512;
/// Locks in a page of `ListLocks`, and waiters in a response of `InspectLock`.
pub const MAX_LOCK_PAGE_SIZE: usize = 1_000;
/// `WatchLock` streams, with the inspections and listings in progress. Each holds watches or `getChildren` results.
pub const MAX_INSPECTIONS: usize = 4_096;

// Stock calls

/// Lua's numbers are exact up to here. It bounds counters too.
pub const MAX_QUANTITY: i64 = (1 << 53) - 1;
/// An item's id, a request id or a buyer: fits any SKU, UUID or mail address.
pub const MAX_ID_BYTES: usize = 256;
/// A cart takes all its locks under one lease.
pub const MAX_CART_LINES: usize = MAX_LOCKS_PER_LEASE;
/// Ten times [`MAX_PIPELINE_LINES`].
pub const MAX_BATCH_OPERATIONS: usize = 10_000;
/// Covers a payment by bank transfer.
pub const MAX_RESERVATION_TTL: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// Items in a page of `ListStock`, roughly.
pub const MAX_STOCK_PAGE_SIZE: usize = 1_000;
/// A larger `BatchStock` is admitted and scheduled as bulk work.
pub const MAX_INTERACTIVE_BATCH_OPERATIONS: usize = 100;
/// Lines of the pending calls of one class. `--max-memory` may allow fewer.
pub const MAX_PENDING_LINES: usize = 100_000;

// Item locks

/// Leases that are cached between sales. Bounds the session's znodes.
pub const MAX_CACHED_LEASES: usize = 1_000;
/// Pending item-lock requests in each admission queue. Bounds the session's znodes.
pub const MAX_PENDING_LOCK_REQUESTS: usize = 500;

// Redis

/// Lines sent to one primary at a time: milliseconds of its time, and well within what Lua can unpack.
pub const MAX_PIPELINE_LINES: usize = 1_000;

// Connections and requests

/// Fits the maximum number of maximum-length names. It applies after decompression too.
pub const MAX_REQUEST_BYTES: usize = 256 << 10;
/// Replaces [`MAX_REQUEST_BYTES`] for `BatchStock`.
pub const MAX_BATCH_REQUEST_BYTES: usize = 2 << 20;
/// Entries in a request's repeated fields. An empty entry is two bytes on the wire and hundreds once decoded.
pub const MAX_REQUEST_ENTRIES: usize = 20_000;
/// The names and values of a request's headers. Twice the default limit of most gRPC servers.
pub const MAX_METADATA_BYTES: usize = 16 << 10;
/// HTTP/2's flow-control window for a connection. h2 closes a connection once its unread small frames, at 256
/// bytes each, fill half of the window, so this has capacity for a simultaneous request from every lock caller.
pub const CONNECTION_WINDOW_BYTES: u32 = 2 * 256 * MAX_LOCK_CALLERS as u32;
/// A lease id is 32 bytes, so far longer text belongs in another field.
pub const MAX_LEASE_ID_BYTES: usize = 256;
/// Python and Java clients drop a status whose trailers exceed 8 KiB, so a longer one is truncated.
pub const MAX_STATUS_BYTES: usize = 7_680;
/// Per listener. Leaves file descriptors for ZooKeeper and Redis.
pub const MAX_CONNECTIONS: usize = 10_000;
/// Short-lived connections for holders and health checks, beyond the limit. Further clients wait to be accepted.
pub const MAX_OVERFLOW_CONNECTIONS: usize = 256;

// Memory

/// The smallest `--max-memory`. It fits the idle process and one `BatchStock` of the maximum size.
pub const MIN_MEMORY_BYTES: usize = 64 << 20;
