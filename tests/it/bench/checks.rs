//! The benchmark's checks detect violations.

use std::{cell::Cell, rc::Rc};

use lockusher::cli::bench::{
    driver::RunControl,
    expected_stock::ExpectedStock,
    failure::Failure,
    lock_checker::{LockClient, run_lock_clients},
    names::{ItemDistribution, NameStyle, Names},
};

use super::curator::Curator;
use crate::support::{TEST_TIMEOUT, TestEnvironment, wait_until};

fn generate_single_name() -> Names {
    Names::new(NameStyle::Plain, ItemDistribution::Count(1), 1, 1)
}

/// A broken lock that grants every request immediately.
struct AlwaysGrantClient {
    permits: u32,
    token: Rc<Cell<i64>>,
    token_increment: i64,
}

impl LockClient for AlwaysGrantClient {
    async fn acquire(&mut self, _: &[String], tokens: &mut Vec<i64>) -> Result<(), Failure> {
        tokens.push(self.token.replace(self.token.get() + self.token_increment));
        Ok(())
    }

    async fn release(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    fn permits(&self) -> u32 {
        self.permits
    }
}

async fn run_until_violation(permits: &[u32], token_increment: i64) -> String {
    let token = Rc::new(Cell::new(7));
    let lock_clients =
        permits.iter().map(|&permits| AlwaysGrantClient { permits, token: token.clone(), token_increment });
    let report = run_lock_clients(
        lock_clients.collect(),
        generate_single_name(),
        &RunControl { duration: TEST_TIMEOUT, ..RunControl::default() },
    )
    .await;
    report.outcome.violation.expect("the check passed")
}

#[tokio::test]
async fn check_fails_when_holders_exceed_permits() {
    for (permits, expected) in [
        (&[1, 1][..], "had 2 holders, and allows 1"),
        (&[2, 2, 2], "had 3 holders, and allows 2"),
        (&[u32::MAX, 1], "had 2 holders, and allows 1"),
        (&[1, u32::MAX], "had 2 holders, and allows 1"),
    ] {
        let actual = run_until_violation(permits, 1).await;
        assert!(actual.ends_with(expected), "{actual}");
    }
}

#[tokio::test]
async fn check_fails_when_fencing_token_does_not_increase() {
    assert!(run_until_violation(&[1], 0).await.ends_with("went from 7 to 7"));
    assert!(run_until_violation(&[1], -1).await.ends_with("went from 7 to 6"));
}

#[tokio::test]
async fn expected_stock_range_covers_only_writes_with_unknown_outcome() {
    let expected_stock = ExpectedStock::new(generate_single_name(), 100);
    for (change, response) in [(-10, Ok(())), (5, Ok(())), (-2, Err(())), (1, Err(()))] {
        assert_eq!(expected_stock.track_write(&[0], change, async { response }).await, response);
    }
    let accepted: Vec<_> = (0..200).filter(|&actual| expected_stock.verify(0, actual).is_ok()).collect();
    assert_eq!(accepted, [93, 94, 95, 96]);
}

#[test]
fn zipf_selection_frequency_is_inverse_to_rank() {
    let names = Names::new(NameStyle::Plain, ItemDistribution::Count(3), 1, 1).with_zipf(1.0);
    let mut counts = [0_u32; 3];
    (0..110_000).for_each(|_| counts[names.select_index(0)] += 1);
    // The tolerance is 12 standard deviations.
    for (actual, expected) in counts.into_iter().zip([60_000, 30_000, 20_000]) {
        assert!(actual.abs_diff(expected) < 2_000, "{counts:?}");
    }
}

#[tokio::test]
async fn curator_peer_reports_overlapping_holders_only_without_lock() {
    let environment = TestEnvironment::with_redis().await;
    let mut curator = Curator::start(&environment.zookeeper.address().to_string()).await.unwrap();
    let expected_stock = ExpectedStock::new(generate_single_name(), 1_000);
    let key = expected_stock.names.get_name(0);
    environment.redis().query::<()>(&["SET", &key, "1000"]).await.unwrap();
    let (path, port) = (environment.path("lock"), environment.redis().address().port());
    let sale_options =
        format!("path={path} callers=8 wait=60000 redis={port} key={}", expected_stock.names.prefix);

    let locked =
        curator.run(&format!("lock=classic calls=40 {sale_options}"), Some(&expected_stock)).await.unwrap();
    assert_eq!((locked.operations, locked.outcome.violation), (40, None));
    assert_eq!(environment.redis().query::<i64>(&["GET", &key]).await.unwrap(), 960);
    expected_stock.verify(0, 960).unwrap();

    // While Redis pauses writes, every caller blocks inside its critical section.
    environment.redis().query::<()>(&["CLIENT", "PAUSE", "60000", "WRITE"]).await.unwrap();
    let resume = async {
        wait_until("two callers to wait", async || {
            environment
                .redis()
                .get_info_field("blocked_clients")
                .await
                .is_some_and(|count| count.parse::<u32>().unwrap() >= 2)
        })
        .await;
        environment.redis().query::<()>(&["CLIENT", "UNPAUSE"]).await.unwrap();
    };
    let options = format!("lock=none calls=8 {sale_options}");
    let (unlocked, ()) = tokio::join!(curator.run(&options, Some(&expected_stock)), resume);
    assert_eq!(unlocked.unwrap().outcome.violation.as_deref(), Some("a lock had too many holders"));
}
