"""Provokes each typed error on real servers. Those that need TLS or a proxy are in the other modules."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from harness import BASE_ENVIRONMENT, LIBRARIES, REPOSITORY_ROOT, Driver, Sidecar, wait_until


def assert_error(error, expected_type, **expected_details):
    assert error["type"] == expected_type, error
    assert error["reason"].replace("_", "") + "ERROR" == expected_type.upper(), error
    assert expected_details.items() <= error["details"].items(), error


def start_server(cleanup, *command):
    command = ["setpriv", "--pdeathsig", "KILL", *command]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=BASE_ENVIRONMENT)
    cleanup.enter_context(server)
    cleanup.callback(server.kill)
    return server


def kill_server(server):
    server.kill()
    server.wait()


def start_clients(cleanup, sidecar):
    """Returns a driver for each library. They don't retry, so they report transient errors."""
    return [cleanup.enter_context(Driver(library, sidecar.address, max_attempts=1)) for library in LIBRARIES]


def assert_all_fail(clients, specification, expected_type, **expected_details):
    """Makes the call twice at once through each client, so that stock calls are batched. Returns the errors."""
    calls = [call for client in clients for call in client.start_calls([specification] * 2)]
    errors = [call.wait_for("error") for call in calls]
    for error in errors:
        assert_error(error, expected_type, **expected_details)
    return errors


def read_server_reasons():
    source = (REPOSITORY_ROOT / "src/model/error.rs").read_text()
    variants = re.findall(
        r"^    (\w+),$", re.search(r"enum Reason \{(.*?)\}", source, re.DOTALL)[1], re.MULTILINE
    )
    return {re.sub(r"\B([A-Z])", r"_\1", variant).upper() for variant in variants}


def test_every_reason_has_an_error_type(driver):
    page = (REPOSITORY_ROOT / "docs/api.md").read_text()
    documented_reasons = set(re.findall(r"^\| `\w+` \| `(\w+)` \| \d{3} ", page, re.MULTILINE))
    assert "LOCK_BUSY" in documented_reasons
    assert documented_reasons == read_server_reasons()
    assert documented_reasons - set(driver.call("list_error_reasons")) == set()


def test_every_reason_is_expected_by_a_scenario():
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    expected_types = {name.upper() for name in re.findall(r'"(\w+)Error"', source)}
    assert {
        reason for reason in read_server_reasons() if reason.replace("_", "") not in expected_types
    } == set()


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_rejected_requests(driver, name, is_concurrent):
    limited = f"{name}-limited"
    for stock_id in (name, limited):
        driver.call("set_stock", stock_id, 10)
    driver.call("set_buyer_limit", limited, 1)
    driver.call("reserve_stock", name, 1, request_id="open")
    driver.call("reserve_stock", name, 1, request_id="sold")
    driver.call("confirm_reservation", name, "sold")
    driver.call("refund_stock", name, "blocked")
    cases = [
        ("decr_stock", [name, 9], {}, "InsufficientStockError", {"remaining": "8", "quantity": "9"}),
        ("decr_stock", [name, 0], {}, "InvalidArgumentError", {"field": "quantity"}),
        ("decr_stock", [name, 2], {"request_id": "sold"}, "RequestIdReusedError", {"stock_id": name}),
        ("decr_stock", [name, 1], {"request_id": "blocked"}, "SaleCancelledError", {"stock_id": name}),
        ("decr_stock", [name, 1], {"lease_id": "ended"}, "LeaseLostError", {}),
        ("decr_stock", [limited, 2], {"buyer": "ann"}, "BuyerLimitReachedError", {"limit": "1"}),
        ("get_stock", [f"{name}-missing"], {}, "UnknownStockError", {}),
        ("set_stock", [name, 1], {}, "StockExistsError", {"remaining": "8"}),
        ("set_stock", [name, 1], {"expected": 0}, "StockChangedError", {"remaining": "8"}),
        ("set_stock", [name, 1], {"overwrite": True}, "OpenReservationsError", {"reserved": "1"}),
        ("cancel_reservation", [name, "sold"], {}, "ReservationConfirmedError", {}),
        ("confirm_reservation", [name, "missing"], {}, "UnknownReservationError", {}),
        ("refund_stock", [name, "missing"], {"items": {name: 1}}, "UnknownSaleError", {}),
        ("refund_stock", [name, "sold"], {"items": {name: 2}}, "QuantityExceededError", {"limit": "1"}),
        ("force_release", [name, 1], {}, "NoSuchHolderError", {}),
    ]
    calls = driver.start_calls(case[:3] for case in cases) if is_concurrent else None
    for index, (method, args, options, expected_type, expected_details) in enumerate(cases):
        error = calls[index].wait_for("error") if calls else driver.get_error(method, *args, **options)
        assert_error(error, expected_type, **expected_details)


