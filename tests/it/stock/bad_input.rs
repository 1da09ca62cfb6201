//! Bad input gets an error that names the cause, and changes nothing.

use lockusher::{
    model::limits::{MAX_CART_LINES, MAX_ID_BYTES, MAX_QUANTITY},
    proto::{stock_operation::Operation, stock_result::Result as OperationResult, *},
};

use super::client::*;
use crate::support::{Reason, TestEnvironment, assert_error, millis, seconds};

#[tokio::test]
async fn invalid_field_is_named_and_rest_of_batch_succeeds() {
    let (_environment, _sidecar, client) = start_with_stock(&[("hat", 100)]).await;
    let oversized_id = "x".repeat(MAX_ID_BYTES + 1);
    let build_valid_sale = || build_sale("hat", 1, "");
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    let sales = [
        ("stock_id", build_sale("", 1, "")),
        ("stock_id", build_sale(&oversized_id, 1, "")),
        ("stock_id", build_cart(&[], "")),
        ("quantity", build_sale("hat", 0, "")),
        ("quantity", build_sale("hat", -1, "")),
        ("quantity", build_sale("hat", i64::MAX, "")),
        ("quantity", build_sale("hat", i64::MIN, "")),
        ("request_id", build_sale("hat", 1, &oversized_id)),
        ("buyer", DecrStockRequest { buyer: oversized_id.clone(), ..build_valid_sale() }),
        ("wait", DecrStockRequest { wait: negative, ..build_valid_sale() }),
        ("items", DecrStockRequest { items: build_lines(&[("hat", 1)]), ..build_valid_sale() }),
        ("items", build_cart(&[("hat", 1); MAX_CART_LINES + 1], "")),
        ("items.stock_id", build_cart(&[("hat", 1), ("", 1)], "")),
        ("items.quantity", build_cart(&[("hat", 2), ("hat", -1)], "")),
        ("items.quantity", build_cart(&[("hat", MAX_QUANTITY), ("hat", 1)], "")),
    ];
    for (field, request) in &sales {
        assert_error(client.decr(request.clone()).await, Reason::InvalidArgument).assert_mentions(field);
    }
    let other_operations = [
        ("quantity", Operation::Incr(build_restock("hat", 0, ""))),
        ("quantity", Operation::Incr(build_restock("hat", MAX_QUANTITY, ""))),
        ("quantity", Operation::Set(build_set("cap", -1))),
        (
            "overwrite",
            Operation::Set(SetStockRequest { expected: Some(1), overwrite: true, ..build_set("hat", 1) }),
        ),
        ("ttl", Operation::Reserve(build_reservation(build_valid_sale(), millis(0)))),
        ("ttl", Operation::Reserve(build_reservation(build_valid_sale(), negative))),
        ("ttl", Operation::Reserve(build_reservation(build_valid_sale(), seconds(31 * 24 * 3600)))),
        ("request_id", Operation::Refund(build_request!(RefundStockRequest, "hat", ""))),
        (
            "limit",
            Operation::SetBuyerLimit(SetBuyerLimitRequest {
                stock_id: "hat".into(),
                limit: -1,
                ..Default::default()
            }),
        ),
    ];
    let (fields, invalid): (Vec<_>, Vec<_>) = sales
        .into_iter()
        .map(|(field, request)| (field, Operation::Decr(request)))
        .chain(other_operations)
        .unzip();
    let results = client
        .batch(invalid.into_iter().flat_map(|invalid| [invalid, Operation::Decr(build_valid_sale())]))
        .await
        .unwrap();
    for (field, pair) in fields.iter().zip(results.chunks(2)) {
        let [OperationResult::Refusal(error), OperationResult::Decr(_)] = pair else {
            panic!("{field}: {pair:?}")
        };
        assert_eq!((&*error.reason, &*error.metadata["field"]), ("INVALID_ARGUMENT", *field));
    }
    assert_eq!(client.get_levels("hat").await, (100 - fields.len() as i64, 0));
}

