//! Encodes a script's arguments as MessagePack, which Lua decodes in one call.

use rmp::encode;

use crate::{
    proto::StockBasis,
    stock::operation::{Action, Operation, Precondition, sort_lines},
};

const INFALLIBLE: &str = "writing to a Vec cannot fail";

#[derive(Default)]
pub struct Packer(pub Vec<u8>);

impl Packer {
    pub fn write_str(&mut self, value: &str) -> &mut Self {
        encode::write_str(&mut self.0, value).expect(INFALLIBLE);
        self
    }

    pub fn write_int(&mut self, value: impl Into<i64>) -> &mut Self {
        encode::write_sint(&mut self.0, value.into()).expect(INFALLIBLE);
        self
    }

    pub fn write_bool(&mut self, value: bool) -> &mut Self {
        encode::write_bool(&mut self.0, value).expect(INFALLIBLE);
        self
    }

    pub fn write_array_len(&mut self, length: usize) -> &mut Self {
        encode::write_array_len(&mut self.0, length as u32).expect(INFALLIBLE);
        self
    }

    /// Encodes the `operation_fields` of `arguments.lua`.
    pub fn pack_operations<'a>(operations: impl ExactSizeIterator<Item = &'a Operation>) -> Vec<u8> {
        let mut packer = Self(Vec::with_capacity(96 * operations.len()));
        packer.write_array_len(5 * operations.len());
        for operation in operations {
            let line = &operation.lines[0];
            packer.write_str((&operation.action).into()).write_str(&line.stock_id);
            packer.write_str(&operation.request_id).write_int(line.quantity).write_options(operation);
        }
        packer.0
    }

    /// Writes a map of the operation's options, or `false` if it has none.
    fn write_options(&mut self, operation: &Operation) {
        let Operation { action, lines, buyer, .. } = operation;
        let parameter = match *action {
            Action::Reserve { ttl_ms } | Action::Update { ttl_ms: Some(ttl_ms) } => Some(("ttl", ttl_ms)),
            Action::Set(Precondition::Equals(expected), _) => Some(("expected", expected)),
            Action::Set(Precondition::None, _) => Some(("overwrite", 1)),
            Action::ListReservations { after_expiry_ms } => Some(("after_expiry", after_expiry_ms)),
            _ => None,
        };
        let basis = match *action {
            Action::Set(_, basis) if basis != StockBasis::Unspecified => Some(("basis", basis as i64)),
            _ => None,
        };
        let (change_id, reason) =
            operation.details.as_ref().map_or(("", ""), |details| (&details.change_id, &details.reason));
        let integers = [parameter, basis].into_iter().flatten();
        let strings = [("buyer", buyer.as_str()), ("change_id", change_id), ("reason", reason)];
        let strings = strings.into_iter().filter(|(_, text)| !text.is_empty());
        let lists =
            [("lines", if lines.len() > 1 { &lines[..] } else { &[] }), ("items", operation.get_items())];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        let option_count = integers.clone().count() + strings.clone().count() + lists.clone().count();
        if option_count == 0 {
            self.write_bool(false);
            return;
        }
        encode::write_map_len(&mut self.0, option_count as u32).expect(INFALLIBLE);
        for (name, value) in integers {
            self.write_str(name).write_int(value);
        }
        for (name, text) in strings {
            self.write_str(name).write_str(text);
        }
        for (name, list) in lists {
            self.write_str(name).write_array_len(2 * list.len());
            for (_, line) in sort_lines(list) {
                self.write_str(&line.stock_id).write_int(line.quantity);
            }
        }
    }
}
