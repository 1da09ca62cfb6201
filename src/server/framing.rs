//! The prefix of a gRPC message, for the layers that inspect or replace a request before tonic decodes it.

use bytes::{BufMut, Bytes};

/// A compression flag and a big-endian length.
pub const PREFIX_BYTES: usize = 5;

pub struct Prefix {
    pub is_compressed: bool,
    pub message_length: usize,
}

/// Splits `body` after its first prefix. Returns `None` if the prefix is incomplete.
pub fn split_prefix(body: &[u8]) -> Option<(Prefix, &[u8])> {
    let (&[flag, ref length @ ..], rest) = body.split_first_chunk::<PREFIX_BYTES>()?;
    Some((Prefix { is_compressed: flag != 0, message_length: u32::from_be_bytes(*length) as usize }, rest))
}

/// Returns a gRPC body that holds `message` uncompressed.
pub fn add_prefix(message: &[u8]) -> Bytes {
    let mut body = Vec::with_capacity(PREFIX_BYTES + message.len());
    body.put_u8(0);
    body.put_u32(message.len().try_into().expect("the request size limit is far below 4 GiB"));
    body.put_slice(message);
    body.into()
}
