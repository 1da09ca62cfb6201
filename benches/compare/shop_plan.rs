//! The rows of the `shop` and `isolation` sections.

use crate::{
    isolation::BackgroundLoad,
    plan::{Probe, Row, System::*, build_row},
};

fn build_shop_row(id: &str, title: &str, workload: &str) -> Row {
    build_row(&format!("shop/{id}"), title, &format!("{workload} --protocol tonic")).repeated()
}

pub fn build_shop_rows() -> Vec<Row> {
    let fleet = build_shop_row("fleet", "a fleet of sidecars starts to sell one item", "sale");
    let fleet = Row { probe: Some(Probe::Fleet), ..fleet.with_peers(&[NoStockLock]) };
    build_sale_rows().into_iter().chain(build_lock_rows()).chain([fleet]).collect()
}

fn build_sale_rows() -> Vec<Row> {
    let loads = [
        ("1", "1 caller", 1, 1, &[NoStockLock][..], &[][..]),
        ("100", "100 callers", 100, 1, &[NoStockLock], &[Curator]),
        ("32-sidecars", "32 sidecars with 1 caller each", 32, 32, &[NoStockLock, Lua], &[]),
    ];
    let rows = loads.into_iter().flat_map(|(suffix, load, caller_count, sidecars, peers, catalog_peers)| {
        let build_variant = |id: &str, items: &str, flags: &str| Row {
            probe: Some(Probe::Sales),
            sidecars,
            reference_id: (!flags.is_empty()).then(|| format!("shop/one-item-{suffix}")),
            ..build_shop_row(
                &format!("{id}-{suffix}"),
                &format!("sales of {items}, {load}"),
                &format!("sale -c {caller_count} {flags}"),
            )
        };
        [
            build_variant("one-item", "one item", "").with_peers(peers),
            build_variant("catalog", "50,000 items", "--items 50000")
                .with_peers(peers)
                .with_peers(catalog_peers),
            build_variant("zipf", "50,000 items (Zipf)", "--items 50000 --zipf 1"),
        ]
    });
    rows.collect()
}

fn build_lock_rows() -> Vec<Row> {
    let single_caller_loads = [
        ("alone", "1 caller, one lock", "lock -c 1"),
        ("alone-new-names", "1 caller, a new name each time", "lock -c 1 --items new"),
    ];
    let single_caller_rows = single_caller_loads.into_iter().flat_map(|(id, title, workload)| {
        let delayed = build_shop_row(&format!("{id}-1ms"), &format!("{title}, 1 ms round trip"), workload);
        [build_shop_row(id, title, workload), Row { has_network_delay: true, ..delayed }]
            .map(|row| row.with_peers(&[Etcd]))
    });
    let semaphore =
        build_shop_row("semaphore", "100 callers, a semaphore with 1,000 permits", "counted --size 1000");
    let rows = single_caller_rows.chain([
        build_shop_row("new-names", "100 callers, a new name each time", "lock --items new")
            .with_peers(&[Etcd]),
        build_shop_row(
            "lock-32-sidecars",
            "one lock, 32 sidecars or sessions with 1 caller each",
            "lock -c 32",
        )
        .with_sidecars(32)
        .with_peers(&[Curator]),
        build_shop_row("own-locks", "100 callers, a lock each", "lock --items each"),
        Row { reference_id: Some("shop/own-locks".into()), ..semaphore },
    ]);
    rows.collect()
}

pub fn build_isolation_rows() -> Vec<Row> {
    let loads = [
        ("idle", "no other load", BackgroundLoad::Idle),
        ("batch", "a BatchStock of 10,000 items", BackgroundLoad::Batch),
        ("list-stock", "350 ListStock callers over 5,000 items", BackgroundLoad::ListStock),
        ("list-locks", "1,000 ListLocks callers over 5,000 locks", BackgroundLoad::ListLocks),
        ("blocked-item", "100 carts a second with one locked item", BackgroundLoad::BlockedItem),
        ("expiry-backlog", "expired reservations on 500 locked items", BackgroundLoad::ExpiryBacklog),
    ];
    let rows = loads.map(|(id, title, load)| Row {
        probe: Some(Probe::Isolation(load)),
        ..build_row(&format!("isolation/{id}"), &format!("beside {title}"), "sale --protocol tonic")
    });
    let overload =
        build_row("isolation/overload", "carts of 100 items at 10 times the peak rate", "cart --size 100");
    rows.into_iter().chain([Row { probe: Some(Probe::Overload), ..overload }]).collect()
}
