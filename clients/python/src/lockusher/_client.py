"""The blocking client."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, TypeVar, Unpack

import grpc

from ._lease import RELEASE_TIMEOUT, Lease, LeaseTracker, LockOptions, build_hold_call, build_reentry_call
from ._methods import PAGE_FIELDS, Methods
from ._retry import REELECTION_REASONS, Call, Response, RetryState, get_backoff
from ._transport import ClientOptions, Transport, decode_error
from .errors import LockusherError, SidecarUnavailableError
from .v1 import lock_pb2

Result = TypeVar("Result")


class Client(Methods):
    """A connection to a sidecar. Threads may share it."""

    def __init__(self, address: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._transport = Transport(grpc, address, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection, which ends its leases."""
        self._transport.close()

    @contextmanager
    def lock(
        self, name: str | Sequence[str], *, parent: Lease | None = None, **options: Unpack[LockOptions]
    ) -> Iterator[Lease]:
        """Holds one lock, or several atomically, for a `with` block. `parent` re-enters a held lock.

        A thread can't be interrupted: the block must call `lease.check()` or wait on `lease.lost`.
        If the lease was lost, the end of the block raises `LeaseLostError`.
        """
        call = build_hold_call(name, options)
        with ExitStack() as cleanup:
            if parent:
                grant = self._run_call(build_reentry_call(call.request, parent)).lease
                self._release_lease(grant.lease_id)
                lease = Lease(grant, parent._tracker)
            else:
                lease = self._retry_call(call, lambda: self._start_hold(call, cleanup))
            lease.check()
            yield lease
            lease.check()

    def run_as_leader(self, name: str, work: Callable[[Lease], Result], *, owner: str = "") -> Result:
        """Runs `work` under the lock `name`, and again after each loss, until it ends as the leader."""
        while True:
            is_leader = False
            try:
                with self.lock(name, owner=owner) as lease:
                    try:
                        return work(lease)
                    finally:
                        is_leader = lease.remaining > 0
            except LockusherError as error:
                if is_leader or error.reason not in REELECTION_REASONS:
                    raise
            time.sleep(get_backoff(1))

    def watch_lock(self, name: str) -> Iterator[lock_pb2.WatchLockResponse]:
        """Yields a lock's holders now and after each change."""
        stream = self._transport.start_call("WatchLock", lock_pb2.WatchLockRequest(name=name))
        try:
            yield from stream
        except grpc.RpcError as error:
            raise decode_error(error) from None
        finally:
            stream.cancel()

    def _start_hold(self, call: Call[Any], cleanup: ExitStack) -> Lease:
        start_time = time.monotonic()
        stream = self._transport.start_call("Hold", call.request)
        cleanup.callback(stream.cancel)
        messages: queue.SimpleQueue[lock_pb2.Lease | LockusherError] = queue.SimpleQueue()
        threading.Thread(target=_read_stream, args=(stream, messages), daemon=True).start()
        timeout = self._transport.get_timeout(call) if call.request.HasField("wait") else None
        try:
            grant = messages.get(timeout=timeout)
        except queue.Empty:
            stream.cancel()
            raise SidecarUnavailableError(f"no response to Hold within {timeout} s") from None
        if isinstance(grant, LockusherError):
            raise grant
        tracker = LeaseTracker(grant, start_time)
        # A loss leaves the stream open: cancelling it would free the lock before the work has stopped.
        cleanup.callback(self._release_lease, grant.lease_id)
        cleanup.callback(tracker.mark_lost, "it was released")
        threading.Thread(target=_track_lease, args=(tracker, messages), daemon=True).start()
        return Lease(grant, tracker)

    def _release_lease(self, lease_id: str) -> None:
        # If this fails, the end of the stream releases the lock. A closed channel raises ValueError.
        with suppress(grpc.RpcError, ValueError):
            self._transport.start_call("Release", lock_pb2.ReleaseRequest(lease_id=lease_id), RELEASE_TIMEOUT)

    def _run_call(self, call: Call[Response]) -> Response:
        response: Response = self._retry_call(call, lambda: self._transport.send_call(call))
        return response

    def _retry_call(self, call: Call[Any], run_attempt: Callable[[], Result]) -> Result:
        retry = RetryState(call, self._transport.max_attempts)
        while True:
            try:
                return run_attempt()
            except grpc.RpcError as rpc_error:
                error = decode_error(rpc_error)
            except LockusherError as attempt_error:
                error = attempt_error
            time.sleep(retry.handle_error(error))
            if self._transport.is_closed:
                retry.raise_final_error(error)

    def _iterate_pages(self, call: Call[Any]) -> Iterator[Any]:
        while True:
            page = self._run_call(call)
            yield from getattr(page, PAGE_FIELDS[call.method])
            if not page.next_page_token:
                return
            call.request.page_token = page.next_page_token


def _read_stream(stream: Any, messages: queue.SimpleQueue[lock_pb2.Lease | LockusherError]) -> None:
    """Moves messages to a queue, because a gRPC stream has no read timeout."""
    try:
        for message in stream:
            messages.put(message.lease)
        messages.put(SidecarUnavailableError("the Hold stream ended"))
    except grpc.RpcError as error:
        messages.put(decode_error(error))


def _track_lease(tracker: LeaseTracker, messages: queue.SimpleQueue[lock_pb2.Lease | LockusherError]) -> None:
    while remaining := tracker.get_remaining():
        with suppress(queue.Empty):
            message = messages.get(timeout=remaining)
            if isinstance(message, LockusherError):
                tracker.mark_lost(str(message))
            else:
                tracker.set_deadline(message)
