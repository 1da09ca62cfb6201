//! The sidecar's listeners: gRPC and JSON on `--listen`, and health and metrics on `--admin-listen`.
//!
//! A call passes from `connection` through the tower layers of `stack` to `router`, and from there through a
//! generated tonic server to its handler in `lock` or `stock`. A new RPC needs only its proto entry and its
//! handler.

mod admin;
mod call;
mod call_memory;
mod connection;
mod connection_limit;
mod credentials;
mod fields;
mod framing;
mod health;
mod json;
mod layers;
mod listener;
mod lock;
mod method;
mod peer;
mod read_throttle;
mod request_shape;
mod router;
mod sidecar;
mod stack;
mod stock;
mod trailers;

pub use health::HEALTH_POLL_INTERVAL;
pub(crate) use json::parse_request as parse_json_request;
pub use sidecar::{BoundSidecar, FINAL_FLUSH_TIMEOUT, Sidecar};
