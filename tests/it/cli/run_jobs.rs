//! `lockusher run` for scheduled jobs: hold limits, nesting, and waits that outlast a connection.

use std::time::{Duration, Instant};

use super::client_command::client;
use crate::{
    servers::{Port, Process, Sandbox},
    support::*,
};

fn configure_long_session(environment: &TestEnvironment) -> SidecarBuilder {
    environment.sidecar_builder().flag("--session-timeout", "20m")
}

async fn run_words(sidecar: &Sidecar, words: &str) -> CommandOutput {
    run(client(sidecar, &Vec::from_iter(words.split(' ')))).await
}

#[tokio::test]
async fn min_hold_runs_short_job_once_on_three_hosts() {
    let environment = TestEnvironment::new().await;
    let mut results = Vec::new();
    let mut sidecars = Vec::new();
    for _ in 0..3 {
        let sidecar = sidecars.push_mut(environment.start_sidecar().await);
        let output = run_words(sidecar, "run --wait 0 --min-hold 1h --quiet job -- echo ran").await;
        results.push((output.status.code().unwrap(), output.stdout + &output.stderr));
    }
    assert_eq!(results, [(0, "ran\n".into()), (75, String::new()), (75, String::new())]);
}

#[tokio::test]
async fn max_hold_terminates_command_and_releases_lock() {
    let environment = TestEnvironment::new().await;
    let (sidecar, started_at) = (configure_long_session(&environment).start().await, Instant::now());
    let output = run_words(&sidecar, "run --max-hold 500ms job -- sleep 1000").await;
    assert!(output.status.code() == Some(76) && output.stderr.contains("--max-hold"), "{output:?}");
    assert!(started_at.elapsed() >= Duration::from_millis(500));
    sidecar.try_acquire("job").await.unwrap();
    for flags in ["--max-hold 0", "--min-hold 2s --max-hold 1s"] {
        assert_eq!(run_words(&sidecar, &format!("run {flags} job -- true")).await.status.code(), Some(2));
    }
}

#[tokio::test]
#[ignore = "needs root, to run the command as another user"]
async fn max_hold_keeps_lock_until_unsignalable_command_exits() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    // Without CAP_KILL, root gets EPERM for another user's process.
    let script = "exec setpriv --bounding-set -kill --inh-caps -kill lockusher run --max-hold 2s job -- \
                  setpriv --reuid 65534 head -n 1 2>&1";
    let mut shell = build_program_command("sh");
    shell.args(["-c", script]).env("LOCKUSHER_ADDRESS", &sidecar.address);
    let mut job = Peer::spawn(shell);
    let message = job.read_line().await;
    assert!(message.contains("--max-hold") && message.contains("no permission"), "{message}");
    // `wait` exceeds the ttl of 3 s.
    let request =
        lockusher::proto::AcquireRequest { name: "job".into(), wait: seconds(4), ..Default::default() };
    assert_error(sidecar.acquire_with(request).await, Reason::LockBusy);
    assert_eq!(job.send_request("exit").await, "exit");
    assert_eq!(job.wait_for_exit().await.code(), Some(76));
    sidecar.try_acquire("job").await.unwrap();
}

#[tokio::test]
async fn nested_shared_run_acquires_partly_held_names() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let words = "run -s a -- lockusher run -s a b -- echo ran";
    assert_eq!(run_words(&sidecar, words).await.expect_success().trim(), "ran");
}

#[tokio::test]
async fn nested_semaphore_run_acquires_separate_permit() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    for (nested_count, expected_code) in [(1, 0), (2, 75)] {
        let nested_runs = "lockusher run --wait 0 --permits 2 gpu -- ".repeat(nested_count);
        let output = run_words(&sidecar, &format!("run --permits 2 gpu -- {nested_runs}true")).await;
        assert_eq!(output.status.code(), Some(expected_code), "{output:?}");
    }
}

