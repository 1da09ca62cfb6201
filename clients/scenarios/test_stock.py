import time

import pytest
from harness import Driver, Proxy

BATCHING_LIBRARIES = ["asyncio", "node"]


def test_every_stock_call(driver, name):
    hat, cap = f"{name}-hat", f"{name}-cap"
    steps = [
        ("set_stock", [cap, 5], {}, 5),
        ("set_stock", [hat, 1], {}, 1),
        ("set_stock", [hat, 10], {"expected": 1}, 10),
        ("incr_stock", [hat, 10], {}, 20),
        ("decr_stock", [hat, 4], {"request_id": "sale"}, 16),
        ("refund_stock", [hat, "sale"], {"items": {hat: 1}}, 17),
        ("refund_stock", [hat, "sale"], {}, 20),
        ("reserve_stock", [hat, 5], {"request_id": "first", "ttl": 600}, 15),
        ("update_reservation", [hat, "first"], {"items": {hat: 3}}, 17),
        ("set_stock", [hat, 30], {"overwrite": True, "basis": "on_hand"}, 27),
        ("confirm_reservation", [hat, "first"], {"items": {hat: 2}}, 28),
        ("reserve_stock", [hat, 1], {"request_id": "second"}, 27),
        ("cancel_reservation", [hat, "second"], {}, 28),
        ("adjust_stock", [hat, -8], {"reason": "damaged"}, 20),
        ("set_buyer_limit", [hat, 9], {}, 20),
        ("get_stock", [hat], {}, 20),
    ]
    for method, args, options, expected in steps:
        assert driver.call(method, *args, **options)["remaining"] == expected, method
    cart = driver.call("decr_stock", items={hat: 1, cap: 2}, buyer="ann", request_id="cart")
    assert cart["remaining_by_item"] == {hat: 19, cap: 3}
    assert driver.call("lookup_request", cap, "cart")["buyer"] == "ann"
    reservation_ids = {driver.call("reserve_stock", cap, 1)["request_id"] for _ in range(3)}
    reservations = driver.call("list_reservations", cap, page_size=2)
    assert {reservation["request_id"] for reservation in reservations} == reservation_ids
    assert {item["stock_id"] for item in driver.call("list_stock", name, page_size=1)} == {hat, cap}
    operation = {"get": {"stockId" if driver.library == "node" else "stock_id": hat}}
    assert driver.call("batch_stock", [operation])["results"][0]["get"]["remaining"] == 19
    assert driver.call("accept_rollback")["accepted"] is False
    assert driver.call("delete_stock", hat)["deleted"] is True


def test_empty_items_does_not_refund_the_whole_sale(driver, name):
    driver.call("set_stock", name, 1)
    driver.call("decr_stock", name, 1, request_id="sale")
    assert "items is empty" in driver.get_error("refund_stock", name, "sale", items={})["message"]
    assert driver.call("get_stock", name)["remaining"] == 0


def test_lost_responses(driver, sidecar, cleanup, name):
    proxy = Proxy(sidecar.address)
    client = cleanup.enter_context(Driver(driver.library, proxy.address, max_attempts=40))
    client.call("set_stock", name, 100)

    proxy.drop_count = 1
    sale = client.call("decr_stock", name, 1)
    assert (sale["remaining"], sale["replayed"]) == (99, True)

    proxy.drop_count = 1
    sales = client.start_calls([("decr_stock", [name, 1], {})] * 10)
    assert sorted(sale.wait_for("result")["remaining"] for sale in sales) == list(range(89, 99))
    assert proxy.drop_count == 0

    proxy.drop_count = 1
    client.hold_lock(name).finish()

    proxy.drop_count = 1
    assert client.get_error("delete_stock", name)["type"] == "OutcomeUnknownError"


def test_unknown_outcome_has_the_request_id(driver, sidecar, cleanup, name):
    proxy = Proxy(sidecar.address)
    client = cleanup.enter_context(Driver(driver.library, proxy.address, max_attempts=2))
    client.call("set_stock", name, 5)
    proxy.drop_count = 100
    error = client.get_error("decr_stock", name, 1)
    assert error["type"] == "OutcomeUnknownError"
    assert proxy.drop_count in (98, 99)
    sale = driver.call("decr_stock", name, 1, request_id=error["request_id"])
    assert (sale["remaining"], sale["replayed"]) == (4, True)
    assert client.get_error("get_stock", name)["type"] == "SidecarUnavailableError"


