//! Random operations through the real script, with dropped replies, compared with [`super::model`].

use std::collections::BTreeMap;

use lockusher::proto::{
    RequestKind as Kind, RequestState as State, stock_operation::Operation,
    stock_result::Result as OperationResult, *,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    client::*,
    model::{Lines, Model, Outcome, Step},
};
use crate::{
    servers::{Fault, Proxy},
    support::{Reason, TestEnvironment, assert_error, millis, wait_until},
};

const ITEMS: [&str; 4] = ["item-a", "item-b", "item-c", "item-d"];
/// Request ids in use at one time. The number is small, so that collisions are frequent.
const ACTIVE_ID_COUNT: u32 = 12;

/// Generates a change to an earlier request, mostly one that exists and with its own items.
fn generate_change(rng: &mut StdRng, model: &Model, first_id: u32) -> Step {
    let target_state = if rng.random_ratio(1, 3) { State::Applied } else { State::Reserved };
    let mut candidates = Vec::from_iter((0..10).map(|_| {
        let id = (first_id + rng.random_range(0..ACTIVE_ID_COUNT)).to_string();
        (ITEMS[rng.random_range(0..ITEMS.len())].to_owned(), id)
    }));
    let index = candidates.iter().position(|(item, id)| {
        model.find_request(item, id).is_some_and(|request| request.state == target_state)
    });
    let (item, id) = candidates.swap_remove(index.unwrap_or(0));
    let is_update = target_state == State::Reserved && rng.random_ratio(2, 3) || rng.random_ratio(1, 10);
    let own_lines = model.find_request(&item, &id).map(|request| &request.lines).filter(|_| !is_update);
    let mut lines = Lines::new();
    for name in ITEMS {
        let percentage = own_lines.map_or(40, |own_lines| if own_lines.contains_key(name) { 70 } else { 3 });
        if rng.random_ratio(percentage, 100) {
            lines.insert(name.into(), [1, 1, 1, 2, 3][rng.random_range(0..5)]);
        }
    }
    let change_index = rng.random_range(0..4);
    if is_update || lines.is_empty() {
        Step::Update { item, id, lines, update_id: ["", "u1", "u2", "u3"][change_index].into() }
    } else if target_state == State::Reserved && rng.random_ratio(4, 5) || rng.random_ratio(1, 10) {
        Step::PartialConfirm { item, id, lines }
    } else {
        Step::PartialRefund { item, id, lines, refund_id: format!("r{change_index}") }
    }
}

fn generate_step(rng: &mut StdRng, first_id: u32) -> Step {
    let [item, second, third] = [(); 3].map(|()| ITEMS[rng.random_range(0..ITEMS.len())].to_owned());
    let id = (first_id + rng.random_range(0..ACTIVE_ID_COUNT)).to_string();
    let maybe_id = if rng.random_ratio(1, 6) { String::new() } else { id.clone() };
    let quantity = rng.random_range(1..=2);
    match rng.random_range(0..100) {
        percentile @ 0..50 => {
            let size = [1, 1, 2, 3][rng.random_range(0..4)];
            let lines = [item, second, third].into_iter().take(size).map(|item| (item, quantity)).collect();
            let buyer = ["", "ann", "ann", "bob"][rng.random_range(0..4)].into();
            let (kind, id) = if percentile < 28 { (Kind::Sale, maybe_id) } else { (Kind::Reservation, id) };
            Step::Take { kind, lines, id, buyer }
        }
        50..56 => Step::Restock { item, quantity, id: maybe_id },
        percentile @ 56..58 => {
            let (delta, buyer) =
                ([-quantity, quantity][percentile % 2], ["", "ann"][rng.random_range(0..2)].into());
            Step::Adjust { item, delta, id: maybe_id, buyer }
        }
        percentile @ 58..66 => {
            let expected = (percentile < 60).then(|| rng.random_range(0..3));
            Step::Set {
                item,
                quantity: rng.random_range(0..12) / rng.random_range(1..=3),
                id: maybe_id,
                expected,
                overwrite: percentile > 61,
                basis: [
                    StockBasis::Unspecified,
                    StockBasis::Available,
                    StockBasis::OnHand,
                    StockBasis::OnHand,
                ][rng.random_range(0..4)],
            }
        }
        percentile @ 66..96 => Step::Transition {
            to: [State::Refunded, State::Cancelled, State::Applied][percentile % 3],
            item,
            id,
        },
        96..99 => Step::Limit { item, limit: [0, 0, 3, 6][rng.random_range(0..4)] },
        _ => Step::Delete { item },
    }
}

fn build_order(lines: &Lines, id: &str, buyer: &str) -> DecrStockRequest {
    let order = match &Vec::from_iter(lines.iter().rev().map(|(item, &quantity)| (&**item, quantity)))[..] {
        &[(item, quantity)] => build_sale(item, quantity, id),
        items => build_cart(items, id),
    };
    DecrStockRequest { buyer: buyer.into(), ..order }
}

