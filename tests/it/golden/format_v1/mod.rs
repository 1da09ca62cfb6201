//! The current binary opens data in format version 1.
//!
//! The fixtures `redis.txt` and `znodes.txt` were written by the binary of commit 1df6a57, and must never come
//! from a later one. To recreate them:
//!
//! ```sh
//! git worktree add ../lockusher-0.1.0 1df6a57 && (cd ../lockusher-0.1.0 && cargo build)
//! UPDATE_GOLDEN=$(realpath ../lockusher-0.1.0/target/debug/lockusher) \
//!     cargo test --test it golden::format_v1::write_fixtures -- --ignored
//! ```

mod locks;
mod redis_fixture;
mod stock;

use std::fs;

use super::{
    UPDATE_VARIABLE, get_data_path, get_external_binary, redis_data::write_sample_data, start_sidecar,
    znodes::create_sample_nodes,
};
use crate::support::TestEnvironment;

#[tokio::test]
#[ignore = "recreates the fixtures, and needs the binary of commit 1df6a57"]
async fn write_fixtures() {
    assert!(get_external_binary().is_some(), "set {UPDATE_VARIABLE} to the path of the 0.1.0 binary");
    let environment = TestEnvironment::with_redis().await;
    let sidecar = start_sidecar(environment.sidecar_builder().args(["--stock-log"])).await;
    write_sample_data(&sidecar, environment.redis()).await;
    fs::write(get_data_path("format_v1/redis.txt"), redis_fixture::dump_fixture(environment.redis()).await)
        .unwrap();

    let nodes = create_sample_nodes(&TestEnvironment::with_redis().await).await;
    let lines = nodes.iter().map(|node| format!("{}\t{}\n", node.path, node.data));
    fs::write(get_data_path("format_v1/znodes.txt"), String::from_iter(lines)).unwrap();
}
