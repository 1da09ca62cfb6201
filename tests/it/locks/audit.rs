//! The log of force-releases and lost leases.

use lockusher::proto::AcquireRequest;

use super::client::*;
use crate::support::{TestEnvironment, build_lockusher_command, millis, run};

#[tokio::test]
async fn force_release_is_logged_on_both_sidecars_with_escaped_text() {
    let environment = TestEnvironment::new().await;
    for format in ["text", "json"] {
        let builder = configure_long_session(&environment).env("RUST_LOG", "").flag("--log-format", format);
        let ([a, b], name) = (start_sidecars(builder).await, format!("door-{format}"));
        let lease = a.acquire_grant(build_with_owner(&name, "billing\u{9b}")).await.lease;
        let token = lease.fencing_token.to_string();
        let mut command = build_lockusher_command(["locks", "force-release", &name, "--token", &token]);
        command.args(["--address", &b.address, "--reason", "ticket 7\nERROR forged \u{1b}[2J"]);
        command.env("SUDO_USER", "alice");
        run(command).await.expect_success();

        for (sidecar, message) in [(&b, "force-release requested"), (&a, "lease force-released")] {
            sidecar.wait_for_log(message).await;
            let log = sidecar.stderr();
            let line = log.lines().find(|line| line.contains(message)).unwrap();
            let expected = [&name, "billing", &token, "alice@", "ticket 7", "forged"];
            assert!(expected.iter().all(|part| line.contains(part)), "{line}");
            assert!(log.chars().all(|c| c == '\n' || !c.is_control()), "{log:?}");
            assert!(!log.contains(&lease.lease_id));
        }
    }
}

#[tokio::test]
async fn lost_leases_are_logged_at_limited_rate_and_released_leases_are_not() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().env("RUST_LOG", "").start().await;
    sidecar.release(&sidecar.acquire("released").await).await;
    let grants = (0..200).map(|index| {
        let request =
            AcquireRequest { ttl: millis(200), ..build_with_owner(&format!("job-{index}"), "worker") };
        sidecar.acquire_grant(request)
    });
    let grants = futures_util::future::join_all(grants).await;
    sidecar.wait_for_gauge("leases_lost_total", 200).await;

    let log = sidecar.stderr();
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains("lease lost")));
    assert!((20..=40).contains(&lines.len()), "{log}");
    assert!(
        lines.iter().all(|line| ["job-", "worker", "expired"].iter().all(|part| line.contains(part))),
        "{log}"
    );
    assert!(!grants.iter().any(|grant| log.contains(&grant.lease.lease_id)));
}
