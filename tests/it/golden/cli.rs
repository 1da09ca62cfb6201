//! The subcommands and flags of the CLI, and its JSON output.

use super::{
    assert_matches_golden_file, build_command,
    json::{call_rpc, flatten_json, flatten_json_types},
    start_sidecar,
};
use crate::support::{Peer, TestEnvironment, run, wait_until};

/// Splits `-h` output into entries, each with its section heading. Wrapped lines are joined.
fn parse_help_entries(help: &str) -> Vec<(&str, String)> {
    let (mut heading, mut entries) = ("", Vec::<(&str, String)>::new());
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        match line.len() - line.trim_start().len() {
            0 => heading = line,
            _ if !heading.ends_with(':') || heading.starts_with("Example") => {}
            2 | 6 => entries.push((heading, line.trim().into())),
            _ => {
                entries.last_mut().expect("a continuation line follows an entry").1 +=
                    &format!("  {}", line.trim())
            }
        }
    }
    entries
}

/// Returns the text of the last `[<name>: text]` in `description`.
fn find_annotation(description: &str, name: &str) -> Option<String> {
    let description = Vec::from_iter(description.split_whitespace()).join(" ");
    Some(description.rsplit_once(&format!("[{name}: "))?.1.split_once(']')?.0.into())
}

/// Returns the facts about one flag or positional argument. Value names are help text, and are omitted.
fn describe_argument(syntax: &str, description: &str, position: usize) -> Vec<String> {
    let mut facts = Vec::new();
    let name = match syntax.split([' ', ',']).find(|word| word.starts_with("--")) {
        Some(flag) => {
            facts.push(if syntax.contains('<') { "takes a value" } else { "takes no value" }.into());
            facts.extend(syntax.split_once(", --").map(|(short_flag, _)| format!("short form {short_flag}")));
            flag.into()
        }
        None => {
            facts.push(if syntax.starts_with('<') { "required" } else { "optional" }.into());
            facts.extend(syntax.ends_with("...").then(|| "repeatable".into()));
            format!("argument {position}")
        }
    };
    facts.extend(find_annotation(description, "env").map(|variable| format!("variable {variable}")));
    // A default that contains a space is a description, such as "the host's name".
    let default = find_annotation(description, "default").filter(|default| !default.contains(' '));
    facts.extend(default.map(|default| format!("default {default}")));
    if let Some(values) = find_annotation(description, "possible values") {
        facts.extend(values.split(", ").map(|value| format!("accepts {value}")));
    }
    Vec::from_iter(facts.iter().map(|fact| format!("{name}: {fact}")))
}

#[tokio::test]
async fn cli_flags_match_golden_file() {
    let (mut lines, mut pending_commands) = (Vec::new(), vec!["lockusher".to_owned()]);
    while let Some(command) = pending_commands.pop() {
        let help = run(build_command(command.split(' ').skip(1).chain(["-h"]))).await.expect_success();
        for (index, (heading, entry)) in parse_help_entries(&help).into_iter().enumerate() {
            let (syntax, description) = entry.split_once("  ").unwrap_or((&entry, ""));
            match heading {
                "Commands:" if syntax == "help" => {}
                "Commands:" => pending_commands.push(format!("{command} {syntax}")),
                _ => {
                    let facts = describe_argument(syntax, description, index + 1);
                    lines.extend(facts.iter().map(|fact| format!("{command} {fact}")));
                }
            }
        }
        lines.push(command);
    }
    lines.sort();
    assert_matches_golden_file("cli-flags.txt", lines);
}

#[tokio::test]
async fn cli_json_output_matches_golden_file() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = start_sidecar(environment.sidecar_builder()).await;
    let request = serde_json::json!({"name": "door", "owner": "billing-1"});
    let lease = call_rpc(&sidecar, "LockService/Acquire", request).await["lease"].take();
    let build_json_command = |arguments: &str| {
        let arguments = arguments.replace("TOKEN", lease["fencingToken"].as_str().unwrap());
        build_command(arguments.split(' ').chain(["--json", "--address", &sidecar.address]))
    };
    wait_until("the holder to be published", async || {
        run(build_json_command("locks inspect door")).await.expect_success().contains("fencingToken")
    })
    .await;

    let event = Peer::spawn(build_json_command("locks watch door")).read_line().await;
    let mut lines = flatten_json("locks watch door", &serde_json::from_str(&event).unwrap());
    // `lock`, `ls`, `incr` and `decr` are aliases that the help omits.
    for arguments in [
        "locks list",
        "lock ls do",
        "locks inspect door",
        "locks force-release door --token 1",
        "locks force-release door --token TOKEN",
        "stock set hat 5",
        "stock set hat 6",
        "stock set hat 7 --expected 5",
        "stock set hat 8 --overwrite",
        "stock add hat 2",
        "stock incr hat 1",
        "stock take hat 3 --request-id order-1",
        "stock decr hat 3 --request-id order-1",
        "stock take hat 99 --request-id order-2",
        "stock get hat",
        "stock get missing",
        "stock list",
        "stock ls h",
    ] {
        let output = run(build_json_command(arguments)).await;
        lines.push(format!("{arguments}: exit code {}", output.status.code().unwrap()));
        for (stream, text) in [("stdout", output.stdout), ("stderr", output.stderr)] {
            for line in text.replace(&environment.root, "<root>").lines() {
                let value =
                    serde_json::from_str(line).unwrap_or_else(|_| panic!("{arguments} printed {line}"));
                lines.extend(flatten_json(&format!("{arguments}: {stream}"), &value));
            }
        }
    }
    let report =
        run(build_json_command("bench get --callers 1 --duration 100ms --warmup 0")).await.expect_success();
    lines.extend(flatten_json_types("bench", &serde_json::from_str(&report).unwrap()));
    assert_matches_golden_file("cli-json.txt", lines);
}