fn build_operation(step: &Step) -> Operation {
    fn list_lines(lines: &Lines) -> Vec<(&str, i64)> {
        lines.iter().rev().map(|(item, &quantity)| (&**item, quantity)).collect()
    }
    match step.clone() {
        Step::Take { kind: Kind::Sale, lines, id, buyer } => {
            Operation::Decr(build_order(&lines, &id, &buyer))
        }
        Step::Take { lines, id, buyer, .. } => {
            Operation::Reserve(build_reservation(build_order(&lines, &id, &buyer), None))
        }
        Step::Restock { item, quantity, id } => Operation::Incr(build_restock(&item, quantity, &id)),
        Step::Set { item, quantity, id, expected, overwrite, basis } => Operation::Set(SetStockRequest {
            request_id: id,
            expected,
            overwrite,
            basis: basis.into(),
            ..build_set(&item, quantity)
        }),
        Step::Transition { to: State::Refunded, item, id } => {
            Operation::Refund(build_request!(RefundStockRequest, item, id))
        }
        Step::Transition { to: State::Cancelled, item, id } => {
            Operation::Cancel(build_request!(CancelReservationRequest, item, id))
        }
        Step::Transition { item, id, .. } => {
            Operation::Confirm(build_request!(ConfirmReservationRequest, item, id))
        }
        Step::Update { item, id, lines, update_id } => {
            Operation::Update(build_update(&item, &id, &list_lines(&lines), &update_id))
        }
        Step::PartialConfirm { item, id, lines } => {
            Operation::Confirm(build_partial_confirm(&item, &id, &list_lines(&lines)))
        }
        Step::PartialRefund { item, id, lines, refund_id } => {
            Operation::Refund(build_partial_refund(&item, &id, &list_lines(&lines), &refund_id))
        }
        Step::Adjust { item, delta, id, buyer } => {
            Operation::Adjust(AdjustStockRequest { buyer, ..build_adjustment(&item, delta, &id) })
        }
        Step::Limit { item, limit } => {
            Operation::SetBuyerLimit(SetBuyerLimitRequest { stock_id: item, limit, ..Default::default() })
        }
        Step::Delete { item } => {
            Operation::Delete(DeleteStockRequest { stock_id: item, ..Default::default() })
        }
    }
}

fn to_outcome(result: OperationResult) -> Outcome {
    let (remaining, by_item, detail) = match result {
        OperationResult::Decr(r) => (r.remaining, r.remaining_by_item, r.replayed.to_string()),
        OperationResult::Reserve(r) => (r.remaining, r.remaining_by_item, r.replayed.to_string()),
        OperationResult::Update(r) => (r.remaining, r.remaining_by_item, r.replayed.to_string()),
        OperationResult::Adjust(r) => (r.remaining, [].into(), r.replayed.to_string()),
        OperationResult::Incr(r) => (r.remaining, [].into(), r.replayed.to_string()),
        OperationResult::Set(r) => (r.remaining, [].into(), r.replayed.to_string()),
        OperationResult::Confirm(r) => (r.remaining, [].into(), r.replayed.to_string()),
        OperationResult::Refund(r) => (r.remaining, [].into(), r.outcome().as_str_name().into()),
        OperationResult::Cancel(r) => (r.remaining, [].into(), r.outcome().as_str_name().into()),
        OperationResult::SetBuyerLimit(r) => (r.remaining, [].into(), String::new()),
        OperationResult::Delete(r) => (None, [].into(), r.deleted().to_string()),
        OperationResult::Refusal(error) => return Err(error.reason),
        read => panic!("no read was sent: {read:?}"),
    };
    Ok((remaining.into_iter().chain(Lines::from_iter(by_item).into_values()).collect(), detail))
}

/// Steps for one call, with the model's outcomes. A cart's transition takes a second round trip, so it comes last.
fn generate_batch(rng: &mut StdRng, model: &mut Model, first_id: u32) -> Vec<(Step, Outcome)> {
    let mut call: Vec<(Step, Outcome)> = Vec::new();
    for _ in 0..rng.random_range(1..30) {
        let repeat = call.last().filter(|_| rng.random_ratio(1, 8)).map(|(step, _)| step.clone());
        let step = repeat.unwrap_or_else(|| match rng.random_ratio(1, 4) {
            true => generate_change(rng, model, first_id),
            false => generate_step(rng, first_id),
        });
        let is_last = match &step {
            Step::Transition { item, id, .. }
            | Step::Update { item, id, .. }
            | Step::PartialConfirm { item, id, .. }
            | Step::PartialRefund { item, id, .. } => {
                model.find_request(item, id).is_some_and(|request| request.lines.keys().ne([item]))
            }
            _ => false,
        };
        call.push((step.clone(), model.apply(&step)));
        if is_last {
            break;
        }
    }
    call
}

