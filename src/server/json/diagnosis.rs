//! Finds the invalid field of a JSON request that failed to parse, and describes the expected value.

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Value, json};

use crate::model::RequestError;

/// Bounds the client's text in an error message.
const MAX_QUOTED_CHARS: usize = 200;

/// The message of `error` is only a fallback: it names no field, and may quote a lease id.
pub fn describe_parse_error(
    message: &MessageDescriptor,
    body: &[u8],
    error: &serde_json::Error,
) -> RequestError {
    match serde_json::from_slice(body) {
        Err(error) => RequestError::invalid("request", format_args!("is not JSON: {error}")),
        Ok(value @ Value::Object(_)) => find_invalid_field(message, &value, "").unwrap_or_else(|| {
            RequestError::invalid("request", format_args!("is malformed: {}", quote_text(&error.to_string())))
        }),
        Ok(_) => RequestError::invalid("request", "must be a JSON object"),
    }
}

fn find_invalid_field(
    message: &MessageDescriptor,
    object: &Value,
    path_prefix: &str,
) -> Option<RequestError> {
    object.as_object()?.iter().find_map(|(key, value)| {
        let path = format!("{path_prefix}{}", quote_text(key));
        let Some(field) = message.get_field_by_json_name(key).or_else(|| message.get_field_by_name(key))
        else {
            let field_names =
                Vec::from_iter(message.fields().map(|field| field.name().to_owned())).join(", ");
            let problem = format!("is not a field of {}, which has {field_names}", message.name());
            return Some(RequestError::invalid(&path, problem));
        };
        DynamicMessage::deserialize(message.clone(), json!({ key: value })).err()?;
        let nested_error = match (field.kind(), value) {
            // A well-known type, such as Duration, is not an object in JSON.
            (Kind::Message(nested), _) if nested.package_name() != message.package_name() => None,
            (Kind::Message(nested), Value::Array(entries)) if field.is_list() => (0..)
                .zip(entries)
                .find_map(|(index, entry)| find_invalid_field(&nested, entry, &format!("{path}[{index}]."))),
            (Kind::Message(nested), _) if !field.is_list() => {
                find_invalid_field(&nested, value, &format!("{path}."))
            }
            _ => None,
        };
        nested_error.or_else(|| {
            Some(RequestError::invalid(&path, format_args!("must be {}", describe_expected_value(&field))))
        })
    })
}

fn describe_expected_value(field: &FieldDescriptor) -> String {
    let element = match field.kind() {
        Kind::String | Kind::Bytes => "a string in quotes".into(),
        Kind::Bool => "true or false".into(),
        Kind::Int32 => "a 32-bit integer".into(),
        Kind::Enum(enumeration) => {
            Vec::from_iter(enumeration.values().skip(1).map(|value| format!("{:?}", value.name())))
                .join(" or ")
        }
        Kind::Message(nested) if nested.full_name() == "google.protobuf.Duration" => {
            r#"seconds in a string, such as "5s" or "0.25s""#.into()
        }
        Kind::Message(_) => "an object".into(),
        _ => "a 64-bit integer".into(),
    };
    if field.is_list() { format!("an array in which each entry is {element}") } else { element }
}

fn quote_text(text: &str) -> String {
    text.chars().take(MAX_QUOTED_CHARS).collect::<String>().escape_debug().collect()
}
