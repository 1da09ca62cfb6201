//! Every test that the documentation cites exists.

use std::{env, fs};

use super::{get_repository_root, list_pages};
use crate::support::{build_program_command, run};

/// A lowercase identifier with this many words is a test name: no field or setting has so many.
const MIN_TEST_NAME_WORDS: usize = 5;

/// Returns the test names and test module paths in `text`.
fn find_citations(text: &str) -> impl Iterator<Item = &str> {
    let tokens = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    tokens.filter(|token| {
        let is_path = token.split_once("::").is_some_and(|(module, _)| {
            !module.is_empty() && get_repository_root().join("tests/it").join(module).is_dir()
        });
        let is_metric_or_label = token.starts_with("lockusher_") || token.starts_with("__");
        let is_name = token.split('_').count() >= MIN_TEST_NAME_WORDS && !is_metric_or_label;
        (is_path || is_name) && !token.contains(|c: char| c.is_ascii_uppercase())
    })
}

/// Whether `citation` consists of complete, consecutive segments of `test_path`.
fn is_citation_of(citation: &str, test_path: &str) -> bool {
    format!("::{test_path}::").contains(&format!("::{}::", citation.trim_matches(':')))
}

#[tokio::test]
async fn every_cited_test_exists() {
    let mut list_command = build_program_command(env::current_exe().unwrap());
    list_command.arg("--list");
    let listing = run(list_command).await.expect_success();
    let test_paths = Vec::from_iter(listing.lines().filter_map(|line| line.strip_suffix(": test")));

    let (mut citation_count, mut missing) = (0, Vec::new());
    for page in list_pages().into_iter().chain(["ARCHITECTURE.md".into()]) {
        for citation in find_citations(&fs::read_to_string(get_repository_root().join(&page)).unwrap()) {
            citation_count += 1;
            if !test_paths.iter().any(|test_path| is_citation_of(citation, test_path)) {
                missing.push(format!("{page}: {citation}"));
            }
        }
    }
    assert!(citation_count >= 50, "only {citation_count} citations were found");
    assert!(missing.is_empty(), "these cited tests do not exist:\n{}", missing.join("\n"));
}
