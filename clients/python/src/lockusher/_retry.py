"""The retry policy, without I/O."""

import math
import random
import time
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from .errors import LockusherError, OutcomeUnknownError

Response = TypeVar("Response")

# After these, a write may have applied.
_AMBIGUOUS_REASONS = {"SIDECAR_UNAVAILABLE", "REDIS_UNAVAILABLE", "OUTCOME_UNKNOWN"}
_TRANSIENT_REASONS = _AMBIGUOUS_REASONS | {"ZOOKEEPER_UNAVAILABLE", "SHUTTING_DOWN", "LIMIT_REACHED"}
REELECTION_REASONS = _TRANSIENT_REASONS | {"LEASE_LOST"}
# These can precede the lookup of the request id, so they say nothing about an earlier attempt.
_INCONCLUSIVE_REASONS = _TRANSIENT_REASONS | {
    "LOCK_BUSY",
    "LEASE_LOST",
    "UNAUTHENTICATED",
    "ZOOKEEPER_DENIED",
    "INCOMPATIBLE_RECIPE",
    "PERMITS_MISMATCH",
    "TOKENS_EXHAUSTED",
    "STOCK_DISABLED",
    "STOCK_ROLLED_BACK",
    "STOCK_CORRUPT",
}


@dataclass(slots=True)
class Call(Generic[Response]):
    method: str
    request: Any
    batch_field: str = ""
    """Its field in `StockOperation`, if it can be batched."""
    is_write: bool = True
    is_repeatable: bool = True
    """Whether to retry after an attempt that may have applied."""
    deadline: float = math.inf
    """When its `total_timeout` elapses, on the monotonic clock."""


def get_backoff(attempt_count: int) -> float:
    return 0.1 * (1 << min(attempt_count - 1, 4)) * random.uniform(0.75, 1.25)


class RetryState:
    def __init__(self, call: Call[Any], max_attempts: int) -> None:
        self._call = call
        self._max_attempts = max_attempts
        self._may_have_applied = False
        self._attempt_count = 0

    def handle_error(self, error: LockusherError) -> float:
        """Returns the seconds to sleep before the next attempt, or raises the call's final error."""
        call = self._call
        self._attempt_count += 1
        self._may_have_applied |= call.is_write and error.reason in _AMBIGUOUS_REASONS
        is_safe = call.is_repeatable or error.reason not in _AMBIGUOUS_REASONS
        if error.reason in _TRANSIENT_REASONS and is_safe and self._attempt_count < self._max_attempts:
            backoff = get_backoff(self._attempt_count)
            if time.monotonic() + backoff < call.deadline:
                return backoff
        self.raise_final_error(error)

    def raise_final_error(self, error: LockusherError) -> NoReturn:
        """Ends the call, whose last attempt failed with `error`."""
        call = self._call
        keys = (getattr(call.request, field, None) for field in ("refund_id", "update_id", "request_id"))
        error.request_id = next(filter(None, keys), None)
        is_unknown_reason = type(error) is LockusherError
        if self._may_have_applied and (is_unknown_reason or error.reason in _INCONCLUSIVE_REASONS):
            message = f"{call.method} may have applied (request id: {error.request_id}): {error}"
            unknown = OutcomeUnknownError(message, error.details)
            unknown.request_id = error.request_id
            raise unknown from error
        raise error
