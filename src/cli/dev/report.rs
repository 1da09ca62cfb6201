//! Parses the servers' status reports.

/// Returns the value of the `name:value` line in the output of Redis's `INFO` or ZooKeeper's `srvr`.
pub fn parse_report_field(report: &str, name: &str) -> Option<String> {
    report.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}