#[tokio::test]
async fn nested_run_reenters_held_lock_and_rejects_deadlock() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    let script = "echo $LOCKUSHER_FENCING_TOKEN; lockusher run b -- lockusher run a -- printenv LOCKUSHER_FENCING_TOKEN";
    let tokens = run(client(&sidecar, &["run", "a", "--", "sh", "-c", script])).await.expect_success();
    assert!(matches!(Vec::from_iter(tokens.lines())[..], [outer, inner] if outer == inner), "{tokens}");
    for (words, expected) in [
        ("run --shared a -- lockusher run a -- true", "upgraded"),
        ("run a -- lockusher run a b -- true", "not on \"b\""),
        ("run a -- lockusher run -s a -- lockusher run -s a b -- true", "not on \"b\""),
        ("run -s a -- lockusher run a b -- true", "not on \"b\""),
    ] {
        let output = run_words(&sidecar, words).await;
        assert!(output.status.code() == Some(69) && output.stderr.contains(expected), "{output:?}");
    }
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn waiting_run_survives_sidecar_drain_and_crash() {
    let (environment, port) = (TestEnvironment::new().await, Port::reserve().unwrap());
    let other = configure_long_session(&environment).start().await;
    let lease = other.acquire("job").await;
    let builder =
        environment.sidecar_builder().flag("--listen", port.address()).flag("--session-timeout", "6s");
    let mut sidecar = builder.start().await;
    let mut job = Peer::spawn(client(&sidecar, &["run", "job", "--", "echo", "ran"]));
    for is_crash in [false, true] {
        sidecar.wait_for_gauge("waiters", 1).await;
        if is_crash {
            sidecar.kill()
        } else {
            sidecar.terminate()
        }
        sidecar.wait_for_exit().await;
        sidecar = builder.start().await;
    }
    sidecar.wait_for_gauge("waiters", 1).await;
    other.release(&lease).await;
    assert_eq!(job.read_line().await, "ran");
    assert!(job.wait_for_exit().await.success());
}

#[tokio::test]
async fn waiting_run_fails_when_wait_elapses_during_outage() {
    let environment = TestEnvironment::new().await;
    let sidecar = configure_long_session(&environment).start().await;
    sidecar.acquire("job").await;
    let mut job = Peer::spawn(client(&sidecar, &["run", "--wait", "3s", "job", "--", "true"]));
    sidecar.wait_for_gauge("waiters", 1).await;
    sidecar.kill();
    assert_eq!(job.wait_for_exit().await.code(), Some(69));
}

/// Starts a gRPC proxy that ends a call after 500 ms without a response.
async fn start_nginx(port: &Port, upstream: &str) -> Process {
    let (sandbox, address) = (Sandbox::new("nginx").unwrap(), port.address());
    let temporary_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{
           access_log off; {temporary_paths}
           server {{ listen {address} http2; location / {{ grpc_pass {upstream}; grpc_read_timeout 500ms; }} }}
         }}"
    );
    let mut nginx = build_program_command("nginx");
    nginx
        .args(["-e", "stderr", "-p"])
        .arg(sandbox.path())
        .arg("-c")
        .arg(sandbox.write("nginx.conf", config).unwrap());
    let nginx = Process::spawn(sandbox, nginx, "Run scripts/test install").unwrap();
    nginx.wait_for_value(|| async { tokio::net::TcpStream::connect(address).await.ok() }).await.unwrap();
    nginx
}

#[tokio::test]
async fn waiting_run_keeps_queue_position_through_nginx_timeouts() {
    let (environment, port) = (TestEnvironment::new().await, Port::reserve().unwrap());
    let sidecar = configure_long_session(&environment).start().await;
    let (_nginx, lease) = (start_nginx(&port, &sidecar.address).await, sidecar.acquire("job").await);
    let address = port.address().to_string();
    let mut job =
        Peer::spawn(build_lockusher_command(["run", "--address", &address, "job", "--", "echo", "ran"]));
    environment.wait_for_queue_length("job", 2).await;
    let nodes = environment.list_lock_nodes("job").await;
    let get_call_count = async || sidecar.get_metric(r#"lockusher_calls_total{method="Acquire"}"#).await;
    wait_until("six timeouts", async || get_call_count().await >= 8.0).await;
    assert_eq!(environment.list_lock_nodes("job").await, nodes);
    sidecar.release(&lease).await;
    assert_eq!(job.read_line().await, "ran");
    assert!(job.wait_for_exit().await.success());
}
