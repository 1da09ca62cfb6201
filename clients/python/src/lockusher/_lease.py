"""The state of a held lock, and the requests that acquire and release it."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypedDict

from ._methods import to_duration
from ._retry import Call
from .errors import LeaseLostError
from .v1 import lock_pb2

# The part of the ttl that the work has to stop in, before the lease can end.
_STOP_MARGIN_FRACTION = 0.2
# If a re-entry's response is lost, nobody releases its lease, which keeps the lock for this long.
_REENTRY_TTL = 0.05
RELEASE_TIMEOUT = 2.0
EXPIRY_MESSAGE = "no renewal arrived before its deadline"


class LockOptions(TypedDict, total=False):
    """Durations are in seconds."""

    wait: float | None
    """Default: no limit. Zero tries once."""
    shared: bool
    permits: int | None
    owner: str
    min_hold: float | None
    max_hold: float | None


class LeaseTracker:
    """The deadline of a Hold stream, on the monotonic clock. A loss is permanent."""

    def __init__(self, grant: lock_pb2.Lease, start_time: float) -> None:
        self.lease_id = grant.lease_id
        self.lost = threading.Event()
        self.loss_message = ""
        self._start_time = start_time
        self._stop_margin = 0.0
        self._listeners: list[Callable[[], object]] = []
        self.set_deadline(grant)

    def get_remaining(self) -> float:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            self.mark_lost(EXPIRY_MESSAGE)
        return 0 if self.lost.is_set() else remaining

    def set_deadline(self, grant: lock_pb2.Lease) -> None:
        ttl = grant.ttl.ToNanoseconds() / 1e9
        self._stop_margin = max(self._stop_margin, ttl * _STOP_MARGIN_FRACTION)
        # A sidecar whose clock is faster reports more than has elapsed here.
        ttl_start_time = min(self._start_time + grant.elapsed.ToNanoseconds() / 1e9, time.monotonic())
        self._deadline = ttl_start_time + ttl - self._stop_margin

    def mark_lost(self, message: str) -> None:
        if not self.lost.is_set():
            self.loss_message = message
            self.lost.set()
            for listener in self._listeners.copy():
                listener()

    @contextmanager
    def listen_for_loss(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


class Lease:
    """A held lock. A loss is permanent, even if a renewal arrives later."""

    def __init__(self, grant: lock_pb2.Lease, tracker: LeaseTracker) -> None:
        self.lease_id = tracker.lease_id
        self.name = grant.name
        self.fencing_token = grant.fencing_token
        self.fencing_tokens = dict(grant.fencing_tokens) or {grant.name: grant.fencing_token}
        self.lost = tracker.lost
        """Set when the work must stop."""
        self._tracker = tracker

    @property
    def remaining(self) -> float:
        """Seconds until the work must stop, unless a renewal arrives. Zero after a loss."""
        return self._tracker.get_remaining()

    def check(self) -> None:
        """Raises `LeaseLostError` if the work must stop. It reads the clock, so it detects a pause."""
        if not self.remaining:
            message = f"the lease on {self.name!r} is lost: {self._tracker.loss_message}"
            raise LeaseLostError(message, {"name": self.name})


def build_hold_call(name: str | Sequence[str], options: LockOptions) -> Call[lock_pb2.HoldResponse]:
    if unknown_options := options.keys() - LockOptions.__annotations__.keys():
        raise TypeError(f"unknown lock options: {sorted(unknown_options)}")
    request = lock_pb2.HoldRequest(
        name=name if isinstance(name, str) else "",
        names=None if isinstance(name, str) else name,
        mode=lock_pb2.LOCK_MODE_SHARED if options.get("shared") else lock_pb2.LOCK_MODE_EXCLUSIVE,
        permits=options.get("permits"),
        owner=options.get("owner", ""),
        wait=to_duration(options.get("wait")),
        min_hold=to_duration(options.get("min_hold")),
        max_hold=to_duration(options.get("max_hold")),
    )
    # A failed Hold leaves no lease, but the `min_hold` of a grant whose response was lost would block a retry.
    return Call("Hold", request, is_write=False, is_repeatable=not options.get("min_hold"))


def build_reentry_call(hold: lock_pb2.HoldRequest, parent: Lease) -> Call[lock_pb2.AcquireResponse]:
    """The sidecar verifies that `parent` covers the request. The nested scope then shares its stream."""
    if hold.HasField("min_hold") or hold.HasField("max_hold"):
        raise ValueError("min_hold and max_hold can't be combined with parent")
    request = lock_pb2.AcquireRequest(
        name=hold.name,
        names=hold.names,
        mode=hold.mode,
        permits=hold.permits if hold.HasField("permits") else None,
        ttl=to_duration(_REENTRY_TTL),
        parent_lease_id=parent.lease_id,
    )
    return Call("Acquire", request, is_write=False)
