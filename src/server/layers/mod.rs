//! One tower layer to a file. Each is a function that wraps an inner service; `stack` sets their order.

pub mod admission;
pub mod authentication;
pub mod drain;
pub mod json_guard;
pub mod json_request;
pub mod json_response;
pub mod limits;
pub mod metrics;
pub mod status;
pub mod trace;
