"""Responses that a real sidecar does not send on demand."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import TIMEOUT, Driver

from lockusher.v1 import lock_pb2, lock_pb2_grpc, stock_pb2_grpc


class MockSidecar(lock_pb2_grpc.LockServiceServicer, stock_pb2_grpc.StockServiceServicer):
    """Grants a lease with a ttl of 1 s and never renews it. Fails each sale with the next of `reasons`."""

    def __init__(self):
        self.grant_delay = 0
        self.elapsed_seconds = 0
        self.reasons = []

    def Hold(self, request, context):
        is_cancelled = threading.Event()
        context.add_callback(is_cancelled.set)
        time.sleep(self.grant_delay)
        lease = lock_pb2.Lease(
            name=request.name, ttl={"seconds": 1}, elapsed={"seconds": self.elapsed_seconds}
        )
        yield lock_pb2.HoldResponse(lease=lease)
        is_cancelled.wait(2 * TIMEOUT)

    def Release(self, request, context):
        return lock_pb2.ReleaseResponse()

    def DecrStock(self, request, context):
        if reason := self.reasons.pop(0):
            context.set_trailing_metadata([("lockusher-reason", reason)])
        context.abort(grpc.StatusCode.INTERNAL, "injected failure")


@pytest.fixture
def mock():
    return MockSidecar()


@pytest.fixture
def client(driver, mock, cleanup):
    server = grpc.server(ThreadPoolExecutor(4))
    lock_pb2_grpc.add_LockServiceServicer_to_server(mock, server)
    stock_pb2_grpc.add_StockServiceServicer_to_server(mock, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    cleanup.callback(server.stop, None)
    return cleanup.enter_context(Driver(driver.library, f"127.0.0.1:{port}"))


def test_grant_delayed_into_the_stop_margin_starts_no_work(client, mock, name):
    mock.grant_delay = 0.81
    assert client.get_error("lock", name)["type"] == "LeaseLostError"


def test_fast_sidecar_clock_does_not_extend_the_deadline(client, mock, name):
    mock.elapsed_seconds = 3600
    error = client.hold_lock(name).wait_for("error")
    assert (error["type"], "no renewal" in error["message"]) == ("LeaseLostError", True)


def test_unknown_reason_does_not_resolve_an_unknown_outcome(client, mock, name):
    # A status with no reason leaves the outcome unknown, as a broken connection does.
    mock.reasons = [None, "INTERNAL", "INTERNAL"]
    error = client.get_error("decr_stock", name, 1, request_id="order")
    assert (error["type"], error["request_id"]) == ("OutcomeUnknownError", "order")
    assert client.get_error("decr_stock", name, 1)["type"] in ("LockusherError", "OtherError")
