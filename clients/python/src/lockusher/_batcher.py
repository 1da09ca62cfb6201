"""Combines the stock calls of one event loop iteration into `BatchStock` calls."""

import asyncio
import math
import time
from collections import Counter
from typing import Any

import grpc

from ._retry import Call
from ._transport import Transport, create_error, decode_error
from .errors import InvalidArgumentError, LockBusyError, SidecarUnavailableError
from .v1 import stock_pb2

# The sidecar schedules a larger batch as bulk work.
_MAX_BATCH_SIZE = 100
_MIN_SPLIT_SIZE = 64

# The future's result is the response, or None if the call must be sent by itself.
_Entry = tuple[Call[Any], asyncio.Future[Any]]


class Batcher:
    """A batch responds only when all its operations have, so each tries its item's lock once.

    An operation that finds the lock busy then waits in a call of its own. No batch waits for another.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._queue: list[_Entry] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._blocked_items: Counter[str] = Counter()

    async def send_call(self, call: Call[Any]) -> Any:
        request = call.request
        if (
            not call.batch_field
            or getattr(request, "lease_id", None)
            or request.stock_id in self._blocked_items
        ):
            return await self._transport.send_call(call)
        future: asyncio.Future[Any] = asyncio.Future()
        self._queue.append((call, future))
        if len(self._queue) == 1:
            # The first caller flushes the queue. A callback would cost a single call another loop iteration.
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                future.cancel()
                raise
            finally:
                self._flush_queue()
        try:
            response = await (future if call.deadline == math.inf else _wait_until_deadline(call, future))
        except LockBusyError:
            self._blocked_items[request.stock_id] += 1
            try:
                return await self._transport.send_call(call)
            finally:
                self._blocked_items -= Counter([request.stock_id])
        return await self._transport.send_call(call) if response is None else response

    def _flush_queue(self) -> None:
        entries = [entry for entry in self._queue if not entry[1].cancelled()]
        self._queue = []
        if len(entries) == 1:
            entries[0][1].set_result(None)
            return
        size = _MAX_BATCH_SIZE
        if not self._tasks and len(entries) >= _MIN_SPLIT_SIZE:
            # With two pending batches, this process handles one while the sidecar handles the other.
            size = min(size, (len(entries) + 1) // 2)
        for start in range(0, len(entries), size):
            task = asyncio.create_task(self._send_batch(entries[start : start + size]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _send_batch(self, entries: list[_Entry]) -> None:
        request = stock_pb2.BatchStockRequest()
        add_operation = request.operations.add
        for call, _ in entries:
            operation = getattr(add_operation(), call.batch_field)
            operation.CopyFrom(call.request)
            if call.is_write:
                # This sets `wait` to zero, instead of leaving it unset.
                operation.wait.Clear()
        outcomes: list[Any]
        try:
            response = await self._transport.start_call("BatchStock", request, self._transport.timeout)
            outcomes = [_decode_result(result) for result in response.results]
        except grpc.RpcError as rpc_error:
            # One oversized operation fails the whole batch, and must not fail the other calls.
            is_invalid = isinstance(decode_error(rpc_error), InvalidArgumentError)
            outcomes = [None if is_invalid else decode_error(rpc_error) for _ in entries]
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # The channel is closed.
            outcomes = [SidecarUnavailableError("the client is closed") for _ in entries]
        for (_, future), outcome in zip(entries, outcomes, strict=True):
            if future.cancelled():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)


async def _wait_until_deadline(call: Call[Any], future: asyncio.Future[Any]) -> Any:
    try:
        return await asyncio.wait_for(future, call.deadline - time.monotonic())
    except TimeoutError:
        raise SidecarUnavailableError("no response within total_timeout") from None


def _decode_result(result: stock_pb2.StockResult) -> Any:
    field = result.WhichOneof("result")
    if field == "refusal":
        return create_error(result.refusal.reason, result.refusal.message, result.refusal.metadata)
    return getattr(result, field) if field else None
