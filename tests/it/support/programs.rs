//! Subprocesses: CLI commands, grpcurl, and peers in other languages.

use std::{
    env,
    ffi::OsStr,
    path::Path,
    process::{Command, ExitStatus, Stdio},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
};

use super::with_timeout;
use crate::{bench::curator::get_class_path, servers::Sandbox};

/// Builds a command whose `PATH` has the built `lockusher` and the tools that `scripts/test` installs,
/// and whose environment has no inherited `LOCKUSHER_` variable.
pub fn build_program_command(program: impl AsRef<OsStr>) -> Command {
    let binary_directory = Path::new(env!("CARGO_BIN_EXE_lockusher")).parent().unwrap().display();
    let tools_directory = concat!(env!("CARGO_MANIFEST_DIR"), "/.tools");
    let mut command = Command::new(program);
    command.env(
        "PATH",
        format!(
            "{binary_directory}:{tools_directory}/python/bin:{tools_directory}/bin:{}",
            env::var("PATH").unwrap()
        ),
    );
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LOCKUSHER_")) {
        command.env_remove(name);
    }
    command
}

pub fn build_lockusher_command(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = build_program_command(env!("CARGO_BIN_EXE_lockusher"));
    command.args(args);
    command
}

/// Builds a command that runs the Java file `source`, relative to the repository root, with Curator's jars.
pub fn build_java_command(source: &str, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = build_program_command("java");
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-cp"]);
    command.arg(get_class_path());
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source)).args(args);
    command
}

pub async fn run_grpcurl(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> CommandOutput {
    let mut command = build_program_command("grpcurl");
    command.args(args);
    run(command).await
}

#[derive(Debug)]
pub struct CommandOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts that it succeeded, and returns its standard output.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that it failed, and returns its standard error.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert!(!self.status.success(), "it succeeded:\n{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

/// Runs `command` until it exits, without blocking the test's proxies.
pub async fn run(mut command: Command) -> CommandOutput {
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    let description = format!("{command:?} to exit");
    let (child, _sandbox) = spawn(command);
    let output = with_timeout(&description, child.wait_with_output()).await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    CommandOutput { status: output.status, stdout, stderr }
}

/// A subprocess with line-based stdin and stdout. It inherits stderr, and is killed on drop.
pub struct Peer {
    pub child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    _sandbox: Sandbox,
}

impl Peer {
    pub fn spawn(mut command: Command) -> Self {
        command.stdin(Stdio::piped());
        let (mut child, sandbox) = spawn(command);
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, _sandbox: sandbox }
    }

    pub async fn send(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub async fn read_line(&mut self) -> String {
        with_timeout("a line from the peer", self.lines.next_line()).await.unwrap().expect("the peer exited")
    }

    pub async fn send_request(&mut self, line: &str) -> String {
        self.send(line).await;
        self.read_line().await
    }

    /// Closes stdin, and waits for the process to exit.
    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        with_timeout("the peer to exit", self.child.wait()).await.unwrap()
    }
}

fn spawn(mut command: Command) -> (Child, Sandbox) {
    let sandbox = Sandbox::new("program").unwrap();
    sandbox.add_to_process_group(&mut command).stdout(Stdio::piped());
    let program = command.get_program().to_owned();
    let child = tokio::process::Command::from(command).spawn();
    (child.unwrap_or_else(|error| panic!("{program:?}: {error}; scripts/test installs it")), sandbox)
}
