//! The codec of the generated servers: prost with small buffers and a limit on repeated-field entries.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{
    Message,
    encoding::{WireType, decode_key, skip_field},
};
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::model::{RequestError, limits::MAX_REQUEST_ENTRIES};

/// Fits a typical message, and grows on demand. tonic's default of 8 KiB would dominate a waiter's memory.
const INITIAL_BUFFER_BYTES: usize = 128;
/// A stream's ready messages are coalesced into one frame up to this size. This is tonic's default.
const YIELD_THRESHOLD_BYTES: usize = 32 << 10;

pub struct ServerCodec<Response, Request>(PhantomData<(Response, Request)>);

impl<Response, Request> Default for ServerCodec<Response, Request> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Response, Request> Codec for ServerCodec<Response, Request>
where
    Response: Message + 'static,
    Request: Message + Default + 'static,
{
    type Encode = Response;
    type Decode = Request;
    type Encoder = ProstEncoder<Response>;
    type Decoder = RequestDecoder<Request>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(INITIAL_BUFFER_BYTES, YIELD_THRESHOLD_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        RequestDecoder(PhantomData)
    }
}

/// Decodes every request, whether it arrived as protobuf, gzip or JSON.
pub struct RequestDecoder<Request>(PhantomData<Request>);

impl<Request: Message + Default> Decoder for RequestDecoder<Request> {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        // The buffer is contiguous, so its first chunk is the whole message.
        check_entry_count(buffer.chunk())?;
        let request = Request::decode(buffer)
            .map_err(|error| RequestError::invalid("request", format_args!("is malformed: {error}")))?;
        Ok(Some(request))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(INITIAL_BUFFER_BYTES, YIELD_THRESHOLD_BYTES)
    }
}

fn check_entry_count(message: &[u8]) -> Result<(), RequestError> {
    let limit = MAX_REQUEST_ENTRIES;
    if message.len() > limit && scan_fields(message).nth(limit).is_some() {
        let problem = format!("has more than {limit} entries in its repeated fields");
        return Err(RequestError::invalid("request", problem).with("limit", limit));
    }
    Ok(())
}

pub struct EncodedField<'a> {
    pub number: u32,
    pub is_length_delimited: bool,
    /// The declared length, or 0 for a field that is not length-delimited.
    pub length: usize,
    /// Shorter than `length` if the message is truncated.
    pub content: &'a [u8],
}

/// Yields each top-level field of `message`, which may be truncated.
pub fn scan_fields(mut message: &[u8]) -> impl Iterator<Item = EncodedField<'_>> {
    std::iter::from_fn(move || {
        let (number, wire_type) = decode_key(&mut message).ok()?;
        if wire_type != WireType::LengthDelimited {
            skip_field(wire_type, number, &mut message, Default::default()).ok()?;
            return Some(EncodedField { number, is_length_delimited: false, length: 0, content: &[] });
        }
        let length = prost::decode_length_delimiter(&mut message).ok()?;
        let content = message.split_off(..length.min(message.len()))?;
        Some(EncodedField { number, is_length_delimited: true, length, content })
    })
}
