//! The flash sale and the timing script.

use std::{fs, path::Path, process::Command};

use super::programs::{EXAMPLES_DIRECTORY, build_examples, run_to_success};
use crate::{
    servers::{Port, Process, Sandbox},
    support::{build_program_command, wait_until},
};

/// Builds a command for the script at `path`, with its temporary files in `directory`.
fn build_script_command(path: &str, directory: &Path, port: &Port) -> Command {
    build_examples();
    let mut script = build_program_command(format!("{EXAMPLES_DIRECTORY}/{path}"));
    script.env("LOCKUSHER", env!("CARGO_BIN_EXE_lockusher")).env("BUILT", "1");
    script.env("TMPDIR", directory).env("PORT", port.number().to_string());
    script
}

/// Counts the processes whose `TMPDIR` is `directory`. Servers overwrite their environment, so a process
/// whose working directory is inside it counts too.
fn count_processes(directory: &Path) -> usize {
    let variable = format!("TMPDIR={}\0", directory.display());
    let processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    let uses_directory = |process: &Path| {
        fs::read(process.join("environ"))
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&variable))
            || fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.starts_with(directory))
    };
    processes.filter(|process| uses_directory(process)).count()
}

async fn assert_cleaned_up(directory: &Path, port: &Port) {
    wait_until("its processes to end", async || count_processes(directory) == 0).await;
    assert_eq!(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).next(), None);
    assert!(std::net::TcpStream::connect(port.address()).is_err());
}

#[tokio::test]
async fn flash_sale_oversells_only_without_the_lock() {
    let (directory, port) = (tempfile::tempdir().unwrap(), Port::reserve().unwrap());
    let stdout = run_to_success(build_script_command("flash-sale/run", directory.path(), &port));
    for line in [
        "without the lock: orders ",
        "with the lock: orders 5, stock 0\n",
        "shop 1, resumed: fenced off\n",
        "in the end: orders 1, stock 0\n",
        "responses of -1: 0\n",
        "stock left: 5000\n",
        "sales a second: ",
    ] {
        assert!(stdout.contains(line), "no {line:?} in:\n{stdout}");
    }
    assert_cleaned_up(directory.path(), &port).await;
}

#[tokio::test]
async fn flash_sale_cleans_up_after_sigkill() {
    let (directory, port) = (tempfile::tempdir().unwrap(), Port::reserve().unwrap());
    let script = build_script_command("flash-sale/run", directory.path(), &port);
    let sale = Process::spawn(Sandbox::new("sale").unwrap(), script, "").unwrap();
    sale.wait_for_value(|| async { sale.stdout().contains("nginx is on").then_some(()) }).await.unwrap();
    assert!(count_processes(directory.path()) >= 8);
    sale.kill();
    assert_cleaned_up(directory.path(), &port).await;
}

#[tokio::test]
async fn timing_script_prints_row_per_language_call_and_caller_count() {
    let (directory, port) = (tempfile::tempdir().unwrap(), Port::reserve().unwrap());
    let mut timing = build_script_command("timing", directory.path(), &port);
    timing.arg("0.05");
    let table = run_to_success(timing);
    let times: Vec<f64> =
        table.lines().skip(1).map(|row| row.split_whitespace().nth(4).unwrap().parse().unwrap()).collect();
    assert!(times.len() == 4 * 2 * 2 && times.iter().all(|&p50| p50 > 0.0), "{table}");
    assert_cleaned_up(directory.path(), &port).await;
}
