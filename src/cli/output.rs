//! Table and JSON output. Both escape the control characters in names and owners.

use std::{
    io::{self, Write},
    time::Duration,
};

use prost_reflect::DynamicMessage;
use tabwriter::TabWriter;

use crate::{proto::POOL, telemetry::escape_control_characters};

/// Unlike `print!`, it does not panic on a closed pipe.
pub fn print_text(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

pub fn print_table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout().lock());
    writeln!(table, "{}", header.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.map(|cell| escape_control_characters(&cell)).join("\t"))?;
    }
    table.flush()
}

/// Prints a message on one line, in the same form as a JSON response.
pub fn print_message<M: prost::Message>(message: &M) -> anyhow::Result<()> {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
    let descriptor = POOL.get_message_by_name(&format!("lockusher.v1.{name}"));
    let mut dynamic = DynamicMessage::new(descriptor.expect("prost keeps the protos' names"));
    dynamic.transcode_from(message)?;
    Ok(print_text(&(format_json(&dynamic) + "\n"))?)
}

pub fn format_json(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).expect("every response has a JSON form");
    // serde_json escapes only the control characters below U+0020.
    text.chars().map(|c| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

/// Returns text such as `250ms` or `2m 5s`.
pub fn format_age(age: Option<prost_types::Duration>) -> String {
    let age = age.and_then(|age| Duration::try_from(age).ok()).unwrap_or_default();
    match age.as_secs() {
        0 => format!("{}ms", age.as_millis()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
