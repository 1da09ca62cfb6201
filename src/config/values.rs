//! Parsers and checks for the values of flags.

use std::{any::TypeId, path::PathBuf, time::Duration};

use bytesize::ByteSize;

use crate::model::limits::MIN_MEMORY_BYTES;

/// Parses `30s`, `1h 30m` or `0`. Units are case-insensitive, except that `M` is rejected as ambiguous.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("the unit M is ambiguous; use m for minutes, or d for days (30d for a month)".into());
    }
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|error| error.to_string())
}

/// Parses `--max-memory`: bytes, or a size such as `256Mi`, `256MiB` or `1G`.
pub(super) fn parse_memory_limit(text: &str) -> Result<usize, String> {
    let size: ByteSize =
        text.trim().parse().map_err(|_| "expected bytes, or a size such as 256Mi, 256MiB or 1G")?;
    let min_size = ByteSize(MIN_MEMORY_BYTES as u64);
    if size < min_size {
        return Err(format!("{size} is too small; the sidecar needs at least {min_size}"));
    }
    Ok(size.as_u64().try_into().unwrap_or(usize::MAX))
}

/// Validates a value that names a key, a lock or a path. An invisible character, such as the `\r` of a CRLF
/// environment file, would select a different key, lock or path than the one that the operator sees.
pub fn validate_name(text: &str) -> Result<&str, String> {
    match text.chars().find(|c| c.is_control()) {
        Some('\r') => {
            Err(format!("{text:?} contains a carriage return; check its source for CRLF line endings"))
        }
        Some(character) => Err(format!("{text:?} contains the control character {character:?}")),
        None if text.trim() != text => Err(format!("{text:?} has leading or trailing white space")),
        None => Ok(text),
    }
}

/// Applies [`validate_name`] to `flag` if its value is a file path.
pub(super) fn add_path_validation(flag: clap::Arg) -> clap::Arg {
    if flag.get_value_parser().type_id() != TypeId::of::<PathBuf>() {
        return flag;
    }
    flag.value_parser(clap::builder::TypedValueParser::try_map(
        clap::builder::PathBufValueParser::new(),
        |path| {
            validate_name(&path.to_string_lossy())?;
            Ok::<_, String>(path)
        },
    ))
}
