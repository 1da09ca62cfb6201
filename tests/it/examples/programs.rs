//! Builds and runs the example programs.

use std::{process::Command, sync::Once};

use crate::support::build_program_command;

pub const EXAMPLES_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// Builds every language's examples once. It has no timeout, because a first build can exceed `TEST_TIMEOUT`.
pub fn build_examples() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        for language in ["python", "node", "go", "java"] {
            run_to_success(build_program_command(format!("{EXAMPLES_DIRECTORY}/{language}/build")));
        }
    });
}

/// Runs `command` with no timeout, asserts that it succeeds, and returns its stdout.
#[track_caller]
pub fn run_to_success(mut command: Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}
