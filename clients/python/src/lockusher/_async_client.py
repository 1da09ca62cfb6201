"""The asyncio client."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Self, TypeVar, Unpack

import grpc

from ._batcher import Batcher
from ._lease import (
    EXPIRY_MESSAGE,
    RELEASE_TIMEOUT,
    Lease,
    LeaseTracker,
    LockOptions,
    build_hold_call,
    build_reentry_call,
)
from ._methods import PAGE_FIELDS, Methods
from ._retry import REELECTION_REASONS, Call, Response, RetryState, get_backoff
from ._transport import ClientOptions, Transport, decode_error
from .errors import LockusherError, SidecarUnavailableError
from .v1 import lock_pb2

Result = TypeVar("Result")
Attempt = Callable[[Call[Any]], Awaitable[Result]]


class AsyncClient(Methods):
    """A connection to a sidecar, for the event loop that creates it. It batches concurrent stock calls."""

    def __init__(self, address: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._transport = Transport(grpc.aio, address, options)
        self._batcher = Batcher(self._transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection, which ends its leases."""
        await self._transport.close()

    @asynccontextmanager
    async def lock(
        self, name: str | Sequence[str], *, parent: Lease | None = None, **options: Unpack[LockOptions]
    ) -> AsyncIterator[Lease]:
        """Holds one lock, or several atomically, for an `async with` block. `parent` re-enters a held lock.

        A loss cancels the block, which then raises `LeaseLostError`.
        """
        call = build_hold_call(name, options)
        async with AsyncExitStack() as cleanup:
            if parent:
                grant = (await self._run_call(build_reentry_call(call.request, parent))).lease
                await self._release_lease(grant.lease_id)
                lease = Lease(grant, parent._tracker)
            else:
                lease = await self._retry_call(call, lambda _: self._start_hold(call, cleanup))
            lease.check()
            loop = asyncio.get_running_loop()
            scope = asyncio.timeout(None)
            is_running = True

            def cancel_block() -> None:
                if is_running:
                    scope.reschedule(0)

            try:
                async with scope:
                    # Another thread can detect the loss, in `lease.check()`.
                    with lease._tracker.listen_for_loss(lambda: loop.call_soon_threadsafe(cancel_block)):
                        yield lease
            except TimeoutError:
                if not scope.expired():
                    raise
            finally:
                is_running = False
            lease.check()

    async def run_as_leader(
        self, name: str, work: Callable[[Lease], Awaitable[Result]], *, owner: str = ""
    ) -> Result:
        """Runs `work` under the lock `name`, and again after each loss, until it ends as the leader."""
        while True:
            is_leader = False
            try:
                async with self.lock(name, owner=owner) as lease:
                    try:
                        return await work(lease)
                    finally:
                        is_leader = lease.remaining > 0
            except LockusherError as error:
                if is_leader or error.reason not in REELECTION_REASONS:
                    raise
            await asyncio.sleep(get_backoff(1))

    async def watch_lock(self, name: str) -> AsyncIterator[lock_pb2.WatchLockResponse]:
        """Yields a lock's holders now and after each change."""
        stream = self._transport.start_call("WatchLock", lock_pb2.WatchLockRequest(name=name))
        try:
            async for message in stream:
                yield message
        except grpc.RpcError as error:
            raise decode_error(error) from None
        except asyncio.CancelledError:
            if not self._is_cancelled_by_close():
                raise
            raise SidecarUnavailableError("the client is closed") from None
        finally:
            stream.cancel()

    async def _start_hold(self, call: Call[Any], cleanup: AsyncExitStack) -> Lease:
        start_time = time.monotonic()
        stream = self._transport.start_call("Hold", call.request)
        cleanup.callback(stream.cancel)
        timeout = self._transport.get_timeout(call) if call.request.HasField("wait") else None
        try:
            async with asyncio.timeout(timeout):
                message = await stream.read()
        except TimeoutError:
            stream.cancel()
            raise SidecarUnavailableError(f"no response to Hold within {timeout} s") from None
        if not message:
            raise SidecarUnavailableError("the Hold stream ended")
        tracker = LeaseTracker(message.lease, start_time)
        # A loss leaves the stream open: cancelling it would free the lock before the work has stopped.
        cleanup.callback(asyncio.create_task(_track_lease(tracker, stream)).cancel)
        cleanup.push_async_callback(self._release_lease, tracker.lease_id)
        cleanup.callback(tracker.mark_lost, "it was released")
        return Lease(message.lease, tracker)

    async def _release_lease(self, lease_id: str) -> None:
        # If this fails, the end of the stream releases the lock. A closed channel raises UsageError.
        with suppress(grpc.RpcError, grpc.aio.UsageError):
            request = lock_pb2.ReleaseRequest(lease_id=lease_id)
            await self._transport.start_call("Release", request, RELEASE_TIMEOUT)

    def _run_call(self, call: Call[Response]) -> Coroutine[Any, Any, Response]:
        # Retries are not batched, so that they get their full `wait`.
        return self._retry_call(call, self._batcher.send_call, self._transport.send_call)

    async def _retry_call(
        self, call: Call[Any], run_attempt: Attempt[Result], run_retry: Attempt[Result] | None = None
    ) -> Result:
        retry = None
        while True:
            try:
                return await run_attempt(call)
            except grpc.RpcError as rpc_error:
                error = decode_error(rpc_error)
            except LockusherError as attempt_error:
                error = attempt_error
            except asyncio.CancelledError:
                if not self._is_cancelled_by_close():
                    raise
                error = SidecarUnavailableError("the client is closed")
            retry = retry or RetryState(call, self._transport.max_attempts)
            await asyncio.sleep(retry.handle_error(error))
            if self._transport.is_closed:
                retry.raise_final_error(error)
            run_attempt = run_retry or run_attempt

    def _is_cancelled_by_close(self) -> bool:
        """gRPC raises `CancelledError` from each pending call when its channel is closed."""
        task = asyncio.current_task()
        return self._transport.is_closed and task is not None and not task.cancelling()

    async def _iterate_pages(self, call: Call[Any]) -> AsyncIterator[Any]:
        while True:
            page = await self._run_call(call)
            for entry in getattr(page, PAGE_FIELDS[call.method]):
                yield entry
            if not page.next_page_token:
                return
            call.request.page_token = page.next_page_token


async def _track_lease(tracker: LeaseTracker, stream: Any) -> None:
    loop = asyncio.get_running_loop()
    loss_message = "the Hold stream ended"
    try:
        while True:
            timer = loop.call_later(tracker.get_remaining(), tracker.mark_lost, EXPIRY_MESSAGE)
            try:
                message = await stream.read()
            finally:
                timer.cancel()
            if not message:
                return
            tracker.set_deadline(message.lease)
    except grpc.RpcError as error:
        loss_message = str(decode_error(error))
    finally:
        tracker.mark_lost(loss_message)
