//! The client library: scoped locks, and stock calls with idempotent retries. It runs on Tokio.
//!
//! ```no_run
//! use lockusher::client::{Client, Error};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::from_env()?;
//!
//! // If the lease is lost, the closure's future is dropped before the lock can be granted again.
//! client.with_lock("door", async |lease| println!("fencing token {}", lease.fencing_token())).await?;
//!
//! client.set_stock("hat", 10).overwrite().await?;
//! match client.decr_stock("hat", 11).request_id("order-17").await {
//!     Ok(sale) => println!("{} left", sale.remaining()),
//!     Err(Error::InsufficientStock(info)) => println!("only {} left", info.details["remaining"]),
//!     Err(error) => return Err(error.into()),
//! }
//! # Ok(()) }
//! ```
//!
//! [`Connector`] connects the generated clients in [`crate::proto`] instead.

mod address;
mod call;
mod connector;
mod error;
mod guard;
mod inspection;
mod lease;
mod lock;
mod pages;
mod retry;
mod stock;

use std::time::Duration;

use self::guard::PendingReleases;
pub use self::{
    address::Address,
    call::Call,
    connector::{Bearer, ConnectError, Connection, Connector, Stream},
    error::{Error, ErrorInfo},
    guard::LockGuard,
    lease::Lease,
    lock::LockRequest,
    pages::Pages,
};

/// Compiles the snippets of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_MAX_ATTEMPTS: u32 = 6;

/// A client of one sidecar. Clones share its connection, which opens on the first call and reopens as needed.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Connection,
    timeout: Duration,
    max_attempts: u32,
    pending_releases: PendingReleases,
}

impl Client {
    /// Fails if a setting or a file of `connector` is invalid.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn new(connector: &Connector) -> Result<Self, ConnectError> {
        Ok(Self {
            connection: connector.connect_lazily()?,
            timeout: DEFAULT_TIMEOUT,
            max_attempts: DEFAULT_MAX_ATTEMPTS,
            pending_releases: PendingReleases::default(),
        })
    }

    /// [`Client::new`] with [`Connector::from_env`].
    pub fn from_env() -> Result<Self, ConnectError> {
        Self::new(&Connector::from_env()?)
    }

    /// Sets how long each attempt waits for a response, in addition to the call's `wait`. Default: 10 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the maximum number of attempts of a call. Default: 6. Every call makes at least one.
    #[must_use]
    pub fn with_max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }
}
