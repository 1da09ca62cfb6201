//! ZooKeeper's rule for the characters of a path.

/// Whether a ZooKeeper server accepts this character in a path.
pub fn is_znode_char(c: char) -> bool {
    matches!(c, ' '..='~' | '\u{a0}'..='\u{d7ff}' | '\u{f900}'..='\u{ffef}')
}