def test_zookeeper_errors(cleanup, tmp_path):
    home = os.getenv("ZOOKEEPER_HOME")
    class_path = f"{home}/lib/*:{home}/*" if home else "/usr/share/java/zookeeper.jar"
    java_flags = [
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        "-Dzookeeper.preAllocSize=1024",
        "-cp",
        class_path,
    ]
    zookeeper = start_server(
        cleanup, "java", *java_flags, Path(__file__).with_name("SeededZooKeeper.java"), tmp_path
    )
    port = next(int(line) for line in zookeeper.stdout if line.strip().isdigit())
    sidecar = cleanup.enter_context(Sidecar("serve", "--zk", f"127.0.0.1:{port}", "--zk-root", "/locks"))
    cleanup.callback(sidecar.process.kill)
    clients = start_clients(cleanup, sidecar)

    assert_all_fail(clients, ("lock", ["mutex"], {"wait": 0}), "LockBusyError", name="mutex")
    assert_all_fail(clients, ("force_release", ["mutex", 1], {}), "ForeignHolderError")
    details = {"name": "latch", "child": "curator-latch-0000000000", "recipe": "curator-latch"}
    assert_all_fail(clients, ("lock", ["latch"], {}), "IncompatibleRecipeError", **details)
    for error in assert_all_fail(clients, ("lock", ["read-only"], {}), "ZooKeeperDeniedError"):
        assert "/locks/read-only" in error["message"]
    assert_all_fail(clients, ("lock", ["free"], {}), "TokensExhaustedError")
    kill_server(zookeeper)
    assert_all_fail(clients, ("lock", ["free"], {"wait": 0}), "ZooKeeperUnavailableError")


def test_redis_errors(serve_arguments, cleanup, name, tmp_path):
    # The bound socket reserves the port while Redis is down. With SO_REUSEADDR, Redis can still listen on it.
    reservation = cleanup.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = str(reservation.getsockname()[1])

    def start_redis():
        program = os.getenv("REDIS_SERVER", "redis-server")
        redis = start_server(
            cleanup, program, "--bind", "127.0.0.1", "--port", port, "--dir", tmp_path, "--save", ""
        )
        assert any("Ready to accept" in line for line in redis.stdout)
        return redis

    def run_redis_command(*words):
        assert subprocess.check_output(["redis-cli", "-p", port, *words], text=True) == "OK\n"

    redis = start_redis()
    arguments = [
        "--zk-root",
        f"/{name}",
        "--redis",
        f"redis://127.0.0.1:{port}",
        "--stock-log",
        "--stock-log-limit",
        "2",
    ]
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments[:3], *arguments))
    clients = start_clients(cleanup, sidecar)
    sale = ("decr_stock", ["hat", 1], {})

    run_redis_command("SET", "stock:cap", "many")
    assert_all_fail(clients, ("get_stock", ["cap"], {}), "StockCorruptError", stock_id="cap")

    clients[0].call("set_stock", "hat", 5)
    run_redis_command("SAVE")
    clients[0].call("decr_stock", "hat", 1)
    assert_all_fail(clients, sale, "LimitReachedError", limit="2")

    kill_server(redis)
    assert_all_fail(clients, ("get_stock", ["hat"], {}), "RedisUnavailableError")
    for error in assert_all_fail(
        clients, ("decr_stock", ["hat", 1], {"request_id": "order"}), "OutcomeUnknownError"
    ):
        assert error["request_id"] == "order"

    # Redis loads the snapshot, which lacks the sale.
    start_redis()
    wait_until(lambda: clients[0].get_error("decr_stock", "hat", 1)["type"] != "OutcomeUnknownError")
    assert_all_fail(clients, sale, "StockRolledBackError", stock_id="hat")


def test_drain_rejects_waiters(drivers, serve_arguments, cleanup, name):
    holder = drivers["python"].hold_lock(name)
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments, "--fairness-window", "0s"))
    waiters = [client.start_call("lock", name) for client in start_clients(cleanup, sidecar)]
    drivers["python"].wait_for_queue_length(name, len(waiters))
    sidecar.process.terminate()
    for waiter in waiters:
        assert_error(waiter.wait_for("error"), "ShuttingDownError")
    holder.finish()
