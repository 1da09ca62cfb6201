//! Messages on stderr.

use std::io;

use crate::telemetry::escape_control_characters;

/// Writes `message` to stderr with the program name as its prefix, and with control characters escaped.
pub fn print_error(message: impl std::fmt::Display) {
    let lines = Vec::from_iter(message.to_string().lines().map(escape_control_characters));
    _ = io::Write::write_all(&mut io::stderr(), format!("lockusher: {}\n", lines.join("\n  ")).as_bytes());
}
