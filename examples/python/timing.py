"""Python client for examples/timing."""

import os
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
from lockusher.v1.lock_pb2 import AcquireRequest, ReleaseRequest
from lockusher.v1.lock_pb2_grpc import LockServiceStub
from lockusher.v1.stock_pb2 import DecrStockRequest
from lockusher.v1.stock_pb2_grpc import StockServiceStub

channel = grpc.insecure_channel(os.environ["LOCKUSHER_ADDRESS"])
locks, stock = LockServiceStub(channel), StockServiceStub(channel)


def sale() -> None:
    request_id = str(uuid.uuid4())
    stock.DecrStock(
        DecrStockRequest(stock_id="timing", quantity=1, request_id=request_id)
    )


def lock() -> None:
    lease = locks.Acquire(AcquireRequest(name="timing")).lease
    locks.Release(ReleaseRequest(lease_id=lease.lease_id))


def measure(call: Callable[[], None], callers: int, seconds: float) -> str:
    start = time.perf_counter()

    def repeat(_: int) -> list[float]:
        times: list[float] = []
        while (sent := time.perf_counter()) < start + seconds or not times:
            call()
            times.append(time.perf_counter() - sent)
        return times

    with ThreadPoolExecutor(callers) as pool:
        times = sorted(t for part in pool.map(repeat, range(callers)) for t in part)
    rate = len(times) / (time.perf_counter() - start)
    p50, p99 = (1000 * times[len(times) * rank // 100] for rank in (50, 99))
    return f"{rate:.0f} {p50:.2f} {p99:.2f}"


for operation in (sale, lock):
    for caller_count in (1, 100):
        measure(operation, caller_count, float(sys.argv[1]))  # Warms up.
        result = measure(operation, caller_count, float(sys.argv[1]))
        print("python", operation.__name__, caller_count, result)
