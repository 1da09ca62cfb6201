//! Sequential access to the values of an array reply.

use std::vec;

use redis::Value;

/// Each method consumes one value, and returns `None` if it is missing or has another type.
pub(super) struct ReplyFields(vec::IntoIter<Value>);

impl ReplyFields {
    pub fn new(values: Vec<Value>) -> Self {
        Self(values.into_iter())
    }

    pub fn read_integer(&mut self) -> Option<i64> {
        match self.0.next()? {
            Value::Int(integer) => Some(integer),
            _ => None,
        }
    }

    pub fn read_string(&mut self) -> Option<String> {
        match self.0.next()? {
            Value::BulkString(bytes) => String::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// Reads the number of a proto enum value.
    pub fn read_enum(&mut self) -> Option<i32> {
        self.read_integer()?.try_into().ok()
    }

    /// Reads Unix milliseconds. 0 means unset.
    pub fn read_timestamp(&mut self) -> Option<prost_types::Timestamp> {
        let millis = self.read_integer().filter(|&millis| millis > 0)?;
        Some(prost_types::Timestamp { seconds: millis / 1000, nanos: (millis % 1000) as i32 * 1_000_000 })
    }
}
