//! `lockusher bench` against real sidecars.

use clap::ValueEnum;
use lockusher::cli::bench::{report::Report, workload::Workload};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    servers::Port,
    support::{
        CommandOutput, Peer, TestEnvironment, build_lockusher_command, run, wait_for_value, wait_until,
    },
};

fn build_bench_command(address: &str, args: &str) -> std::process::Command {
    build_lockusher_command(
        ["bench", "--address", address, "--warmup", "0"].into_iter().chain(args.split_whitespace()),
    )
}

async fn run_bench(address: &str, args: &str) -> CommandOutput {
    run(build_bench_command(address, args)).await
}

/// Asserts that a short run completes at least one step, with no failure or violation.
async fn assert_run_passes(address: &str, args: &str) {
    let report = run_bench(address, &format!("{args} --callers 4 --duration 100ms --json")).await;
    assert!(report.status.success(), "{args}: {}", report.stderr);
    let report: Report = serde_json::from_str(&report.stdout).unwrap();
    assert_eq!((report.callers, report.outcome.failures, report.outcome.violation), (4, 0, None), "{args}");
    assert!(report.p50_ms > 0.0, "{args}: no step completed");
}

/// Lists the counter keys of benchmark runs, without their request records.
async fn list_counter_keys(environment: &TestEnvironment) -> Vec<String> {
    environment.redis().query(&["KEYS", "stock:*bench-*"]).await.unwrap()
}

async fn wait_for_sale(environment: &TestEnvironment) -> String {
    wait_for_value("a sale", async || {
        let key = list_counter_keys(environment).await.pop()?;
        let remaining: i64 = environment.redis().query(&["GET", &key]).await.ok()?;
        (remaining < lockusher::cli::bench::expected_stock::INITIAL_STOCK).then_some(key)
    })
    .await
}

async fn assert_cleaned_up(environment: &TestEnvironment) {
    assert_eq!(environment.redis().query::<Vec<String>>(&["KEYS", "*bench-*"]).await.unwrap(), [""; 0]);
    // Only the run's own znodes count: checkpoints and catalog leases outlive a run.
    wait_until("the run's znodes to be deleted", async || {
        !environment.list_znodes().await.iter().any(|path| path.contains("bench-"))
    })
    .await;
}

#[tokio::test]
async fn every_workload_passes_on_two_sidecars_and_cleans_up() {
    let environment = TestEnvironment::with_redis().await;
    let (first, second) = tokio::join!(environment.start_sidecar(), environment.start_sidecar());
    environment.redis().query::<()>(&["SET", "stock:0", "5"]).await.unwrap();
    for workload in Workload::value_variants() {
        assert_run_passes(&first.address, &format!("{workload} --also {}", second.address)).await;
    }
    assert_cleaned_up(&environment).await;
    assert_eq!(environment.redis().query::<i64>(&["GET", "stock:0"]).await.unwrap(), 5);
}

#[tokio::test]
async fn workloads_pass_with_all_protocols_unix_socket_and_all_name_styles() {
    let environment = TestEnvironment::with_redis().await;
    let directory = tempfile::tempdir().unwrap();
    let socket = format!("unix:{}/socket", directory.path().display());
    let sidecar = environment.sidecar_builder().flag("--listen", socket).start().await;
    for args in [
        "sale --protocol json --names unicode --items 20",
        "sold-out --protocol JSON",
        "cart --size 100 --names long",
        "sale --protocol tonic --items 20 --zipf 1",
        "sold-out --protocol tonic",
        "lock --protocol tonic",
        "lock --protocol json --names long --items each",
        "several --names unicode --items new",
    ] {
        assert_run_passes(&sidecar.address, args).await;
    }
    let table = run_bench(&sidecar.address, "--duration 100ms").await.expect_success();
    assert!(table.lines().any(|line| line.split_whitespace().eq(["check", "passed"])), "{table}");
    assert_cleaned_up(&environment).await;
}

#[tokio::test]
async fn check_fails_for_sidecars_with_different_roots() {
    let (first_environment, second_environment) =
        tokio::join!(TestEnvironment::new(), TestEnvironment::new());
    let (first, second) = tokio::join!(first_environment.start_sidecar(), second_environment.start_sidecar());
    let output = run_bench(&first.address, &format!("lock --duration 50s --also {}", second.address)).await;
    assert!(output.stdout.contains("FAILED"), "{}", output.stdout);
    assert!(output.expect_failure().contains("the check failed"));
}

#[tokio::test]
async fn interrupted_run_verifies_stock_and_cleans_up() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    for tampered in [false, true] {
        let mut running =
            Peer::spawn(build_bench_command(&sidecar.address, "sale --callers 4 --duration 1h --json"));
        let key = wait_for_sale(&environment).await;
        if tampered {
            environment.redis().query::<()>(&["INCR", &key]).await.unwrap();
        }
        kill(Pid::from_raw(running.child.id().unwrap().cast_signed()), Signal::SIGINT).unwrap();
        let report: Report = serde_json::from_str(&running.read_line().await).unwrap();
        assert_eq!(
            report.outcome.violation.is_some_and(|violation| violation.contains("is inconsistent")),
            tampered
        );
        assert_eq!(running.wait_for_exit().await.success(), !tampered);
        assert_cleaned_up(&environment).await;
    }
}

#[tokio::test]
async fn startup_error_names_its_cause() {
    let port = Port::reserve().unwrap();
    for (args, expected) in [
        ("lock", "Start one with `lockusher dev`"),
        ("lock --token-file /no/such/file", "can't use --token-file"),
        ("lock --size 3", "takes no --size"),
        ("lock --duration 0", "more than 0"),
        ("lock --items 0", "a number from 1"),
        ("sale --items new", "can't be `new`"),
        ("sale --items 99999999999", "lower --items"),
        ("cart --items 2", "at least --size"),
        ("renew --items 1", "must be `each`"),
        ("hold --protocol json", "is a stream"),
        ("watch --protocol tonic", "is a stream"),
        ("sale --zipf 1", "--zipf requires --items"),
        ("sale --items 5 --zipf NaN", "a number from 0 to 10"),
    ] {
        let stderr = run_bench(&port.address().to_string(), args).await.expect_failure();
        assert!(stderr.contains(expected), "{args}: {stderr}");
    }
}
