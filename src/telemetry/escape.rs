//! Makes untrusted text safe for logs and terminals.

/// Escapes the characters that could forge a log line or start a terminal control sequence. Printable text in any
/// script is unchanged.
pub fn escape_control_characters(text: &str) -> String {
    // `escape_debug` would escape these too.
    const UNESCAPED: [char; 3] = ['"', '\'', '\\'];
    let escape_segment = |segment: &str| {
        let body = segment.trim_end_matches(UNESCAPED);
        format!("{}{}", body.escape_debug(), &segment[body.len()..])
    };
    text.split_inclusive(UNESCAPED).map(escape_segment).collect()
}
