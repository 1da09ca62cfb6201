//! A reference model of the stock rules: sequential, with one entry for each request.

mod changes;
mod state;
mod step;

pub use state::Model;
pub use step::{Lines, Outcome, Step};
