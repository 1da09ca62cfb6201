//! Flag values that would silently mean something else are rejected at startup.

use std::time::Duration;

use lockusher::{cli, config::parse_duration};

use crate::support::TestEnvironment;

/// Returns the command path and the name of each flag with `value_name`, such as `(["lockusher", "run"], "wait")`.
fn find_flags(command: &clap::Command, value_name: &str) -> Vec<(Vec<String>, String)> {
    let flags = command
        .get_arguments()
        .filter(|flag| flag.get_value_names().is_some_and(|names| names[0] == value_name));
    let mut flags = Vec::from_iter(flags.filter_map(|flag| Some((Vec::new(), flag.get_long()?.to_owned()))));
    flags.extend(command.get_subcommands().flat_map(|subcommand| find_flags(subcommand, value_name)));
    flags.iter_mut().for_each(|(path, _)| path.insert(0, command.get_name().into()));
    flags
}

fn parse_serve_flag(flag: &str, value: &str) -> Result<(), String> {
    let mut arguments = vec!["lockusher".into(), "serve".into(), format!("--{flag}={value}")];
    arguments.extend((flag != "zk").then(|| "--zk=127.0.0.1".into()));
    cli::command().try_get_matches_from(arguments).map(drop).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_rejected(flag: &str, value: &str, expected_cause: &str) {
    let error = parse_serve_flag(flag, value).expect_err(&format!("--{flag} accepted {value:?}"));
    assert!(error.contains(&format!("--{flag} ")) && error.contains(expected_cause), "{error}");
}

#[tokio::test]
async fn misleading_flag_or_variable_stops_startup() {
    let environment = TestEnvironment::with_redis().await;
    for (flag, variable, value, expected_cause) in [
        ("--stock-lock", "LOCKUSHER_STOCK_LOCK", "off", "use none"),
        ("--request-id-ttl", "LOCKUSHER_REQUEST_ID_TTL", "1M", "M is ambiguous"),
        (
            "--stock-key-prefix",
            "LOCKUSHER_STOCK_KEY_PREFIX",
            "stock:\r",
            r#""stock:\r" contains a carriage return"#,
        ),
    ] {
        for serve in [
            environment.sidecar_builder().flag(flag, value),
            environment.sidecar_builder().env(variable, value),
        ] {
            let error = serve.run_until_failure().await;
            assert!(error.contains(flag) && error.contains(expected_cause), "{error}");
        }
    }
}

#[test]
fn stock_lock_rejects_boolean_words_and_unknown_placeholders() {
    for value in ["off", "OFF", "false", "No", "disabled", "0", "null", "on", "true", "default"] {
        assert_rejected("stock-lock", value, "use none");
    }
    for value in ["stock:{sku}", "stock:{}"] {
        assert_rejected("stock-lock", value, "the only placeholder is {id}");
    }
    for value in ["none", "None", "lock", "all-stock", "off:{id}", "{shop}:{id}"] {
        assert_eq!(parse_serve_flag("stock-lock", value), Ok(()));
    }
}

#[test]
fn every_duration_flag_rejects_ambiguous_unit() {
    let flags = find_flags(&cli::command(), "DURATION");
    assert!(flags.len() >= 12, "{flags:?}");
    for (command_path, flag) in flags {
        for value in ["1M", "1 M", "1h30M"] {
            let arguments = command_path.iter().cloned().chain([format!("--{flag}={value}")]);
            let error = cli::command().try_get_matches_from(arguments).unwrap_err().to_string();
            assert!(error.contains("M is ambiguous"), "{command_path:?} --{flag}: {error}");
        }
    }
    for (text, milliseconds) in
        [("1m", 60_000), ("1MIN", 60_000), ("5MS", 5), ("1H 30m", 5_400_000), ("0", 0)]
    {
        assert_eq!(parse_duration(text), Ok(Duration::from_millis(milliseconds)));
    }
}

#[test]
fn key_lock_and_path_flags_reject_invisible_characters() {
    let file_flags = find_flags(cli::command().find_subcommand("serve").unwrap(), "FILE");
    assert!(file_flags.len() >= 13, "{file_flags:?}");
    let name_flags = [
        ("stock-key-prefix", "stock:"),
        ("stock-lock", "stock:{id}"),
        ("zk-root", "/locks"),
        ("zk", "127.0.0.1/chroot"),
        ("lock-path", "door=/door"),
        ("listen", "unix:lockusher.sock"),
        ("admin-listen", "unix:admin.sock"),
    ];
    for (flag, value) in file_flags.iter().map(|(_, flag)| (flag.as_str(), "file")).chain(name_flags) {
        assert_rejected(flag, &format!("{value}\r"), "CRLF");
        assert_rejected(flag, &format!("{value}\u{1b}x"), "control character");
        assert_rejected(flag, &format!("{value} "), "white space");
        assert_rejected(flag, &format!("{value}\u{a0}"), "white space");
    }
    assert_rejected("stock-key-prefix", " stock:", "white space");
    assert_rejected("lock-path", "do\tor=/door", "control character");
    for (flag, value) in
        [("stock-key-prefix", ""), ("stock-key-prefix", "my shop:"), ("lock-path", "a = /a, b=/b")]
    {
        assert_eq!(parse_serve_flag(flag, value), Ok(()));
    }
}
