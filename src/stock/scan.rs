//! Finds items by scanning for their counters, which includes those created with `redis-cli`.

use super::{
    keys::Keys,
    redis::{Node, RedisError},
};
use crate::model::limits::MAX_ID_BYTES;

/// Runs one `SCAN` for the ids that start with `id_prefix`. Returns the next cursor, 0 at the end, and the ids.
pub(super) async fn scan_stock_ids(
    node: &Node,
    keys: &Keys,
    id_prefix: &str,
    cursor: u64,
    count: usize,
) -> Result<(u64, Vec<String>), RedisError> {
    let mut pattern = String::new();
    for character in keys.prefix.chars().chain(id_prefix.chars()) {
        pattern.extend(r"*?[]\".contains(character).then_some('\\').into_iter().chain([character]));
    }
    pattern.push('*');
    let (next_cursor, counter_keys): (u64, Vec<Vec<u8>>) =
        node.query(redis::cmd("SCAN").arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(count)).await?;
    let stock_ids =
        counter_keys.iter().filter_map(|key| str::from_utf8(key).ok()?.strip_prefix(&keys.prefix));
    let stock_ids = stock_ids.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && !keys.is_reserved(id));
    Ok((next_cursor, stock_ids.map(String::from).collect()))
}
