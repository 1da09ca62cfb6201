//! The test harness, which runs the real binary on real servers.
//!
//! ```ignore
//! let environment = TestEnvironment::new().await; // or TestEnvironment::with_redis()
//! let sidecar = environment.sidecar_builder().args(["--session-timeout", "2s"]).start().await;
//! let lease = sidecar.acquire("door").await;
//! assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
//! sidecar.release(&lease).await;
//! environment.wait_for_no_znodes().await;
//! ```
//!
//! Replicated servers and the fault proxy are in [`crate::servers`].

#![allow(dead_code, unused_imports)]

mod certificates;
mod environment;
mod errors;
mod launcher;
mod programs;
mod sidecar;
mod waiting;

pub use certificates::Certificates;
pub use environment::{TestEnvironment, list_znodes_under};
pub use errors::{ErrorResponse, assert_error, get_reason};
pub use lockusher::model::Reason;
pub use programs::{
    CommandOutput, Peer, build_java_command, build_lockusher_command, build_program_command, run, run_grpcurl,
};
pub use sidecar::{Sidecar, SidecarBuilder};
pub use waiting::{TEST_TIMEOUT, millis, seconds, to_duration, wait_for_value, wait_until, with_timeout};

pub use crate::servers::http_get;
