//! The names, types and labels of the Prometheus metrics.

use std::collections::BTreeSet;

use serde_json::json;

use super::{assert_matches_golden_file, json::post_json, start_sidecar};
use crate::support::TestEnvironment;

#[tokio::test]
async fn metric_names_match_golden_file() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = start_sidecar(environment.sidecar_builder()).await;
    // A labeled series exists only after its first increment.
    assert_eq!(post_json(&sidecar, "LockService/Acquire", &json!({"name": ""})).await.0, 400);

    let (_, exposition) = sidecar.get_admin_page("/metrics").await;
    let lines = exposition.lines().filter_map(|line| match line.strip_prefix("# TYPE ") {
        Some(name_and_type) => Some(name_and_type.to_owned()),
        None if line.starts_with('#') => None,
        None => {
            let series = line.rsplit_once(' ')?.0;
            // Splitting at the quotes leaves each label value at an odd index.
            Some(String::from_iter(series.split('"').step_by(2)).replace('=', ""))
        }
    });
    assert_matches_golden_file("metrics.txt", BTreeSet::from_iter(lines));
}
