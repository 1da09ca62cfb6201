//! Golden tests of the interfaces and stored formats that users depend on.
//!
//! Each test observes a running binary and compares the result with a file in `expected/`. A line of such a
//! file is one fact, so a compatible change only adds lines, and a removed line is a breaking change. Prose
//! (comments, help text, error messages) is not recorded.
//!
//! `UPDATE_GOLDEN` regenerates the files. Its value is `1` for the binary that Cargo built, or the absolute
//! path of another binary, such as a release:
//!
//! ```sh
//! UPDATE_GOLDEN=1 cargo test --test it golden::
//! ```

mod api;
mod cli;
mod descriptors;
mod format_v1;
mod json;
mod metrics;
mod redis_data;
mod znodes;

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::{Sidecar, SidecarBuilder, build_program_command};

const UPDATE_VARIABLE: &str = "UPDATE_GOLDEN";

fn get_data_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/golden").join(relative_path)
}

/// Returns the binary that `UPDATE_GOLDEN` names, if its value is a path.
fn get_external_binary() -> Option<PathBuf> {
    env::var_os(UPDATE_VARIABLE).filter(|value| value != "1").map(PathBuf::from)
}

/// Builds a command line for the binary under observation.
fn build_command(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command =
        build_program_command(get_external_binary().unwrap_or(env!("CARGO_BIN_EXE_lockusher").into()));
    command.args(args);
    command
}

/// Starts the binary under observation. A fixed `--owner` keeps the host name out of the results.
async fn start_sidecar(serve: SidecarBuilder) -> Sidecar {
    let sidecar = Sidecar::spawn(build_command(serve.flag("--owner", "host-1").command().get_args())).await;
    sidecar.wait_until_ready().await;
    sidecar
}

/// Compares `actual_lines` with `expected/<file_name>`, or overwrites that file if `UPDATE_GOLDEN` is set.
#[track_caller]
fn assert_matches_golden_file(file_name: &str, actual_lines: impl IntoIterator<Item = String>) {
    let path = get_data_path("expected").join(file_name);
    let actual = String::from_iter(actual_lines.into_iter().map(|line| line + "\n"));
    assert!(!actual.is_empty(), "no lines were recorded for {file_name}");
    if env::var_os(UPDATE_VARIABLE).is_some() {
        return fs::write(path, actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    let format_difference = |marker: char, left: &str, right: &str| {
        let unmatched = left.lines().filter(|line| !right.lines().any(|other| other == *line));
        String::from_iter(unmatched.map(|line| format!("{marker} {line}\n")))
    };
    assert!(
        actual == expected,
        "the binary differs from {}:\n{}{}A removed line (-) breaks existing users. If lines were only added (+) \
         or reordered, run: {UPDATE_VARIABLE}=1 cargo test --test it golden::",
        path.display(),
        format_difference('-', &expected, &actual),
        format_difference('+', &actual, &expected),
    );
}
