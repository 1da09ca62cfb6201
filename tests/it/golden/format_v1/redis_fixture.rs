//! Dumps and loads `redis.txt`.
//!
//! The first line is the Unix time of the dump, in milliseconds. Each other line is a Redis command with
//! percent-encoded arguments. Loading shifts the timestamps, and keeps every other byte.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use crate::{
    golden::redis_data::{MIN_TIMESTAMP_MS, StoredValue, read_all_keys},
    servers::Redis,
};

const ESCAPED_BYTES: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
/// The MessagePack marker of a `uint 64`, the encoding of every timestamp.
const UINT64_MARKER: u8 = 0xcf;

async fn get_redis_time_ms(redis: &Redis) -> u64 {
    let (seconds, microseconds): (u64, u64) = redis.query(&["TIME"]).await.unwrap();
    seconds * 1000 + microseconds / 1000
}

pub async fn dump_fixture(redis: &Redis) -> String {
    let encode = |bytes: &[u8]| percent_encode(bytes, ESCAPED_BYTES).to_string();
    let mut lines = vec![get_redis_time_ms(redis).await.to_string()];
    for (key, value) in read_all_keys(redis).await {
        match value {
            StoredValue::String(bytes) => lines.push(format!("SET {key} {}", encode(&bytes))),
            StoredValue::Hash(fields) => {
                lines.extend(
                    fields.iter().map(|(field, bytes)| format!("HSET {key} {field} {}", encode(bytes))),
                );
            }
            StoredValue::SortedSet(members) => {
                lines.extend(members.iter().map(|(member, score)| format!("ZADD {key} {score} {member}")));
            }
            StoredValue::Stream(entries) => {
                lines.extend(
                    entries.iter().map(|(id, fields)| format!("XADD {key} {id} {}", fields.join(" "))),
                );
            }
        }
    }
    lines.join("\n") + "\n"
}

/// Loads the fixture as if it had been written `age` ago.
pub async fn load_fixture(redis: &Redis, age: Duration) {
    let (dump_time_ms, commands) = include_str!("redis.txt").split_once('\n').unwrap();
    let dump_time_ms: u64 = dump_time_ms.parse().unwrap();
    let shifted_dump_time_ms = get_redis_time_ms(redis).await - u64::try_from(age.as_millis()).unwrap();
    let shift_time = |time_ms: u64| time_ms + shifted_dump_time_ms - dump_time_ms;

    let mut pipeline = redis::pipe();
    for line in commands.lines() {
        let name = line.split(' ').next().unwrap();
        pipeline.cmd(name);
        for (index, argument) in line.split(' ').enumerate().skip(1) {
            pipeline.arg(match (name, index) {
                // A score, or a stream entry id of the form `<milliseconds>-<sequence>`.
                ("ZADD" | "XADD", 2) => {
                    let (time_ms, suffix) = argument.split_at(argument.find('-').unwrap_or(argument.len()));
                    format!("{}{suffix}", shift_time(time_ms.parse().unwrap())).into_bytes()
                }
                _ => shift_packed_timestamps(percent_decode_str(argument).collect(), shift_time),
            });
        }
    }
    pipeline.exec_async(&mut redis.connect().await.unwrap()).await.unwrap();
}

fn shift_packed_timestamps(mut bytes: Vec<u8>, shift_time: impl Fn(u64) -> u64) -> Vec<u8> {
    let mut index = 0;
    while let Some([marker, payload @ ..]) = bytes[index..].first_chunk_mut::<9>() {
        let value = u64::from_be_bytes(*payload);
        if *marker == UINT64_MARKER && (MIN_TIMESTAMP_MS..10 * MIN_TIMESTAMP_MS).contains(&value) {
            *payload = shift_time(value).to_be_bytes();
            index += payload.len();
        }
        index += 1;
    }
    bytes
}
