use lockusher::proto::{AcquireRequest, ReserveStockRequest};
use serde_json::{Value, json};

use super::client;
use crate::{
    servers::{Fault, Proxy},
    support::*,
};

/// Runs a command, and returns its output lines with whitespace collapsed.
pub async fn run_table_command(sidecar: &Sidecar, args: &[&str]) -> Vec<String> {
    let output = run(client(sidecar, args)).await.expect_success();
    output.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

fn parse_json(output: &str) -> Value {
    serde_json::from_str(output).unwrap()
}

#[tokio::test]
async fn locks_commands_list_inspect_watch_and_force_release() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let mut watch = Peer::spawn(client(&sidecar, &["locks", "watch", "door"]));
    assert!(watch.read_line().await.ends_with("free"));
    let script = "echo $LOCKUSHER_FENCING_TOKEN; exec sleep 100";
    let mut job =
        Peer::spawn(client(&sidecar, &["run", "--owner", "cron", "door", "--", "sh", "-c", script]));
    let token = job.read_line().await;
    while !watch.read_line().await.ends_with(&format!("held by cron (token {token})")) {}

    assert_eq!(run_table_command(&sidecar, &["locks", "list"]).await, ["NAME HOLDING WAITING", "door 1 0"]);
    assert_eq!(run_table_command(&sidecar, &["locks", "list", "gate"]).await.len(), 1);
    let holders = run_table_command(&sidecar, &["locks", "inspect", "door"]).await;
    assert!(holders[1].starts_with(&format!("holds cron exclusive {token} ")), "{holders:?}");
    let lock =
        parse_json(&run(client(&sidecar, &["locks", "inspect", "door", "--json"])).await.expect_success());
    assert_eq!(lock["holders"][0]["fencingToken"], token);

    let error =
        run(client(&sidecar, &["locks", "force-release", "door", "--token", "1"])).await.expect_failure();
    assert!(error.contains("NO_SUCH_HOLDER"), "{error}");
    run(client(&sidecar, &["locks", "force-release", "door", "--token", &token])).await.expect_success();
    assert_eq!(job.wait_for_exit().await.code(), Some(76));
    while !watch.read_line().await.ends_with("free") {}
    assert_eq!(run_table_command(&sidecar, &["locks", "inspect", "door"]).await, [r#""door" is free"#]);
}

#[tokio::test]
async fn control_characters_in_names_and_owners_are_escaped() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let text = "门\u{1b}[2J\u{9b}\n\tx";
    sidecar
        .acquire_with(AcquireRequest { name: text.into(), owner: text.into(), ..Default::default() })
        .await
        .unwrap();
    for args in [
        &["locks", "list"][..],
        &["locks", "list", "--json"],
        &["locks", "inspect", text],
        &["locks", "inspect", text, "--json"],
        &["run", "--wait", "0", text, "--", "true"],
    ] {
        let result = run(client(&sidecar, args)).await;
        let output = result.stdout + &result.stderr;
        let is_escaped = output.lines().count() <= 2 && output.chars().all(|c| c == '\n' || !c.is_control());
        assert!(is_escaped && output.contains('门'), "{args:?}: {output:?}");
    }
}

#[tokio::test]
async fn stock_commands_set_add_take_get_and_list() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    for (args, row) in [
        (&["stock", "set", "7", "5"][..], "7 5 no"),
        (&["stock", "add", "7", "3"], "7 8 no"),
        (&["stock", "take", "7", "2", "--request-id", "order-1"], "7 6 no"),
        (&["stock", "take", "7", "2", "--request-id", "order-1"], "7 6 yes"),
        (&["stock", "set", "7", "4", "--expected", "6"], "7 4 no"),
        (&["run", "stock:7", "--", "lockusher", "stock", "set", "7", "3", "--overwrite", "--held"], "7 3 no"),
        (&["stock", "get", "7"], "7 3 0 stock:7"),
        (&["stock", "list"], "7 3 0"),
    ] {
        assert_eq!(run_table_command(&sidecar, args).await[1..], [row], "{args:?}");
    }
    for (args, expected_text) in [
        (&["stock", "set", "7", "9"][..], "STOCK_EXISTS"),
        (&["stock", "take", "7", "-1"], "quantity"),
        (&["stock", "take", "7", "1", "--held"], "lockusher run"),
        (&["stock", "get", "8"], "UNKNOWN_STOCK"),
    ] {
        let error = run(client(&sidecar, args)).await.expect_failure();
        assert!(error.contains(expected_text), "{args:?}: {error}");
    }
    let short =
        parse_json(&run(client(&sidecar, &["stock", "take", "7", "9", "--json"])).await.expect_failure());
    assert_eq!(short["reason"], "INSUFFICIENT_STOCK");
    let sold =
        parse_json(&run(client(&sidecar, &["stock", "take", "7", "3", "--json"])).await.expect_success());
    assert_eq!(sold, json!({"remaining": "0"}));
}

#[tokio::test]
async fn stock_set_takes_basis_and_prints_shortfall() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    run_table_command(&sidecar, &["stock", "set", "7", "5"]).await;
    let reservation = ReserveStockRequest { stock_id: "7".into(), quantity: 4, ..Default::default() };
    sidecar.stock().reserve_stock(reservation).await.unwrap();
    let error = run(client(&sidecar, &["stock", "set", "7", "1", "--overwrite"])).await.expect_failure();
    assert!(error.contains("OPEN_RESERVATIONS") && error.contains("--basis"), "{error}");
    let recount = ["stock", "set", "7", "1", "--overwrite", "--basis", "on-hand"];
    for args in [&recount[..], &["stock", "get", "7"], &["stock", "list"]] {
        let rows = run_table_command(&sidecar, args).await;
        assert!(rows[1].starts_with("7 0 ") && rows[2].starts_with("Shortfall: 3 "), "{rows:?}");
    }
}

#[tokio::test]
async fn stock_write_with_unknown_outcome_prints_generated_request_id() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    let proxy = Proxy::start(environment.redis().address()).await.unwrap();
    let proxied =
        environment.sidecar_builder().flag("--redis", format!("redis://{}", proxy.address())).start().await;
    let trigger = proxy.on_request("order-mug", Fault::DropResponses);
    run_table_command(&sidecar, &["stock", "set", "order-mug", "5"]).await;

    let take = run(client(&proxied, &["stock", "take", "order-mug", "2", "--json"]));
    let kill_after_sale = async {
        trigger.wait_for_match().await.unwrap();
        wait_until("the sale", async || {
            environment.redis().query::<i64>(&["GET", "stock:order-mug"]).await.unwrap() == 3
        })
        .await;
        drop(proxied);
    };
    let error = parse_json(&tokio::join!(take, kill_after_sale).0.expect_failure());
    let request_id = error["metadata"]["request_id"].as_str().unwrap();
    assert!(error["message"].as_str().unwrap().contains(request_id), "{error}");
    let retry =
        run_table_command(&sidecar, &["stock", "take", "order-mug", "2", "--request-id", request_id]).await;
    assert_eq!(retry[1], "order-mug 3 yes");
}

#[tokio::test]
async fn wrong_address_error_names_remedy() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let unused_address = format!("unix:{}", sidecar.directory().join("nobody.sock").display());
    for (address, expected_text) in [(&unused_address, "lockusher dev"), (&sidecar.admin_address, "--listen")]
    {
        let error =
            run(build_lockusher_command(["locks", "list", "--address", address])).await.expect_failure();
        assert!(error.contains(expected_text), "{error}");
    }
}
