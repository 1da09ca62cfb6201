//! The one-page examples. Each sells a book, then prints steps under the lock "report".

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
    sync::LazyLock,
};

use futures_util::future::join_all;
use lockusher::proto::ForceReleaseRequest;
use tokio::process::Child;

use super::programs::{EXAMPLES_DIRECTORY, build_examples, run_to_success};
use crate::{
    servers::{Fault, Proxy, Sandbox},
    support::{Sidecar, TestEnvironment, build_program_command, wait_for_value, wait_until, with_timeout},
};

const LANGUAGES: [&str; 5] = ["python", "node", "go", "java", "rust"];
/// The examples that implement errors and leases themselves, without a library.
const STUB_LANGUAGES: [&str; 2] = ["go", "java"];
const UNLIMITED_STEPS: usize = 1_000_000;

/// `cargo test` builds examples only when it runs every target.
static RUST_EXAMPLE: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = build_program_command(env!("CARGO"));
    cargo.args(["build", "--locked", "--example", "rust", "--message-format", "json"]);
    let messages = run_to_success(cargo);
    let mut messages = messages.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    messages.find(|message| message["target"]["name"] == "rust").unwrap()["executable"]
        .as_str()
        .unwrap()
        .into()
});

fn build_example_command(language: &str) -> Command {
    let (program, args): (PathBuf, _) = match language {
        "python" => ("python3".into(), vec![format!("{EXAMPLES_DIRECTORY}/python/example.py")]),
        "node" => ("node".into(), vec![format!("{EXAMPLES_DIRECTORY}/node/example.js")]),
        "go" => (format!("{EXAMPLES_DIRECTORY}/go/out/example").into(), vec![]),
        "java" => ("java".into(), vec![format!("@{EXAMPLES_DIRECTORY}/java/out/options"), "Example".into()]),
        _ => (RUST_EXAMPLE.clone(), vec![]),
    };
    let mut example = build_program_command(program);
    example.args(args).env("PYTHONPATH", format!("{EXAMPLES_DIRECTORY}/python/out"));
    example
}

/// A file that several processes append to, so that its lines are in chronological order.
struct SharedLog {
    sandbox: Sandbox,
    path: PathBuf,
}

impl SharedLog {
    fn new() -> Self {
        let sandbox = Sandbox::new("log").unwrap();
        Self { path: sandbox.write("log", "").unwrap(), sandbox }
    }

    fn open(&self) -> File {
        File::options().append(true).open(&self.path).unwrap()
    }

    fn start(&self, language: &str, address: &str, args: &[usize]) -> Child {
        let mut example = build_example_command(language);
        example.args(args.iter().map(usize::to_string)).env("LOCKUSHER_ADDRESS", address);
        self.sandbox.add_to_process_group(&mut example).stdout(self.open()).stderr(Stdio::piped());
        tokio::process::Command::from(example).spawn().unwrap()
    }

    fn read_text(&self) -> String {
        fs::read_to_string(&self.path).unwrap()
    }

    /// The token of each step so far.
    fn read_tokens(&self) -> Vec<i64> {
        self.read_text().lines().filter_map(|line| line.split_once(" with token ")?.1.parse().ok()).collect()
    }
}

/// Waits for the example to exit. Returns its stderr as the error if it failed.
async fn wait_for_exit(example: Child) -> Result<(), String> {
    let output = with_timeout("the example to end", example.wait_with_output()).await.unwrap();
    output.status.success().ok_or_else(|| String::from_utf8(output.stderr).unwrap())
}

async fn start_environment_with_ten_books() -> TestEnvironment {
    build_examples();
    LazyLock::force(&RUST_EXAMPLE);
    let environment = TestEnvironment::with_redis().await;
    environment.redis().query::<()>(&["SET", "stock:book", "10"]).await.unwrap();
    environment
}

async fn get_book_stock(environment: &TestEnvironment) -> i64 {
    environment.redis().query(&["GET", "stock:book"]).await.unwrap()
}

#[tokio::test]
async fn examples_are_mutually_exclusive_and_each_sells_once() {
    let environment = start_environment_with_ten_books().await;
    let (sidecars, log) =
        ([environment.start_sidecar().await, environment.start_sidecar().await], SharedLog::new());
    // Hold the lock until all five examples are queued, so that they contend.
    let mut blocking_lease = sidecars[0].acquire("report").await;
    let addresses = sidecars.iter().map(|sidecar| &sidecar.address).cycle();
    let examples: Vec<_> = LANGUAGES
        .iter()
        .zip(addresses)
        .map(|(language, address)| log.start(language, address, &[3]))
        .collect();
    wait_until("all five to queue", async || {
        let request = lockusher::proto::RenewRequest { lease_id: blocking_lease.lease_id.clone(), ttl: None };
        blocking_lease = sidecars[0].locks().renew(request).await.unwrap().into_inner().lease.unwrap();
        sidecars[0].get_metric("lockusher_waiters").await + sidecars[1].get_metric("lockusher_waiters").await
            == 5.0
            && get_book_stock(&environment).await == 5
    })
    .await;
    assert!(log.read_tokens().is_empty());
    sidecars[0].release(&blocking_lease).await;
    for example in examples {
        wait_for_exit(example).await.unwrap();
    }

    let tokens = log.read_tokens();
    let steps_per_token: Vec<_> = tokens.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
    assert!(
        steps_per_token == [3; 5] && tokens.is_sorted() && tokens[0] > blocking_lease.fencing_token,
        "{}",
        log.read_text()
    );
    for remaining in 5..10 {
        assert!(log.read_text().contains(&format!("sold a book, {remaining} left")), "{}", log.read_text());
    }
    assert_eq!(get_book_stock(&environment).await, 5);
    environment.wait_for_queue_length("report", 0).await;
}

