//! `lockusher dev`.

use nix::sys::signal::Signal;
use tokio::net::TcpStream;

use crate::support::*;

async fn start_dev() -> Sidecar {
    let sidecar = Sidecar::spawn(build_lockusher_command([
        "dev",
        "--listen",
        "127.0.0.1:0",
        "--admin-listen",
        "127.0.0.1:0",
    ]))
    .await;
    wait_until("the example calls", async || sidecar.stdout().contains("stock set")).await;
    sidecar
}

async fn wait_for_servers_to_exit(sidecar: &Sidecar) {
    let stdout = sidecar.stdout();
    for flag_prefix in ["--zk ", "--redis redis://"] {
        let address = stdout.split_once(flag_prefix).unwrap().1.split_whitespace().next().unwrap();
        wait_until(address, async || TcpStream::connect(address).await.is_err()).await;
    }
}

#[tokio::test]
async fn example_calls_succeed_and_sigint_stops_servers() {
    let sidecar = start_dev().await;
    let stdout = sidecar.stdout();
    let calls = Vec::from_iter(stdout.lines().filter(|line| line.starts_with("  ")));
    assert_eq!(calls.len(), 6, "{stdout}");
    for call in calls {
        let mut shell = build_program_command("sh");
        shell.args(["-c", call]);
        let output = run(shell).await.expect_success();
        assert!(!output.is_empty() && !output.contains("reason"), "{call}: {output}");
    }
    sidecar.signal(Signal::SIGINT);
    assert!(sidecar.wait_for_exit().await.success());
    wait_for_servers_to_exit(&sidecar).await;
}

#[tokio::test]
async fn sigkill_stops_servers() {
    let sidecar = start_dev().await;
    sidecar.kill();
    wait_for_servers_to_exit(&sidecar).await;
}

#[tokio::test]
async fn missing_server_error_includes_install_hint() {
    let mut dev =
        build_lockusher_command(["dev", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]);
    dev.env("ZOOKEEPER_HOME", "/no-such-directory");
    let stderr = run(dev).await.expect_failure();
    assert!(stderr.contains("apt install libzookeeper-java"), "{stderr}");
}
