//! The generated messages and clients of `lockusher.v1`, and its servers with the `server` feature.

#[cfg(feature = "server")]
pub(crate) mod codec;

tonic::include_proto!("lockusher.v1");
#[cfg(feature = "server")]
tonic::include_proto!("servers/lockusher.v1");

/// The encoded `FileDescriptorSet` of the package and its imports.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// [`DESCRIPTORS`], decoded on first use.
#[cfg(feature = "server")]
#[doc(hidden)]
pub static POOL: std::sync::LazyLock<prost_reflect::DescriptorPool> = std::sync::LazyLock::new(|| {
    prost_reflect::DescriptorPool::decode(DESCRIPTORS).expect("the build validated the protos")
});

/// Converts `duration` for a message field, saturating at the largest value that the field holds.
pub fn to_proto_duration(duration: std::time::Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}