#[tokio::test]
async fn unknown_item_is_not_created_implicitly() {
    let (environment, _sidecar, client) = start_with_stock(&[]).await;
    assert_error(client.sell("ghost", 1, "a").await, Reason::UnknownStock).assert_mentions("ghost");
    assert_error(client.incr(build_restock("ghost", 1, "a")).await, Reason::UnknownStock);
    assert_error(client.get("ghost").await, Reason::UnknownStock);
    assert_error(client.refund("ghost", "a").await, Reason::UnknownStock);
    assert_error(client.limit("ghost", 1).await, Reason::UnknownStock);
    assert_eq!(list_keys(environment.redis(), "*ghost*").await, [""; 0]);
}

#[tokio::test]
async fn corrupt_counter_is_not_modified() {
    let (environment, _sidecar, client) = start_with_stock(&[("hat", 100)]).await;
    let corrupt_values = [
        "",
        "five",
        "1.5",
        "1e3",
        " 5",
        "05",
        "-0",
        "0x10",
        "nan",
        "5\0",
        "9007199254740992",
        "9223372036854775807",
    ];
    for value in corrupt_values {
        set_counter(environment.redis(), "junk", value).await;
        let results =
            client.batch(["junk", "hat"].map(|item| Operation::Decr(build_sale(item, 1, "")))).await.unwrap();
        assert!(
            matches!(&results[..], [OperationResult::Refusal(error), OperationResult::Decr(_)] if error.reason == "STOCK_CORRUPT"),
            "{value:?}"
        );
        assert_error(client.get("junk").await, Reason::StockCorrupt);
        assert_error(client.incr(build_restock("junk", 1, "")).await, Reason::StockCorrupt);
        assert_error(
            client.set(SetStockRequest { overwrite: true, ..build_set("junk", 1) }).await,
            Reason::StockCorrupt,
        );
        assert_error(client.delete("junk").await, Reason::StockCorrupt);
        assert_eq!(get_counter(environment.redis(), "junk").await.unwrap(), value);
    }
    environment.redis().query::<()>(&["RPUSH", "stock:list", "5"]).await.unwrap();
    assert_error(client.set(build_set("list", 1)).await, Reason::StockCorrupt);
}

#[tokio::test]
async fn max_quantities_are_exact() {
    let (environment, _sidecar, client) = start_with_stock(&[("dust", MAX_QUANTITY)]).await;
    assert_eq!(client.sell("dust", 1, "a").await.unwrap().remaining(), MAX_QUANTITY - 1);
    assert_eq!(get_counter(environment.redis(), "dust").await.unwrap(), (MAX_QUANTITY - 1).to_string());
    assert_eq!(client.sell("dust", 1, "a").await.unwrap().remaining(), MAX_QUANTITY - 1);
    assert_error(client.incr(build_restock("dust", 2, "")).await, Reason::InvalidArgument);
    client.incr(build_restock("dust", 1, "")).await.unwrap();
    assert_error(client.refund("dust", "a").await, Reason::InvalidArgument).assert_mentions("past the limit");
    client.reserve(build_reservation(build_sale("dust", MAX_QUANTITY - 2, "b"), None)).await.unwrap();
    assert_eq!(client.get_levels("dust").await, (2, MAX_QUANTITY - 2));
}

#[tokio::test]
async fn unicode_and_special_character_ids_are_distinct_items() {
    let longest = "é".repeat(MAX_ID_BYTES / 2);
    let ids = ["商品", "🎩", "a/b", "a b", " a", "A", "a", "..", "{x}", "}", "*", "a\n\0", &longest];
    let (_environment, _sidecar, client) = start_with_stock(&ids.map(|id| (id, 5))).await;
    for id in ids {
        assert_eq!(client.sell(id, 1, id).await.unwrap().remaining(), 4, "{id:?}");
        assert_eq!(client.get(id).await.unwrap().lock_name, format!("stock:{id}"));
    }
}

#[tokio::test]
async fn stock_id_cannot_address_internal_keys() {
    let (_environment, _sidecar, client) = start_with_flags(&["--stock-key-prefix", ""], &[("hat", 1)]).await;
    client.sell("hat", 1, "a").await.unwrap();
    assert_error(client.delete("lockusher.v1:requests:hat").await, Reason::InvalidArgument)
        .assert_mentions("reserved");
    assert_eq!(client.list_all("", 0).await.len(), 1);
}

#[tokio::test]
async fn sidecar_without_redis_returns_stock_disabled() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    assert_error(StockClient::at(&sidecar).get("hat").await, Reason::StockDisabled)
        .assert_mentions("--redis");
}
