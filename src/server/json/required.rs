//! Fields that a JSON request must set explicitly.
//!
//! Protobuf reads a missing or null number as 0. Where 0 is valid and destroys data, an undefined variable in the
//! client must not pass for it.

use prost_reflect::{DynamicMessage, FieldDescriptor, ReflectMessage, Value};
use serde_json::Value as Json;

use crate::model::RequestError;

/// Pairs of a message name and a field name.
const REQUIRED_FIELDS: [(&str, &str); 2] = [
    // 0 empties the item.
    ("SetStockRequest", "quantity"),
    // 0 removes the limit and deletes the buyers' counts.
    ("SetBuyerLimitRequest", "limit"),
];

/// `message` is the result of parsing `body`.
pub fn check_required_fields(message: &DynamicMessage, body: &[u8]) -> Result<(), RequestError> {
    let mut zero_fields = Vec::new();
    collect_zero_fields(message, &mut Vec::new(), &mut zero_fields);
    if zero_fields.is_empty() {
        return Ok(());
    }
    // Only the JSON text distinguishes an explicit 0 from a missing field.
    let json: Json = serde_json::from_slice(body).unwrap_or_default();
    match zero_fields.iter().find(|path| path.iter().fold(&json, select_child).is_null()) {
        Some(path) => Err(RequestError::invalid(
            &format_path(path),
            "is missing or null; in JSON it must be explicit, even when it is 0",
        )),
        None => Ok(()),
    }
}

#[derive(Clone)]
enum PathSegment {
    Field(FieldDescriptor),
    Index(usize),
}

/// Adds the path of each required field that is 0 in `message` or in a nested message.
fn collect_zero_fields(
    message: &DynamicMessage,
    path: &mut Vec<PathSegment>,
    zero_fields: &mut Vec<Vec<PathSegment>>,
) {
    let descriptor = message.descriptor();
    for (_, field_name) in REQUIRED_FIELDS.iter().filter(|(name, _)| *name == descriptor.name()) {
        let field = descriptor.get_field_by_name(field_name).expect("a required field is in the protos");
        if !message.has_field(&field) {
            zero_fields.push([path.as_slice(), &[PathSegment::Field(field)]].concat());
        }
    }
    for (field, value) in message.fields() {
        path.push(PathSegment::Field(field));
        if let Value::Message(nested) = value {
            collect_zero_fields(nested, path, zero_fields);
        }
        let entries = value.as_list().unwrap_or_default().iter().filter_map(Value::as_message);
        for (index, entry) in entries.enumerate() {
            path.push(PathSegment::Index(index));
            collect_zero_fields(entry, path, zero_fields);
            path.pop();
        }
        path.pop();
    }
}

/// Returns null if `json` has no such child.
fn select_child<'a>(json: &'a Json, segment: &PathSegment) -> &'a Json {
    match segment {
        PathSegment::Field(field) => json.get(field.json_name()).unwrap_or(&json[field.name()]),
        PathSegment::Index(index) => &json[index],
    }
}

/// Returns a path such as `operations[1].set.quantity`.
fn format_path(path: &[PathSegment]) -> String {
    let segments = path.iter().map(|segment| match segment {
        PathSegment::Field(field) => format!(".{}", field.name()),
        PathSegment::Index(index) => format!("[{index}]"),
    });
    String::from_iter(segments).trim_prefix('.').into()
}
