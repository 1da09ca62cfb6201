//! The only module that uses the ZooKeeper client. It sends requests and reports their responses in order.

mod backoff;
mod connect;
mod diagnosis;
mod error;
mod multi_read;
mod observer;
mod protocol;
mod reads;
mod session;
mod store;
mod watches;
mod writes;

pub use backoff::Backoff;
pub use connect::{Connector, SettingsError};
pub use error::{ErrorKind, ZooKeeperError};
pub use multi_read::MultiReadSplitter;
pub use observer::Observer;
pub use protocol::{
    Effect, Event, Node, Query, ReadResult, Request, Response, WatchPriority, WriteError, WriteOp,
};
pub use session::{SessionMessage, maintain_session};
pub use store::{Store, StoreError};
pub use watches::{ChangeFuture, MAX_WATCHED_PATH_BYTES, POLL_INTERVAL};
