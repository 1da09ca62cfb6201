//! The resident bytes that each unit of work is charged: a measured or computed cost, rounded up.
//!
//! Measured on x86-64: a waiting sale takes 4.8 kB, a waiting `Acquire` 4.3 kB, a `WatchLock` stream 4.8 kB, an
//! operation in a batch 0.8 kB, and an HTTP/2 connection 21 kB before its buffers fill.

/// Code, the lock nodes and cached leases of one session, reads in progress, and requests that have been read
/// from a socket but not yet admitted. Other limits bound each of these.
pub const BASELINE_BYTES: usize = 24 << 20;

/// An HTTP connection's buffers and task.
pub const CONNECTION_BYTES: usize = 40 << 10;
/// What TLS adds to a connection: a buffer for one record.
pub const TLS_BYTES: usize = 16 << 10;
/// A call's HTTP/2 stream, task and codec.
pub const CALL_BYTES: usize = 4_096;
/// Copies of a request: as received, in tonic's buffer, decoded, and quoted in its response.
pub const BYTES_PER_REQUEST_BYTE: usize = 4;
/// Copies of a large response: a buffer that has grown by doubling, and a stream's previous message.
pub const BYTES_PER_RESPONSE_BYTE: usize = 3;
/// A JSON object, once parsed.
pub const JSON_OBJECT_BYTES: usize = 1_280;
/// An element of a JSON array, once parsed.
pub const JSON_ELEMENT_BYTES: usize = 128;

/// A waiter or a lease in the lock task.
pub const LOCK_CALLER_BYTES: usize = 1_536;
/// Each of a caller's locks, in addition to two copies of its name.
pub const LOCK_NAME_BYTES: usize = 128;
/// The task and the ZooKeeper watches that all `WatchLock` streams of one lock share.
pub const WATCHED_LOCK_BYTES: usize = 8 << 10;
/// A holder of a watched lock, in addition to two copies of its owner.
pub const WATCHED_HOLDER_BYTES: usize = 512;

/// A stock operation, from its decoding to its result.
pub const STOCK_OPERATION_BYTES: usize = 1_152;
/// A line of a cart, with its part of the result.
pub const CART_LINE_BYTES: usize = 256;
/// An expiry operation and its task.
pub const EXPIRY_BYTES: usize = 2_560;
