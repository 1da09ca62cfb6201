//! Counts the work in an encoded stock request, so that a call is admitted or rejected before it is decoded.

use crate::proto::codec::scan_fields;

/// The numbers of a request's fields, where it has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FieldNumbers {
    lease_id: Option<u32>,
    items: Option<u32>,
}

/// The RPCs that are one operation each, in the order of `StockOperation`'s field numbers, with the numbers of
/// each request's `lease_id` and `items`.
const OPERATIONS: [(&str, Option<u32>, Option<u32>); 14] = [
    ("DecrStock", Some(5), Some(7)),
    ("IncrStock", Some(5), None),
    ("SetStock", Some(5), None),
    ("GetStock", None, None),
    ("RefundStock", Some(4), Some(5)),
    ("ReserveStock", Some(5), Some(7)),
    ("ConfirmReservation", Some(4), Some(5)),
    ("CancelReservation", Some(4), None),
    ("SetBuyerLimit", Some(4), None),
    ("LookupRequest", None, None),
    ("DeleteStock", Some(3), None),
    ("UpdateReservation", Some(4), Some(5)),
    ("AdjustStock", Some(5), None),
    ("ListReservations", None, None),
];

fn get_field_numbers(operation_index: usize) -> FieldNumbers {
    OPERATIONS.get(operation_index).map_or_default(|&(_, lease_id, items)| FieldNumbers { lease_id, items })
}

/// How the calls of a method are admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MethodKind {
    /// `Renew` and `Release`, which the cost of their lease covers.
    LeaseControl,
    /// A listing, an inspection or a watch.
    Read,
    StockOperation(FieldNumbers),
    StockBatch,
    Other,
}

impl MethodKind {
    pub fn from_method_name(name: &str) -> Self {
        match name {
            "Renew" | "Release" => Self::LeaseControl,
            "ListLocks" | "InspectLock" | "WatchLock" | "ListStock" => Self::Read,
            "BatchStock" => Self::StockBatch,
            _ => (OPERATIONS.iter().position(|operation| operation.0 == name))
                .map_or(Self::Other, |index| Self::StockOperation(get_field_numbers(index))),
        }
    }

    pub fn accepts_lease_id(self) -> bool {
        matches!(self, Self::StockBatch | Self::StockOperation(FieldNumbers { lease_id: Some(_), .. }))
    }
}

#[derive(Default)]
pub struct RequestShape {
    pub operation_count: usize,
    pub cart_line_count: usize,
    lease_write_count: usize,
    other_write_count: usize,
}

impl RequestShape {
    /// `message` may be truncated or malformed.
    pub fn scan(kind: MethodKind, message: &[u8]) -> Self {
        let mut shape = Self::default();
        match kind {
            MethodKind::StockOperation(numbers) => {
                shape.operation_count = 1;
                shape.scan_operation(numbers, message);
            }
            MethodKind::StockBatch => {
                for entry in scan_fields(message) {
                    shape.operation_count += 1;
                    for operation in scan_fields(entry.content) {
                        let numbers = get_field_numbers(operation.number as usize - 1);
                        // A truncated operation may end before its `lease_id`.
                        if operation.content.len() == operation.length {
                            shape.scan_operation(numbers, operation.content);
                        }
                    }
                }
            }
            _ => {}
        }
        shape
    }

    /// Whether the request has writes, and each has a `lease_id`.
    pub fn is_lease_write(&self) -> bool {
        self.lease_write_count > 0 && self.other_write_count == 0
    }

    fn scan_operation(&mut self, numbers: FieldNumbers, message: &[u8]) {
        let mut has_lease_id = false;
        for field in scan_fields(message).filter(|field| field.is_length_delimited) {
            self.cart_line_count += usize::from(Some(field.number) == numbers.items);
            has_lease_id |= Some(field.number) == numbers.lease_id && field.length > 0;
        }
        self.lease_write_count += usize::from(has_lease_id);
        self.other_write_count += usize::from(numbers.lease_id.is_some() && !has_lease_id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::POOL;

    #[test]
    fn field_numbers_match_descriptors() {
        let operation = POOL.get_message_by_name("lockusher.v1.StockOperation").unwrap();
        assert_eq!(operation.fields().len(), OPERATIONS.len());
        for field in operation.fields() {
            let (method_name, lease_id, items) = OPERATIONS[field.number() as usize - 1];
            let request = field.kind().as_message().unwrap().clone();
            let get_number = |name| request.get_field_by_name(name).map(|field| field.number());
            assert_eq!(request.name(), format!("{method_name}Request"));
            assert_eq!(get_number("lease_id"), lease_id);
            assert_eq!(get_number("items"), items);
        }
    }
}
