//! Drives `CuratorPeer.java`. Tests use this file too.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result};
use lockusher::cli::bench::{
    expected_stock::ExpectedStock,
    failure::Failure,
    report::{Recorder, Report},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/CuratorPeer.java");
const JARS: [&str; 6] =
    ["curator-client", "curator-framework", "curator-recipes", "zookeeper", "guava", "slf4j-nop"];

/// Returns `CURATOR_CLASS_PATH`, or else the class path of Debian's jars.
pub fn get_class_path() -> String {
    std::env::var("CURATOR_CLASS_PATH")
        .unwrap_or_else(|_| JARS.map(|jar| format!("/usr/share/java/{jar}.jar")).join(":"))
}

/// A JVM with one Curator client. Dropping it kills the JVM, and leaves its session to expire.
pub struct Curator {
    commands: ChildStdin,
    responses: Lines<BufReader<ChildStdout>>,
    _jvm: Child,
}

#[derive(serde::Deserialize)]
struct RunResult {
    nanos: u64,
    counts: Vec<f64>,
    latencies: Vec<u64>,
    failures: u64,
    overlaps: u64,
    sold: Vec<(usize, i64)>,
}

impl Curator {
    pub async fn start(zookeeper: &str) -> Result<Self> {
        let class_path = get_class_path();
        let mut jvm = Command::new("java")
            .args(["-XX:-UsePerfData", "-cp", &class_path, SOURCE, zookeeper])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("can't run java")?;
        let commands = jvm.stdin.take().context("the JVM's stdin is not piped")?;
        let responses = BufReader::new(jvm.stdout.take().context("the JVM's stdout is not piped")?).lines();
        let mut curator = Self { commands, responses, _jvm: jvm };
        curator
            .read_response()
            .await
            .context("the Curator peer needs default-jdk-headless and Debian's Curator packages")?;
        Ok(curator)
    }

    /// Sends one of the commands that `CuratorPeer.java` lists.
    pub async fn send_command(&mut self, command: &str) -> Result<String> {
        self.commands.write_all(format!("{command}\n").as_bytes()).await?;
        self.read_response().await
    }

    /// Sends `run` with `options`, and records its sales in `expected_stock`.
    pub async fn run(&mut self, options: &str, expected_stock: Option<&ExpectedStock>) -> Result<Report> {
        let result: RunResult = serde_json::from_str(&self.send_command(&format!("run {options}")).await?)?;
        for (item, sold) in result.sold {
            let expected_stock = expected_stock.context("a run with sales requires `expected_stock`")?;
            expected_stock.record_sent(item, -sold);
            expected_stock.record_applied(item, -sold);
        }
        let mut recorder = Recorder::new(0);
        recorder.counts = result.counts;
        result.latencies.into_iter().for_each(|nanos| recorder.record_latency(Duration::from_nanos(nanos)));
        (0..result.failures)
            .for_each(|_| recorder.outcome.record(Err(Failure::call("the lock wait timed out"))));
        recorder.outcome.record(Failure::ensure(result.overlaps == 0, "a lock had too many holders"));
        Ok(recorder.build_report(Duration::from_nanos(result.nanos)))
    }

    async fn read_response(&mut self) -> Result<String> {
        self.responses.next_line().await?.context("the Curator peer exited")
    }
}
