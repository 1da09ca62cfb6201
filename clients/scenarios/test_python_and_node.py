"""`close` and automatic batching, which the Rust library does not have."""

import pytest
from harness import Driver, Proxy, wait_until

LIBRARIES = ["python", "asyncio", "node"]
pytestmark = pytest.mark.parametrize("driver", LIBRARIES, indirect=True)


def test_close_reports_the_unknown_outcome(driver, sidecar, cleanup, name):
    proxy = Proxy(sidecar.address)
    client = cleanup.enter_context(Driver(driver.library, proxy.address, max_attempts=1000))
    client.call("set_stock", name, 5)
    proxy.drop_count = 1000
    sale = client.start_call("decr_stock", name, 1)
    wait_until(lambda: driver.call("get_stock", name)["remaining"] == 4)
    client.call("close")
    error = sale.wait_for("error")
    assert error["type"] == "OutcomeUnknownError"
    assert driver.call("decr_stock", name, 1, request_id=error["request_id"])["replayed"]


def test_close_ends_leases_and_waits(driver, sidecar, cleanup, name):
    client = cleanup.enter_context(Driver(driver.library, sidecar.address))
    holder = driver.hold_lock(name)
    # A call within the fairness window would share the holder's znode.
    wait_until(lambda: driver.call("inspect_lock", name)["holders"])
    scope, waiter = client.hold_lock(f"{name}-held"), client.start_call("lock", name)
    driver.wait_for_queue_length(name, 1)
    candidate = client.start_call("run_as_leader", name)
    client.call("close")
    assert scope.wait_for("error")["type"] == "LeaseLostError"
    assert waiter.wait_for("error")["type"] == "SidecarUnavailableError"
    assert candidate.wait_for("error")["type"] != "Cancelled"
    driver.hold_lock(f"{name}-held").finish()
    holder.finish()


def test_cancellation_inside_a_batch_leaves_the_other_calls(driver, second_sidecar, cleanup, name):
    client = cleanup.enter_context(Driver(driver.library, second_sidecar.address))
    client.call("set_stock", name, 5)
    second_sidecar.pause(cleanup)
    cancelled_read, *sales = client.start_calls(
        [("get_stock", [name], {"cancellable": True})] + [("decr_stock", [name, 1], {})] * 3
    )
    # The batch is sent before this call times out.
    client.get_error("get_stock", name, total_timeout=0.1)
    cancelled_read.send_command("cancel")
    assert cancelled_read.wait_for("error")["type"] == "Cancelled"
    second_sidecar.resume()
    assert sorted(sale.wait_for("result")["remaining"] for sale in sales) == [2, 3, 4]
