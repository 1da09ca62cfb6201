//! The names of Redis keys, and their cluster slots. `script/keys.lua` has the rest.

use std::sync::LazyLock;

use crate::{model::RequestError, proto::StockLine};

pub const SLOTS: u16 = 16_384;
/// The prefix of every lockusher key except the counters.
const INTERNAL_KEY_PREFIX: &str = "lockusher.v1:";

/// For each slot, the smallest number that hashes to it.
static HASH_TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![0; SLOTS.into()];
    // 0..=109_757 is the shortest range that covers every slot.
    for tag in (0..=109_757_u32).rev() {
        tags[usize::from(compute_slot(tag.to_string().as_bytes()))] = tag;
    }
    tags
});

fn compute_slot(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        rest.iter().position(|&byte| byte == b'}').filter(|&length| length > 0).map(|length| &rest[..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOTS
}

pub struct Keys {
    pub prefix: String,
    /// If false, every key is in slot 0.
    pub is_cluster: bool,
}

impl Keys {
    /// The prefix of the internal keys in `slot`.
    pub fn get_internal_prefix(&self, slot: u16) -> String {
        if self.is_cluster {
            format!("{INTERNAL_KEY_PREFIX}{{{}}}:", HASH_TAGS[usize::from(slot)])
        } else {
            INTERNAL_KEY_PREFIX.into()
        }
    }

    /// Whether this item's counter key would start with the internal key prefix.
    pub fn is_reserved(&self, stock_id: &str) -> bool {
        self.prefix
            .bytes()
            .chain(stock_id.bytes())
            .take(INTERNAL_KEY_PREFIX.len())
            .eq(INTERNAL_KEY_PREFIX.bytes())
    }

    pub fn get_item_slot(&self, stock_id: &str) -> u16 {
        if self.is_cluster { compute_slot([&*self.prefix, stock_id].concat().as_bytes()) } else { 0 }
    }

    /// A possible counter key in `slot`. `None` if the prefix has a hash tag of another slot.
    pub fn find_counter_key(&self, slot: u16) -> Option<String> {
        let stock_id =
            if self.is_cluster { format!("{{{}}}", HASH_TAGS[usize::from(slot)]) } else { "0".into() };
        (self.get_item_slot(&stock_id) == slot).then(|| format!("{}{stock_id}", self.prefix))
    }

    /// Returns the slot of the items in `lines`, or an error if their slots differ.
    pub fn find_common_slot(&self, lines: &[StockLine]) -> Result<u16, RequestError> {
        if lines.iter().any(|line| self.is_reserved(&line.stock_id)) {
            return Err(RequestError::invalid(
                "stock_id",
                format_args!("gives a key under {INTERNAL_KEY_PREFIX}, which is reserved"),
            ));
        }
        let slot = |line: &StockLine| self.get_item_slot(&line.stock_id);
        let first = slot(&lines[0]);
        match lines[1..].iter().find(|line| slot(line) != first) {
            None => Ok(first),
            Some(other) => Err(RequestError::invalid(
                "items",
                format_args!(
                    "{:?} and {:?} lie in different slots of Redis Cluster; give the items of a cart the same \
                     hash tag, as in \"{{shop1}}shirt\" and \"{{shop1}}socks\"",
                    lines[0].stock_id, other.stock_id
                ),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn internal_keys_hash_to_their_items_slot() {
        let keys = Keys { prefix: String::new(), is_cluster: true };
        assert!(
            (0..SLOTS)
                .all(|slot| compute_slot(format!("{}item:{{x}}", keys.get_internal_prefix(slot)).as_bytes())
                    == slot)
        );
        assert_eq!(compute_slot(b"123456789"), 0x31c3);
        assert_eq!(compute_slot(b"a{{b}}c"), compute_slot(b"{b"));
        assert_ne!(compute_slot(b"a{}{b}"), compute_slot(b"b"));
    }
}
