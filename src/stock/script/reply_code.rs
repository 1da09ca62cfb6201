//! The codes that start the batch script's reply to an operation.

/// The Lua writes a code as `ReplyCode.Name`, which [`inline_reply_codes`] replaces with its string value.
/// Each variant's comment lists the fields that follow the code. The values are stored in `batches:` keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
pub(super) enum ReplyCode {
    /// Whether it is a replay, the expiry time or 0, each item's `remaining`, and for a set the shortfall.
    #[strum(serialize = "done")]
    Applied,
    /// The `RefundOutcome`, and `remaining`.
    #[strum(serialize = "undone")]
    Undone,
    /// `remaining`, `reserved`, the buyer limit, the log's key, and the shortfall.
    #[strum(serialize = "item")]
    Item,
    /// The kind, state, update time, expiry time and buyer, then each item's id, quantity and refunded quantity.
    #[strum(serialize = "record")]
    Record,
    /// Whether it is a replay, the expiry time, the named item's `remaining`, then each item's id and `remaining`.
    #[strum(serialize = "updated")]
    Updated,
    /// The next page token, then each reservation's request id, quantity, buyer and expiry time.
    #[strum(serialize = "reservations")]
    Reservations,
    #[strum(serialize = "no record")]
    NoRecord,
    #[strum(serialize = "again")]
    Incomplete,
    /// The ids of all the cart's items.
    #[strum(serialize = "wider")]
    CartLocksRequired,

    /// For each item with too little stock, its index among the sorted lines and `remaining`.
    #[strum(serialize = "short")]
    InsufficientStock,
    /// `remaining`.
    #[strum(serialize = "exists")]
    StockExists,
    /// `remaining`.
    #[strum(serialize = "changed")]
    StockChanged,
    /// `reserved`.
    #[strum(serialize = "open reservations")]
    OpenReservations,
    /// The `RequestState`.
    #[strum(serialize = "cancelled")]
    SaleCancelled,
    /// The expected and the actual `RequestKind`.
    #[strum(serialize = "not a")]
    WrongKind,
    #[strum(serialize = "confirmed")]
    ReservationConfirmed,
    #[strum(serialize = "no reservation")]
    UnknownReservation,
    /// 1 if the request is an open reservation.
    #[strum(serialize = "no sale")]
    UnknownSale,
    /// The `update_id` or `refund_id` was used with other arguments.
    #[strum(serialize = "change id reused")]
    ChangeIdReused,
    /// The maximum number of partial refunds.
    #[strum(serialize = "refund limit")]
    RefundLimitReached,
    /// The log's key and its limit.
    #[strum(serialize = "log full")]
    LogFull,

    /// The item's id.
    #[strum(serialize = "unknown")]
    UnknownStock,
    /// The item's id.
    #[strum(serialize = "deleted")]
    CartItemDeleted,
    /// The item's id.
    #[strum(serialize = "rolled back")]
    RolledBack,
    /// The item's id.
    #[strum(serialize = "corrupt")]
    StockCorrupt,
    /// The item's id.
    #[strum(serialize = "overflow")]
    Overflow,
    /// The item's id, the reserved quantity, the quantity on hand, and the shortfall.
    #[strum(serialize = "shortfall")]
    Shortfall,
    /// The item's id, the requested quantity, and the quantity that can be confirmed or refunded.
    #[strum(serialize = "exceeded")]
    QuantityExceeded,
    /// The item's id and buyer limit.
    #[strum(serialize = "no buyer")]
    BuyerRequired,
    /// The item's id and buyer limit, and the buyer's count.
    #[strum(serialize = "buyer limit")]
    BuyerLimitReached,
    /// The item's id, then the record's `RequestKind` and quantity, and 1 if it is a cart's.
    #[strum(serialize = "reused")]
    RequestIdReused,
}

/// Replaces each `ReplyCode.Name` in `source` with a string literal. A Lua table of the codes would be
/// rebuilt on every call of the script.
pub(super) fn inline_reply_codes(source: &str) -> String {
    let mut chunks = source.split("ReplyCode.");
    let mut output = String::from_iter(chunks.next());
    for chunk in chunks {
        let (name, rest) = chunk.split_at(chunk.find(|c: char| !c.is_alphanumeric()).unwrap_or(chunk.len()));
        let code =
            <ReplyCode as strum::VariantArray>::VARIANTS.iter().find(|code| format!("{code:?}") == name);
        let code = code.unwrap_or_else(|| panic!("the Lua uses ReplyCode.{name}, which is not defined"));
        output.extend(["'", code.into(), "'", rest]);
    }
    output
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use strum::VariantArray;

    use super::{super::BATCH, *};
    use crate::proto::POOL;

    #[test]
    fn batch_script_uses_every_reply_code() {
        for code in ReplyCode::VARIANTS {
            assert!(BATCH.source.contains(&format!("'{}'", <&str>::from(code))), "{code:?}");
        }
    }

    #[test]
    fn lua_enum_numbers_match_proto() {
        let declarations =
            BATCH.source.lines().filter_map(|line| line.trim().strip_prefix("local ")?.split_once(" = "));
        let constants = BTreeMap::from_iter(
            declarations.flat_map(|(names, values)| names.split(", ").zip(values.split(", "))),
        );
        for (lua_prefix, enum_name, proto_prefix, expected_count) in [
            ("KIND_", "RequestKind", "REQUEST_", 6),
            ("STATE_", "RequestState", "REQUEST_", 6),
            ("OUTCOME_", "RefundOutcome", "REFUND_", 3),
            ("BASIS_", "StockBasis", "STOCK_", 1),
        ] {
            let descriptor = POOL.get_enum_by_name(&format!("lockusher.v1.{enum_name}")).unwrap();
            let values = Vec::from_iter(constants.iter().filter(|(name, _)| name.starts_with(lua_prefix)));
            assert_eq!(values.len(), expected_count, "{values:?}");
            for (name, number) in values {
                let value = descriptor.get_value_by_name(&format!("{proto_prefix}{name}"));
                assert_eq!(value.map(|value| value.number().to_string()).as_deref(), Some(*number), "{name}");
            }
        }
    }
}
