//! `lockusher stock import` and `lockusher stock export`.

use std::fs;

use super::client;
use crate::support::*;

async fn import_file(sidecar: &Sidecar, content: impl AsRef<[u8]>, flags: &[&str]) -> CommandOutput {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    run(client(sidecar, &[&["stock", "import", file.path().to_str().unwrap()], flags].concat())).await
}

async fn run_stock_command(sidecar: &Sidecar, args: &[&str]) -> String {
    run(client(sidecar, &[&["stock"], args].concat())).await.expect_success()
}

#[tokio::test]
async fn second_run_writes_only_failed_rows_and_keeps_sales() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    run_stock_command(&sidecar, &["set", "cap", "4"]).await;
    run_stock_command(&sidecar, &["reserve", "cap", "1"]).await;
    let file = "stock_id,quantity\nhat,10\ncap,8\n";
    let error = import_file(&sidecar, file, &["--overwrite"]).await.expect_failure();
    assert!(error.contains("row 3: ") && error.contains("--basis"), "{error}");
    run_stock_command(&sidecar, &["take", "hat", "3"]).await;

    let flags = ["--overwrite", "--basis", "on-hand"];
    for expected in
        ["1 written, 0 unchanged, 1 already imported", "0 written, 0 unchanged, 2 already imported"]
    {
        assert!(import_file(&sidecar, file, &flags).await.expect_success().starts_with(expected));
        assert_eq!(run_stock_command(&sidecar, &["export"]).await, "stock_id,quantity\ncap,7\nhat,7\n");
    }
    import_file(&sidecar, file, &[&flags[..], &["--import-id", "tuesday"]].concat()).await.expect_success();
    let export = run_stock_command(&sidecar, &["export", "--basis", "on-hand"]).await;
    assert_eq!(export, "stock_id,quantity\ncap,8\nhat,10\n");
}

#[tokio::test]
async fn dry_run_and_invalid_file_write_nothing() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    run_stock_command(&sidecar, &["set", "cap", "4"]).await;
    let file = "stock_id,quantity\nhat,10\ncap,8\n";
    let plan = import_file(&sidecar, file, &["--dry-run", "--overwrite"]).await.expect_success();
    let words = Vec::from_iter(plan.split_whitespace()).join(" ");
    assert!(words.starts_with("ITEM CURRENT NEW hat - 10 cap 4 8 Dry run: 2 to write"), "{plan}");
    assert!(import_file(&sidecar, file, &["--dry-run"]).await.expect_failure().contains("--overwrite"));

    let error =
        import_file(&sidecar, format!("{file}pen,\nhat,1\n"), &["--overwrite"]).await.expect_failure();
    assert!(
        error.contains("row 4: quantity is blank") && error.contains("row 5: stock_id \"hat\""),
        "{error}"
    );
    let error = import_file(&sidecar, b"stock_id,quantity\ncaf\xe9,1\n", &[]).await.expect_failure();
    assert!(error.contains("line 2") && error.contains("UTF-8"), "{error}");
    assert_eq!(run_stock_command(&sidecar, &["export"]).await, "stock_id,quantity\ncap,4\n");
}

#[tokio::test]
async fn export_imports_unchanged_and_has_no_formula() {
    let environment = TestEnvironment::with_redis().await;
    let source = environment.start_sidecar().await;
    let target = environment.sidecar_builder().flag("--stock-key-prefix", "copy:").start().await;
    for id in ["=1+1", "'=1+1", "-5", "007", " padded ", "a,\"b\";c\nd", "'90s", "帽"] {
        run_stock_command(&source, &["set", "--", id, "3"]).await;
    }
    let rows = String::from_iter((0..2500).map(|index| format!("{index};item-{index}\r\n")));
    import_file(&source, format!("\u{feff}Quantity;Stock_ID\r\n{rows}"), &[]).await.expect_success();

    let export = run_stock_command(&source, &["export"]).await;
    assert!(export.contains("\n'=1+1,3\n") && !export.contains("\n="));
    assert!(
        import_file(&source, &export, &[]).await.expect_success().starts_with("0 written, 2508 unchanged")
    );
    assert!(import_file(&target, &export, &[]).await.expect_success().starts_with("2508 written"));
    assert_eq!(run_stock_command(&target, &["list"]).await, run_stock_command(&source, &["list"]).await);
}

#[tokio::test]
async fn second_run_keeps_sales_of_unchanged_rows() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    run_stock_command(&sidecar, &["set", "hat", "10"]).await;
    run_stock_command(&sidecar, &["set", "cap", "4"]).await;
    let file = "stock_id,quantity\nhat,10\ncap,5\n";
    assert!(import_file(&sidecar, file, &[]).await.expect_failure().contains("1 of 2 rows"));
    run_stock_command(&sidecar, &["take", "hat", "3"]).await;

    for (flags, expected) in [
        (&["--overwrite"][..], "1 written, 0 unchanged, 1 already imported"),
        (&[], "0 written, 0 unchanged, 2 already imported"),
        (&["--dry-run"], "Dry run: 0 to write, 0 unchanged, 2 already imported"),
    ] {
        let summary = import_file(&sidecar, file, flags).await.expect_success();
        assert!(summary.starts_with(expected), "{summary}");
        assert_eq!(run_stock_command(&sidecar, &["export"]).await, "stock_id,quantity\ncap,5\nhat,7\n");
    }
}

#[tokio::test]
async fn shortfall_survives_export_and_dry_run_shows_its_removal() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    run_stock_command(&sidecar, &["set", "hat", "5"]).await;
    run_stock_command(&sidecar, &["reserve", "hat", "5"]).await;
    run_stock_command(&sidecar, &["set", "hat", "3", "--overwrite", "--basis", "on-hand"]).await;
    let error = run(client(&sidecar, &["stock", "export"])).await.expect_failure();
    assert!(error.contains("\"hat\"") && error.contains("--basis on-hand"), "{error}");

    let file = "stock_id,quantity\nhat,0\n";
    assert!(import_file(&sidecar, file, &[]).await.expect_failure().contains("shortfall of 2"));
    let flags = ["--dry-run", "--overwrite", "--basis", "available"];
    let plan = import_file(&sidecar, file, &flags).await.expect_success();
    assert!(
        Vec::from_iter(plan.split_whitespace()).join(" ").contains("hat -2 0 Dry run: 1 to write"),
        "{plan}"
    );

    let export = run_stock_command(&sidecar, &["export", "--basis", "on-hand"]).await;
    for (flags, expected) in [
        (&["--basis", "on-hand"][..], "0 written, 1 unchanged"),
        (&["--basis", "on-hand", "--overwrite"], "0 written, 0 unchanged, 1 already imported"),
    ] {
        assert!(import_file(&sidecar, &export, flags).await.expect_success().starts_with(expected));
        assert!(run_stock_command(&sidecar, &["get", "hat"]).await.contains("Shortfall: 2 "));
    }
}