@pytest.mark.parametrize("driver", BATCHING_LIBRARIES, indirect=True)
def test_concurrent_calls_share_batches_of_100(driver, sidecar, name):
    driver.call("set_stock", name, 250)
    batch_count = sidecar.get_call_count("BatchStock")
    sales = driver.start_calls([("decr_stock", [name, 1], {})] * 250)
    assert sorted(sale.wait_for("result")["remaining"] for sale in sales) == list(range(250))
    assert sidecar.get_call_count("BatchStock") == batch_count + 3


@pytest.fixture(scope="module")
def remote_driver(second_sidecar):
    with Driver("python", second_sidecar.address) as driver:
        yield driver


@pytest.mark.parametrize("is_holder_remote", [False, True])
def test_blocked_item_does_not_delay_others(driver, remote_driver, name, is_holder_remote):
    holder = remote_driver if is_holder_remote else driver
    blocked, free = f"{name}-blocked", f"{name}-free"
    for stock_id in (blocked, free):
        driver.call("set_stock", stock_id, 5)
    scope = holder.hold_lock(driver.call("get_stock", blocked)["lock_name"])
    blocked_sale, try_once_sale, free_sale = driver.start_calls(
        ("decr_stock", [stock_id, 1], {"wait": wait})
        for stock_id, wait in [(blocked, 600), (blocked, 0), (free, 600)]
    )
    assert free_sale.wait_for("result")["remaining"] == 4
    assert try_once_sale.wait_for("error")["type"] == "LockBusyError"
    holder.call("set_stock", blocked, 50, overwrite=True, lease_id=scope.lease["lease_id"])
    scope.finish()
    assert blocked_sale.wait_for("result")["remaining"] == 49


def test_oversized_call_does_not_fail_others(driver, name):
    driver.call("set_stock", name, 5)
    oversized, sale = driver.start_calls(
        [("decr_stock", ["x" * 3_000_000, 1], {}), ("decr_stock", [name, 1], {})]
    )
    assert oversized.wait_for("error")["type"] == "InvalidArgumentError"
    assert sale.wait_for("result")["remaining"] == 4


def test_deadline_ends_only_its_own_call(driver, second_sidecar, cleanup, name):
    client = cleanup.enter_context(Driver(driver.library, second_sidecar.address, max_attempts=1000))
    client.call("set_stock", name, 5)
    second_sidecar.pause(cleanup)
    limited_sale, limited_read, sale = client.start_calls(
        [
            ("decr_stock", [name, 1], {"total_timeout": 0.3}),
            ("get_stock", [name], {"total_timeout": 0.3}),
            ("decr_stock", [name, 1], {}),
        ]
    )
    error = limited_sale.wait_for("error")
    assert error["type"] == "OutcomeUnknownError"
    assert limited_read.wait_for("error")["type"] in ("SidecarUnavailableError", "TimeoutError")
    listing_error = client.get_error("list_stock", name, total_timeout=0.1)
    assert listing_error["type"] in ("SidecarUnavailableError", "TimeoutError")
    assert sale.events.empty()
    second_sidecar.resume()
    sale.wait_for("result")
    client.call("decr_stock", name, 1, request_id=error["request_id"])
    assert client.call("get_stock", name)["remaining"] == 3


def test_cancelled_sale_stops_waiting_for_its_item(driver, name):
    driver.call("set_stock", name, 5)
    lock_name = driver.call("get_stock", name)["lock_name"]
    scope = driver.hold_lock(lock_name)
    sale, read = driver.start_calls(
        [("decr_stock", [name, 1], {"wait": 600, "cancellable": True}), ("get_stock", [name], {})]
    )
    read.wait_for("result")
    driver.wait_for_queue_length(lock_name, 1)
    sale.send_command("cancel")
    assert sale.wait_for("error")["type"] == (
        "OutcomeUnknownError" if driver.library == "node" else "Cancelled"
    )
    driver.wait_for_queue_length(lock_name, 0)
    scope.finish()
    assert driver.call("decr_stock", name, 1)["remaining"] == 4


def test_explicit_batch_gets_the_wait_of_its_operations(driver, sidecar, cleanup, name):
    client = cleanup.enter_context(Driver(driver.library, sidecar.address, DRIVER_TIMEOUT="1"))
    driver.call("set_stock", name, 5)
    scope = driver.hold_lock(driver.call("get_stock", name)["lock_name"])
    field = "stockId" if driver.library == "node" else "stock_id"
    wait = "2s" if driver.library == "rust" else {"seconds": 2}
    start_time = time.monotonic()
    batch = client.call("batch_stock", [{"decr": {field: name, "quantity": 1, "wait": wait}}])
    assert batch["results"][0]["refusal"]["reason"] == "LOCK_BUSY"
    assert time.monotonic() - start_time >= 2
    scope.finish()
