//! The stock commands that the checkout guide does not run.

use std::fs;

use super::{client, commands::run_table_command};
use crate::support::*;

#[tokio::test]
async fn cart_reservation_and_item_commands_print_their_results() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    for (command, expected) in [
        ("set hat 9", "hat 9 no"),
        ("set a=b 9", "a=b 9 no"),
        ("limit hat 3", "hat 9 3"),
        ("take hat 1 --item a=b=2 --buyer ann", "a=b 7 no"),
        ("reserve hat 2 --buyer ann --request-id r", "hat 6 no r 2"),
        ("cancel hat r", "hat 8 restored"),
        ("refund hat r", "hat 8 already refunded"),
        ("lookup hat other", "hat 0 0 - not found - -"),
        ("delete hat", "hat yes"),
        ("delete hat", "hat no"),
    ] {
        let lines =
            run_table_command(&sidecar, &Vec::from_iter(["stock"].into_iter().chain(command.split(' '))))
                .await;
        assert!(lines[1].starts_with(expected), "{command}: {lines:?}");
    }
    let error =
        run(client(&sidecar, &["stock", "refund", "a=b", "r", "--item", "a=b=1"])).await.expect_failure();
    assert!(error.contains("refund_id"), "{error}");
}

#[tokio::test]
async fn batch_command_fails_if_any_operation_fails() {
    let environment = TestEnvironment::with_redis().await;
    let (sidecar, file) = (environment.start_sidecar().await, tempfile::NamedTempFile::new().unwrap());
    let run_batch = async |operation: &str| {
        fs::write(&file, format!(r#"{{"operations": [{operation}]}}"#)).unwrap();
        run(client(&sidecar, &["stock", "batch", file.path().to_str().unwrap()])).await
    };
    assert!(
        run_batch(r#"{"set": {"stock_id": "hat"}}"#).await.expect_failure().contains("quantity is missing")
    );
    run_batch(r#"{"set": {"stock_id": "hat", "quantity": 3}}"#).await.expect_success();
    let write_off = r#"{"adjust": {"stock_id": "hat", "delta": -2}}"#;
    assert!(run_batch(write_off).await.expect_success().contains(r#""remaining":"1""#));
    let output = run_batch(write_off).await;
    assert!(!output.status.success() && output.stdout.contains("INSUFFICIENT_STOCK"), "{output:?}");
}