#[tokio::test]
async fn sale_is_retried_after_lost_response_and_applies_once() {
    let environment = start_environment_with_ten_books().await;
    let sidecar = environment.start_sidecar().await;
    for (language, remaining) in LANGUAGES.into_iter().zip((5..10).rev()) {
        let (proxy, log) = (Proxy::start(sidecar.address.parse().unwrap()).await.unwrap(), SharedLog::new());
        let sent_before = sidecar.get_metric(r#"lockusher_calls_total{method="DecrStock"}"#).await;
        proxy.on_request("book", Fault::DropResponses);
        let example = log.start(language, &proxy.address().to_string(), &[0]);
        wait_until("the sale to apply", async || get_book_stock(&environment).await == remaining).await;
        proxy.heal();
        wait_for_exit(example).await.expect(language);

        let sent = sidecar.get_metric(r#"lockusher_calls_total{method="DecrStock"}"#).await - sent_before;
        assert!(sent >= 2.0, "{language} sent it {sent} times");
        assert_eq!(log.read_text(), format!("sold a book, {remaining} left\n"), "{language}");
        assert_eq!(get_book_stock(&environment).await, remaining, "{language}");
    }
}

/// Each example must work past its first ttl, and stop after `inject_fault` before the next grant.
async fn assert_examples_stop_before_next_grant(inject_fault: impl AsyncFn(&Sidecar, i64)) {
    let runs = LANGUAGES.map(async |language| {
        let (environment, log) = (start_environment_with_ten_books().await, SharedLog::new());
        let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
        let successor = environment.start_sidecar().await;
        let example = log.start(language, &sidecar.address, &[UNLIMITED_STEPS]);
        let steps = format!("{language} to work for longer than a ttl");
        inject_fault(&sidecar, wait_for_value(&steps, async || log.read_tokens().get(31).copied()).await)
            .await;
        successor.acquire("report").await;
        log.open().write_all(b"the successor has it\n").unwrap();

        let stderr = wait_for_exit(example).await.expect_err(language);
        assert!(stderr.to_lowercase().contains("lost"), "{language}: {stderr}");
        assert!(log.read_text().ends_with("the successor has it\n"), "{language}: {}", log.read_text());
    });
    join_all(runs).await;
}

async fn force_release(sidecar: &Sidecar, fencing_token: i64) {
    let request = ForceReleaseRequest { name: "report".into(), fencing_token, ..Default::default() };
    sidecar.locks().force_release(request).await.unwrap();
}

#[tokio::test]
async fn each_example_stops_when_its_lock_is_force_released() {
    assert_examples_stop_before_next_grant(force_release).await;
}

#[tokio::test]
async fn each_example_stops_at_local_deadline_when_sidecar_is_paused() {
    assert_examples_stop_before_next_grant(async |sidecar, _| sidecar.pause()).await;
}

#[tokio::test]
async fn stub_examples_cancel_a_running_step_and_name_the_cause() {
    const HOUR_IN_MILLISECONDS: usize = 3_600_000;
    let runs = STUB_LANGUAGES.map(async |language| {
        let environment = start_environment_with_ten_books().await;
        let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
        for cause in ["LEASE_LOST", "no renewal"] {
            let log = SharedLog::new();
            let example = log.start(language, &sidecar.address, &[1, HOUR_IN_MILLISECONDS]);
            let token = wait_for_value("the step to start", async || log.read_tokens().pop()).await;
            match cause {
                "LEASE_LOST" => force_release(&sidecar, token).await,
                _ => sidecar.pause(),
            }
            let stderr = wait_for_exit(example).await.expect_err(language);
            assert!(stderr.contains(&format!("the lease is lost: {cause}")), "{language}: {stderr}");
        }
    });
    join_all(runs).await;
}

#[tokio::test]
async fn stub_examples_distinguish_reasons_that_share_a_status_code() {
    let environment = start_environment_with_ten_books().await;
    environment.redis().query::<()>(&["SET", "stock:book", "0"]).await.unwrap();
    let environment_without_redis = TestEnvironment::new().await;
    let (sidecar, sidecar_without_redis) =
        tokio::join!(environment.start_sidecar(), environment_without_redis.start_sidecar());
    for language in STUB_LANGUAGES {
        let log = SharedLog::new();
        wait_for_exit(log.start(language, &sidecar.address, &[0])).await.expect(language);
        // STOCK_DISABLED is FAILED_PRECONDITION too.
        let stderr =
            wait_for_exit(log.start(language, &sidecar_without_redis.address, &[0])).await.unwrap_err();
        assert!(stderr.contains("--redis"), "{language}: {stderr}");
        assert_eq!(log.read_text(), "sold out\n", "{language}");
    }
}
