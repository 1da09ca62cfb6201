//! Client-supplied strings, validated once on construction.

use std::{fmt, ops::Deref, sync::Arc};

use super::{error::RequestError, limits};

/// Checks that `text`, the value of `field`, has 1 to `max_bytes` bytes.
pub fn check_text(field: &str, text: &str, max_bytes: usize) -> Result<(), RequestError> {
    match text.len() {
        0 => Err(RequestError::invalid(field, format_args!("is empty; give 1 to {max_bytes} bytes of text"))),
        length if length > max_bytes => Err(RequestError::invalid(
            field,
            format_args!("is {length} bytes long; the limit is {max_bytes}"),
        )
        .with("limit", max_bytes)),
        _ => Ok(()),
    }
}

/// Defines a cheaply cloned string that is never empty and never over its limit.
macro_rules! bounded_text {
    ($(#[$doc:meta])* $name:ident, $field:literal, $max_bytes:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn new(text: &str) -> Result<Self, RequestError> {
                check_text($field, text, $max_bytes).map(|()| Self(text.into()))
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

bounded_text!(
    /// A lock's name. Any two names are independent locks.
    LockName,
    "name",
    limits::MAX_LOCK_NAME_BYTES
);
bounded_text!(
    /// A human-readable label of a holder.
    Owner,
    "owner",
    limits::MAX_OWNER_BYTES
);
