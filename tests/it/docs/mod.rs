//! Runs the commands in the documentation, and checks its links and test citations.

mod citations;

use std::{fs, path::Path};

use crate::support::*;

const DEFAULT_ADDRESS: &str = "127.0.0.1:7600";
const DEFAULT_ADMIN_ADDRESS: &str = "127.0.0.1:7601";
/// Commands that run tests, have their own tests, need a container engine or a cluster, or contain a placeholder.
const SKIPPED_COMMANDS: [&str; 8] = [
    "cargo test",
    "scripts/",
    "examples/",
    "export PATH",
    "docker ",
    "kubectl ",
    "--token TOKEN",
    "HIGHEST_TOKEN",
];

fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn list_pages() -> Vec<String> {
    let pages = ["docs", "docs/guides"].into_iter().flat_map(|directory| {
        let entries = fs::read_dir(get_repository_root().join(directory)).unwrap();
        entries.map(move |entry| format!("{directory}/{}", entry.unwrap().file_name().display()))
    });
    pages.filter(|page| page.ends_with(".md")).chain(["README.md".into()]).collect()
}

/// Returns the code blocks of `page` in `language`, with continuation lines joined.
fn read_code_blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(get_repository_root().join(page)).unwrap().replace("\\\n", "");
    let blocks = text.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.map(String::from).collect()
}

fn build_shell_command(line: &str, sidecar: &Sidecar) -> std::process::Command {
    let mut shell = build_program_command("sh");
    let line = line.replace(DEFAULT_ADMIN_ADDRESS, &sidecar.admin_address);
    shell.args(["-c", &line.replace(DEFAULT_ADDRESS, &sidecar.address)]);
    shell.env("LOCKUSHER_ADDRESS", &sidecar.address);
    shell
}

/// An ellipsis in `expected` matches any text.
fn matches_documented_output(actual: &str, expected: &str) -> bool {
    let Some((start, rest)) = expected.split_once('…') else { return actual == expected };
    let Some(actual) = actual.strip_prefix(start) else { return false };
    (0..=actual.len())
        .any(|skipped| actual.get(skipped..).is_some_and(|tail| matches_documented_output(tail, rest)))
}

#[tokio::test]
async fn readme_commands_print_documented_output() {
    assert_console_output("README.md", 5).await;
}

#[tokio::test]
async fn checkout_guide_commands_print_documented_output() {
    assert_console_output("docs/guides/checkout.md", 12).await;
}

/// Runs the commands in the `console` blocks of `page`, and compares their output with the text that follows them.
async fn assert_console_output(page: &str, command_count: usize) {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    let session = format!("\n{}", read_code_blocks(page, "console").concat());
    let exchanges = Vec::from_iter(session.split("\n$ ").skip(1));
    assert_eq!(exchanges.len(), command_count);
    for exchange in exchanges {
        let (call, expected) = exchange.split_once('\n').unwrap();
        let CommandOutput { stdout, stderr, .. } = run(build_shell_command(call, &sidecar)).await;
        let actual = stdout + &stderr;
        assert!(matches_documented_output(actual.trim(), expected.trim()), "{call} wrote:\n{actual}");
    }
}

#[tokio::test]
async fn every_documented_command_succeeds() {
    let mut command_count = 0;
    for page in list_pages() {
        let script = read_code_blocks(&page, "sh").concat();
        let lines = Vec::from_iter(
            script.lines().filter(|line| !SKIPPED_COMMANDS.iter().any(|part| line.contains(part))),
        );
        if !lines.is_empty() {
            run_page_commands(&lines).await;
            command_count += lines.len();
        }
    }
    assert!(command_count >= 30, "only {command_count} commands were found");
}

/// Runs the commands of one page in order, in a directory that contains certificates, with a dedicated Redis and
/// ZooKeeper root.
async fn run_page_commands(lines: &[&str]) {
    let (environment, certificates) = (TestEnvironment::with_redis().await, Certificates::new());
    let mut sidecar = environment.start_sidecar().await;
    for line in lines {
        let line = line.replace("redis-cli ", &format!("redis-cli -e -u {} ", environment.redis().url()));
        let build_command = |line: &str| {
            let mut shell = build_shell_command(line, &sidecar);
            shell.current_dir(certificates.ca.parent().unwrap());
            shell
        };
        if line.starts_with("lockusher serve") {
            let mut serve = build_command(&format!("exec {}", replace_server_addresses(&line, &environment)));
            serve.env("LOCKUSHER_LISTEN", "127.0.0.1:0").env("LOCKUSHER_ADMIN_LISTEN", "127.0.0.1:0");
            sidecar = Sidecar::spawn(serve).await;
            sidecar.wait_until_ready().await;
        } else if line.ends_with("/Hold") || line.ends_with("/WatchLock") {
            assert!(Peer::spawn(build_command(&line)).read_line().await.starts_with('{'), "{line}");
        } else {
            let output = run(build_command(&line)).await;
            assert!(output.status.success() && !output.stdout.contains("\"reason\""), "{line}: {output:?}");
        }
    }
}

/// Replaces the example addresses in the command line `serve` with addresses from `environment`.
fn replace_server_addresses(serve: &str, environment: &TestEnvironment) -> String {
    let mut words = Vec::from_iter(serve.split(' ').map(String::from));
    for index in 1..words.len() {
        match words[index - 1].as_str() {
            "--zk" => words[index] = format!("{}{}", environment.zookeeper.address(), environment.root),
            "--redis" => words[index] = environment.redis().url(),
            "--otlp-endpoint" => words[index] = format!("http://{}", environment.redis().address()),
            _ => {}
        }
    }
    words.join(" ")
}

#[test]
fn every_relative_link_targets_existing_file() {
    for page in list_pages() {
        let text = fs::read_to_string(get_repository_root().join(&page)).unwrap();
        for link in text.split("](").skip(1).filter(|link| !link.starts_with("http")) {
            let file = link.split([')', '#']).next().unwrap();
            assert!(
                get_repository_root().join(&page).with_file_name(file).exists(),
                "{page} links to {file}"
            );
        }
    }
}
