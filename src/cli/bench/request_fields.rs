//! Field values that the stock workloads share.

/// Exceeds the maximum run duration, because an expiring reservation would change a counter untracked.
pub(super) const RESERVATION_TTL: prost_types::Duration =
    prost_types::Duration { seconds: 3 * 24 * 60 * 60, nanos: 0 };

/// Generates a random UUID, the typical form of a request id.
pub fn generate_request_id() -> String {
    let uuid = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
    uuid.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).to_owned()
}
