//! The help output, shell completion, and the reference tables of flags and metrics.

use lockusher::{cli, telemetry::METRICS};

use crate::support::*;

#[test]
fn every_serve_flag_has_environment_variable_and_documentation_row() {
    let page = include_str!("../../../docs/configuration.md");
    let command = cli::command();
    command.clone().debug_assert();
    let serve = command.find_subcommand("serve").unwrap();
    for arg in serve.get_arguments() {
        let flag = arg.get_long().unwrap();
        let variable = format!("LOCKUSHER_{}", flag.replace('-', "_").to_uppercase());
        assert_eq!(arg.get_env(), Some(variable.as_ref()));
        let row = page.lines().find(|line| line.starts_with(&format!("| `--{flag}`")));
        let row = row.unwrap_or_else(|| panic!("docs/configuration.md lacks --{flag}"));
        for default in arg.get_default_values() {
            assert!(row.contains(&format!("`{}`", default.display())), "{row} lacks {default:?}");
        }
    }
    let row_count = page.lines().filter(|line| line.starts_with("| `--")).count();
    assert_eq!(
        row_count,
        serve.get_arguments().count(),
        "docs/configuration.md lists a flag that `serve` lacks"
    );
}

#[test]
fn every_metric_is_documented() {
    let page = include_str!("../../../docs/telemetry.md");
    METRICS.get_call_counter("Acquire");
    METRICS.count_error(Reason::LockBusy);
    let metrics = METRICS.render();
    let names =
        Vec::from_iter(metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()));
    assert!(!names.is_empty());
    for name in names {
        assert!(page.contains(&format!("| `{name}")), "docs/telemetry.md lacks {name}");
    }
}

#[tokio::test]
async fn help_and_errors_omit_redis_password() {
    let mut help = build_lockusher_command(["serve", "--help"]);
    help.env("LOCKUSHER_REDIS", "redis://:hunter2@127.0.0.1");
    let help = run(help).await.expect_success();
    let error = TestEnvironment::new()
        .await
        .sidecar_builder()
        .flag("--redis", "redis://:hunter2@127.0.0.1:port")
        .run_until_failure()
        .await;
    assert!(help.contains("LOCKUSHER_REDIS") && error.contains("--redis"), "{error}");
    assert!(!help.contains("hunter2") && !error.contains("hunter2"), "{help}{error}");
}

#[tokio::test]
async fn bash_completes_a_subcommand() {
    let mut bash = build_program_command("bash");
    let script = "source <(lockusher completions bash); COMP_WORDS=(lockusher locks for); COMP_CWORD=2; \
                  _lockusher lockusher for locks; echo $COMPREPLY";
    bash.args(["-c", script]);
    assert_eq!(run(bash).await.expect_success(), "force-release\n");
}
