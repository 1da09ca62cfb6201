"""Measures the Python clients, then runs bench.ts. Every sale has a request id. Started by clients/bench."""

import asyncio
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from harness import BASE_ENVIRONMENT, Sidecar

import lockusher
from lockusher.v1.stock_pb2 import DecrStockRequest
from lockusher.v1.stock_pb2_grpc import StockServiceStub

WARMUP_SECONDS = 1
ROUND_SECONDS = 0.25
ROUND_COUNT = 16


def create_stub_sale(channel):
    decr_stock = StockServiceStub(channel).DecrStock
    return lambda: decr_stock(
        DecrStockRequest(stock_id="hat", quantity=1, request_id=os.urandom(16).hex()), timeout=15
    )


async def count_thread_sales(sell, caller_count, deadline):
    def run_caller(_):
        sale_count = 0
        while time.monotonic() < deadline:
            sell()
            sale_count += 1
        return sale_count

    with ThreadPoolExecutor(caller_count) as executor:
        return sum(executor.map(run_caller, range(caller_count)))


async def count_task_sales(sell, caller_count, deadline):
    async def run_caller():
        sale_count = 0
        while time.monotonic() < deadline:
            await sell()
            sale_count += 1
        return sale_count

    return sum(await asyncio.gather(*(run_caller() for _ in range(caller_count))))


async def measure_rate(count_sales, sell, caller_count, seconds):
    start_time = time.monotonic()
    sale_count = await count_sales(sell, caller_count, start_time + seconds)
    return sale_count / (time.monotonic() - start_time)


async def measure_rounds(count_sales, sell_functions, caller_count):
    """Returns each function's rate in each round. The order alternates, so that drift favours neither."""
    rates = {sell: [] for sell in sell_functions}
    for sell in sell_functions:
        await measure_rate(count_sales, sell, caller_count, WARMUP_SECONDS)
    for index in range(ROUND_COUNT):
        for sell in sell_functions[:: -1 if index % 2 else 1]:
            rates[sell].append(await measure_rate(count_sales, sell, caller_count, ROUND_SECONDS))
    return rates.values()


def print_row(name, caller_count, stub_rates, library_rates):
    rates = [round(statistics.median(rates)) for rates in (stub_rates, library_rates)]
    ratios = [rate / stub_rate for stub_rate, rate in zip(stub_rates, library_rates, strict=True)]
    low, median, high = (f"{ratio:.2f}" for ratio in statistics.quantiles(ratios))
    print(name, caller_count, *rates, median, f"{low}-{high}", sep="\t", flush=True)


async def print_python_rates(address):
    client, async_client = lockusher.Client(address), lockusher.AsyncClient(address)
    client.set_stock("hat", 10**12)
    options = [("grpc.enable_http_proxy", 0)]
    for name, count_sales, channel, library in [
        ("python", count_thread_sales, grpc.insecure_channel(address, options), client),
        ("asyncio", count_task_sales, grpc.aio.insecure_channel(address, options), async_client),
    ]:
        sell_functions = [create_stub_sale(channel), lambda library=library: library.decr_stock("hat", 1)]
        for caller_count in (1, 100):
            print_row(name, caller_count, *await measure_rounds(count_sales, sell_functions, caller_count))


with Sidecar("dev") as sidecar:
    print("client\tcallers\tstubs\tlibrary\tratio\tquartiles", flush=True)
    asyncio.run(print_python_rates(sidecar.address))
    command = ["node", "bench.ts", sidecar.address, *map(str, (WARMUP_SECONDS, ROUND_SECONDS, ROUND_COUNT))]
    output = subprocess.check_output(command, cwd=os.environ["INSTALL_DIRECTORY"], env=BASE_ENVIRONMENT)
    for line in output.splitlines():
        print_row("node", *json.loads(line))
