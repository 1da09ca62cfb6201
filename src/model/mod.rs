//! The types that all modules share: names, leases, limits and errors.

mod error;
mod lease;
pub mod limits;
mod name;
pub mod recipe;
pub mod status;
mod template;
mod znode;

pub use error::{Reason, RequestError};
pub use lease::{Lease, LeaseId, Mode};
pub use name::{LockName, Owner, check_text};
pub use template::Template;
pub use znode::is_znode_char;
