//! `lockusher run`.

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::client_command::client;
use crate::{
    servers::{Fault, Proxy, Sandbox},
    support::*,
};

/// Prints its own pid and a child's. Both processes ignore SIGTERM and SIGHUP.
const IGNORE_SIGTERM_SCRIPT: &str = "trap '' TERM HUP; sleep 100 & echo $$ $!; wait";

fn spawn_under_lock(sidecar: &Sidecar, script: &str) -> Peer {
    Peer::spawn(client(sidecar, &["run", "door", "--", "sh", "-c", script]))
}

fn send_signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

/// Returns false for a zombie, which an init process may be slow to reap.
fn is_alive(pid: &str) -> bool {
    let state = std::process::Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|&state| state != b'Z')
}

#[track_caller]
fn assert_dead(pids: &str) {
    assert!(pids.split(' ').count() == 2 && !pids.split(' ').any(is_alive), "{pids} outlived the lease");
}

#[tokio::test]
async fn command_holds_lock_gets_token_and_stdin_and_sets_exit_code() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut job = spawn_under_lock(&sidecar, "echo $LOCKUSHER_FENCING_TOKEN; read code; exit $code");
    let token: i64 = job.read_line().await.parse().unwrap();
    assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
    job.send("42").await;
    assert_eq!(job.wait_for_exit().await.code(), Some(42));
    assert!(token > 0 && sidecar.try_acquire("door").await.unwrap().fencing_token > token);
}

#[tokio::test]
async fn each_startup_failure_has_distinct_exit_code() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "20m").start().await;
    sidecar.acquire("door").await;
    for (code, expected_message, args) in [
        (75, "busy", &["run", "--wait", "0", "door", "--", "echo", "ran"][..]),
        (0, "busy", &["run", "-w", "50MS", "-E", "0", "gate", "door", "--", "echo", "ran"]),
        (69, "name is empty", &["run", "", "--", "echo", "ran"]),
        (127, "no-such-program", &["run", "gate", "--", "no-such-program"]),
        (2, "-- <COMMAND>", &["run", "gate", "echo", "ran"]),
    ] {
        let output = run(client(&sidecar, args)).await;
        assert!(
            output.status.code() == Some(code)
                && output.stderr.contains(expected_message)
                && output.stdout.is_empty(),
            "{output:?}"
        );
    }
    sidecar.try_acquire("gate").await.unwrap();
}

#[tokio::test]
async fn signals_are_forwarded_while_lock_stays_held() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut job =
        spawn_under_lock(&sidecar, "trap 'echo got it' TERM USR1; echo ready; while :; do sleep 0.02; done");
    job.read_line().await;
    for forwarded in [Signal::SIGUSR1, Signal::SIGTERM] {
        send_signal(job.child.id().unwrap(), forwarded);
        assert_eq!(job.read_line().await, "got it");
        assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
    }
    send_signal(job.child.id().unwrap(), Signal::SIGALRM);
    assert_eq!(job.wait_for_exit().await.code(), Some(128 + Signal::SIGALRM as i32));
}

#[tokio::test]
async fn sigkill_while_waiting_removes_lock_node() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "20m").start().await;
    sidecar.acquire("door").await;
    let mut job = spawn_under_lock(&sidecar, "true");
    environment.wait_for_queue_length("door", 2).await;
    job.child.kill().await.unwrap();
    environment.wait_for_queue_length("door", 1).await;
}

#[tokio::test]
async fn group_exits_before_next_grant_when_supervisor_or_renewer_is_killed() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    for kills_renewer in [false, true] {
        let mut job = spawn_under_lock(&sidecar, IGNORE_SIGTERM_SCRIPT);
        let (pids, mut target_pid) = (job.read_line().await, job.child.id().unwrap());
        if kills_renewer {
            let mut pgrep = build_program_command("pgrep");
            pgrep.args(["-P", &target_pid.to_string(), "-f", "^lease-keeper"]);
            target_pid = run(pgrep).await.expect_success().trim().parse().unwrap();
        }
        send_signal(target_pid, Signal::SIGKILL);
        let lease = sidecar.acquire("door").await;
        assert_dead(&pids);
        sidecar.release(&lease).await;
    }
}