/// Makes a reservation with a 1 ms `ttl`, and waits until it is restored.
async fn expire_one_reservation(client: &StockClient, model: &mut Model, id: &str) {
    let (lines, buyer) = (Lines::from([(ITEMS[0].into(), 1), (ITEMS[1].into(), 1)]), "cy");
    let is_reserved =
        client.reserve(build_reservation(build_order(&lines, id, buyer), millis(1))).await.is_ok();
    let step = Step::Take { kind: Kind::Reservation, lines, id: id.into(), buyer: buyer.into() };
    assert_eq!(is_reserved, model.apply(&step).is_ok());
    if is_reserved {
        model.expire_reservation(ITEMS[0], id);
        for item in &ITEMS[..2] {
            wait_until("the expiry", async || {
                client.get_levels(item).await.1 == model.sum_quantities(item, State::Reserved)
            })
            .await;
        }
    }
}

async fn check_invariants(environment: &TestEnvironment, client: &StockClient, model: &Model, first_id: u32) {
    let (mut replayed, mut logged_reserved) = (BTreeMap::<String, i64>::new(), BTreeMap::new());
    for entry in read_log(environment.redis(), LOG).await {
        let sum = replayed.entry(entry["stock_id"].clone()).or_default();
        *sum += entry["change"].parse::<i64>().unwrap();
        assert_eq!(sum.to_string(), entry["remaining"]);
        logged_reserved.insert(entry["stock_id"].clone(), entry["reserved"].parse::<i64>().unwrap());
    }
    for name in ITEMS {
        let Some(item) = model.items.get(name) else {
            assert_error(client.get(name).await, Reason::UnknownStock);
            continue;
        };
        let (remaining, reserved) = client.get_levels(name).await;
        assert_eq!((remaining, reserved), (item.remaining, model.sum_quantities(name, State::Reserved)));
        assert_eq!(client.get(name).await.unwrap().shortfall, item.shortfall);
        assert_eq!(
            item.supplied,
            remaining + reserved - item.shortfall + model.sum_quantities(name, State::Applied)
        );
        assert_eq!((replayed[name], logged_reserved[name]), (remaining, reserved));
        let reservations = client.list_all_reservations(name, 3).await;
        assert_eq!(reservations.iter().map(|reservation| reservation.quantity).sum::<i64>(), reserved);
        for id in (first_id..first_id + ACTIVE_ID_COUNT).map(|id| id.to_string()) {
            let (expected, actual) = (model.find_request(name, &id), client.lookup(name, &id).await.unwrap());
            assert_eq!(
                actual.state(),
                expected.map_or(State::NotFound, |request| request.state),
                "{name} {id}"
            );
            for line in actual.refunded_items.iter().filter(|_| actual.state() == State::Applied) {
                assert_eq!(line.quantity, expected.unwrap().refunded[&line.stock_id], "{name} {id}");
            }
        }
    }
}

/// `LOCKUSHER_TEST_SEED` sets the random seed.
#[tokio::test]
async fn script_matches_model_and_conserves_units() {
    let seed = std::env::var("LOCKUSHER_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, mut model) = (StdRng::seed_from_u64(seed), Model::default());
    let environment = TestEnvironment::with_redis().await;
    let proxy = Proxy::start(environment.redis().address()).await.unwrap();
    // Without locks to wait for, a call's operations reach the script in their order.
    let serve = environment.sidecar_builder().flag("--redis", format!("redis://{}", proxy.address()));
    let sidecar = serve.args(["--stock-lock", "none", "--stock-log"]).start().await;
    let client = StockClient::at(&sidecar);

    let mut applied_change_counts = [0; 4];
    for round in 0..1500 {
        let call = generate_batch(&mut rng, &mut model, round * 2);
        let reply_drop_trigger = (round % 20 == 7).then(|| proxy.on_request("item-", Fault::DropResponses));
        let drop_reply = async {
            if let Some(request) = reply_drop_trigger {
                request.wait_for_match().await.unwrap();
                // Redis has one thread, so this mostly returns after the batch has run.
                environment.redis().query::<()>(&["PING"]).await.unwrap();
                proxy.heal();
            }
        };
        let (results, ()) =
            tokio::join!(client.batch(call.iter().map(|(step, _)| build_operation(step))), drop_reply);
        for ((step, expected), result) in call.iter().zip(results.unwrap()) {
            assert_eq!(&to_outcome(result), expected, "seed {seed}, round {round}: {step:?}");
            let index = match step {
                Step::Update { .. } => 0,
                Step::PartialConfirm { .. } => 1,
                Step::PartialRefund { .. } => 2,
                Step::Adjust { .. } => 3,
                _ => continue,
            };
            applied_change_counts[index] += u32::from(expected.is_ok());
        }
        if round % 100 == 50 {
            expire_one_reservation(&client, &mut model, &(round * 2 + ACTIVE_ID_COUNT).to_string()).await;
        }
        if round % 50 == 49 {
            check_invariants(&environment, &client, &model, round * 2).await;
        }
    }
    assert!(applied_change_counts.iter().all(|&count| count > 20), "{applied_change_counts:?}");
    assert!(proxy.accepted_connections() > 30, "every lost reply costs a connection");
}
