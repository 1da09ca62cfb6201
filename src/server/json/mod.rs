//! Parses a request in protobuf's JSON form.

mod diagnosis;
mod required;

use prost_reflect::{DynamicMessage, MessageDescriptor};

use crate::{admission::run_blocking, model::RequestError};

/// Transcoding a larger message takes long enough to delay other calls.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// Runs `transcode`, whose input has `input_bytes`, on another thread if that input is large.
pub async fn run_transcoding<T: Send + 'static>(
    input_bytes: usize,
    transcode: impl FnOnce() -> T + Send + 'static,
) -> T {
    if input_bytes > MAX_INLINE_BYTES { run_blocking(transcode).await } else { transcode() }
}

/// An empty `body` is an empty message.
pub fn parse_request(descriptor: &MessageDescriptor, body: &[u8]) -> Result<DynamicMessage, RequestError> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
    let mut parser = serde_json::Deserializer::from_slice(body);
    let message = DynamicMessage::deserialize(descriptor.clone(), &mut parser)
        .and_then(|message| parser.end().map(|()| message))
        .map_err(|error| diagnosis::describe_parse_error(descriptor, body, &error))?;
    required::check_required_fields(&message, body)?;
    Ok(message)
}