#[tokio::test]
async fn group_exits_before_lease_expiry_when_sidecar_is_unreachable() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    let proxy = Proxy::start(sidecar.address.parse().unwrap()).await.unwrap();
    let address = proxy.address().to_string();
    let mut job = Peer::spawn(build_lockusher_command([
        "run",
        "--address",
        &address,
        "door",
        "--",
        "sh",
        "-c",
        IGNORE_SIGTERM_SCRIPT,
    ]));
    let pids = job.read_line().await;
    proxy.inject(Fault::Blackhole);
    sidecar.acquire("door").await;
    assert_dead(&pids);
    assert_eq!(job.wait_for_exit().await.code(), Some(76));
}

#[tokio::test]
async fn background_processes_are_terminated_before_release() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut job = spawn_under_lock(&sidecar, "sleep 100 & echo $$ $!");
    let pids = job.read_line().await;
    sidecar.acquire("door").await;
    assert_dead(&pids);
    assert!(job.wait_for_exit().await.success());
}

#[tokio::test]
async fn lease_is_renewed_while_supervisor_is_stopped() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    let mut job = spawn_under_lock(&sidecar, "echo ready; read _");
    job.read_line().await;
    send_signal(job.child.id().unwrap(), Signal::SIGSTOP);
    let request =
        lockusher::proto::AcquireRequest { name: "door".into(), wait: seconds(4), ..Default::default() };
    assert_error(sidecar.acquire_with(request).await, Reason::LockBusy);
    send_signal(job.child.id().unwrap(), Signal::SIGCONT);
    job.send("").await;
    assert!(job.wait_for_exit().await.success());
}

#[tokio::test]
async fn interactive_command_gets_terminal_ctrl_z_and_ctrl_c() {
    let (environment, sandbox) = (TestEnvironment::new().await, Sandbox::new("terminal").unwrap());
    let sidecar = environment.start_sidecar().await;
    let echo =
        sandbox.write("echo.sh", "echo started; while read -r line; do echo \"heard $line\"; done").unwrap();
    // A test that was started in the background inherits an ignored SIGINT, unlike an interactive shell.
    let mut script = build_program_command("env");
    script
        .args(["--default-signal", "script", "-qec", "bash --norc -o pipefail -i", "/dev/null"])
        .env("LOCKUSHER_ADDRESS", &sidecar.address);
    script.env("HISTFILE", "/dev/null").env("LC_ALL", "C");
    let mut shell = Peer::spawn(script);
    let mut send_and_expect = async |keys: &str, expected: &str| {
        shell.send(keys).await;
        let mut line = String::new();
        while !line.contains(expected) {
            line = shell.read_line().await;
            println!("{line:?}");
        }
    };
    for pipeline_suffix in ["", "| cat"] {
        send_and_expect(&format!("lockusher run door -- sh {} {pipeline_suffix}", echo.display()), "started")
            .await;
        send_and_expect("one", "heard one").await;
        send_and_expect("\u{1a}", "Stopped").await;
        assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
        send_and_expect("fg", "lockusher run").await;
        send_and_expect("two", "heard two").await;
        send_and_expect("\u{3}", "^C").await;
        environment.wait_for_queue_length("door", 0).await;
        send_and_expect("echo code $?", "code 130").await;
    }
}

#[tokio::test]
async fn command_exit_is_detected_when_parent_ignores_sigchld() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut job = build_program_command("env");
    job.args(["--ignore-signal=CHLD", "lockusher", "run", "--address", &sidecar.address]);
    job.args(["door", "--", "sh", "-c", "exit 42"]);
    assert_eq!(run(job).await.status.code(), Some(42));
    sidecar.try_acquire("door").await.unwrap();
}
