//! Escapes item ids in CSV with apostrophes, so that a spreadsheet evaluates none and an import trims none.

use std::borrow::Cow;

/// A spreadsheet evaluates a cell that starts with one of these.
const FORMULA_PREFIXES: [char; 4] = ['=', '+', '-', '@'];

// Both tests skip the id's own apostrophes, so that an id that looks escaped is escaped again.
fn needs_prefix(id: &str) -> bool {
    id.trim_start_matches('\'').starts_with(|c: char| FORMULA_PREFIXES.contains(&c) || c.is_whitespace())
}

fn needs_enclosure(id: &str) -> bool {
    id.trim_end_matches('\'').ends_with(char::is_whitespace)
}

pub fn escape_id(id: &str) -> Cow<'_, str> {
    if needs_enclosure(id) {
        format!("'{id}'").into()
    } else if needs_prefix(id) {
        format!("'{id}").into()
    } else {
        id.into()
    }
}

/// Reverses [`escape_id`], and leaves any other apostrophe as it is.
pub fn unescape_id(cell: &str) -> &str {
    let enclosed = cell.strip_circumfix('\'', '\'').filter(|id| needs_enclosure(id));
    enclosed.or_else(|| cell.strip_prefix('\'').filter(|id| needs_prefix(id))).unwrap_or(cell)
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn escaped_id_survives_trimming_and_is_no_formula(id in "['= \ta@]{1,6}") {
            let cell = escape_id(&id);
            assert_eq!(unescape_id(cell.trim()), id);
            assert!(!cell.starts_with(FORMULA_PREFIXES));
        }
    }
}
