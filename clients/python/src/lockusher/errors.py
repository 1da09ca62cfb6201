"""One exception type for each error reason."""

from collections.abc import Mapping


class LockusherError(Exception):
    """The base class, also raised for a reason that has no type in this version."""

    reason = "UNKNOWN"
    request_id: str | None = None
    """The failed write's idempotency key: its `refund_id` or `update_id` if it has one."""

    def __init__(self, message: str, details: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.details = dict(details or {})


class LockBusyError(LockusherError):
    """`wait` elapsed."""

    reason = "LOCK_BUSY"


class LeaseLostError(LockusherError):
    """The lease has ended or is about to. Stop the guarded work."""

    reason = "LEASE_LOST"


class StockChangedError(LockusherError):
    """`expected` did not match."""

    reason = "STOCK_CHANGED"


class StockExistsError(LockusherError):
    """The item exists: give `expected` or `overwrite`."""

    reason = "STOCK_EXISTS"


class RequestIdReusedError(LockusherError):
    """The request id belongs to a different request."""

    reason = "REQUEST_ID_REUSED"


class InsufficientStockError(LockusherError):
    """Too few units remain. Nothing was taken."""

    reason = "INSUFFICIENT_STOCK"


class BuyerLimitReachedError(LockusherError):
    """The buyer's limit would be exceeded. Nothing was taken."""

    reason = "BUYER_LIMIT_REACHED"


class SaleCancelledError(LockusherError):
    """The request id was refunded or cancelled, or it expired."""

    reason = "SALE_CANCELLED"


class ReservationConfirmedError(LockusherError):
    """The reservation is already a sale."""

    reason = "RESERVATION_CONFIRMED"


class QuantityExceededError(LockusherError):
    """`items` has more than is reserved or refundable."""

    reason = "QUANTITY_EXCEEDED"


class OpenReservationsError(LockusherError):
    """Units are reserved, so `basis` is required."""

    reason = "OPEN_RESERVATIONS"


class StockDisabledError(LockusherError):
    """The sidecar has no --redis."""

    reason = "STOCK_DISABLED"


class PermitsMismatchError(LockusherError):
    """The semaphore is in use with a different `permits`."""

    reason = "PERMITS_MISMATCH"


class IncompatibleRecipeError(LockusherError):
    """The lock is in use by a recipe that ignores this sidecar's znodes."""

    reason = "INCOMPATIBLE_RECIPE"


class ForeignHolderError(LockusherError):
    """The holder is not a lockusher sidecar."""

    reason = "FOREIGN_HOLDER"


class InvalidArgumentError(LockusherError):
    """The message names the invalid field."""

    reason = "INVALID_ARGUMENT"


class UnknownStockError(LockusherError):
    """The item does not exist."""

    reason = "UNKNOWN_STOCK"


class UnknownSaleError(LockusherError):
    """A partial refund names no recorded sale."""

    reason = "UNKNOWN_SALE"


class UnknownReservationError(LockusherError):
    """No reservation has the request id."""

    reason = "UNKNOWN_RESERVATION"


class NoSuchHolderError(LockusherError):
    """No holder has the fencing token."""

    reason = "NO_SUCH_HOLDER"


class LimitReachedError(LockusherError):
    """The sidecar or the sale log is full."""

    reason = "LIMIT_REACHED"


class TokensExhaustedError(LockusherError):
    """ZooKeeper's transaction ids no longer fit a fencing token."""

    reason = "TOKENS_EXHAUSTED"


class UnauthenticatedError(LockusherError):
    """The bearer token is missing or wrong."""

    reason = "UNAUTHENTICATED"


class ZooKeeperDeniedError(LockusherError):
    """ZooKeeper denied the sidecar access."""

    reason = "ZOOKEEPER_DENIED"


class ZooKeeperUnavailableError(LockusherError):
    """ZooKeeper can't serve the call."""

    reason = "ZOOKEEPER_UNAVAILABLE"


class RedisUnavailableError(LockusherError):
    """Redis can't serve the call."""

    reason = "REDIS_UNAVAILABLE"


class ShuttingDownError(LockusherError):
    """The sidecar is draining."""

    reason = "SHUTTING_DOWN"


class StockRolledBackError(LockusherError):
    """Redis lost acknowledged writes, and the item needs a recount."""

    reason = "STOCK_ROLLED_BACK"


class StockCorruptError(LockusherError):
    """The item's value in Redis is not a valid integer."""

    reason = "STOCK_CORRUPT"


class OutcomeUnknownError(LockusherError):
    """A write may have applied. Repeat the call with the error's request id."""

    reason = "OUTCOME_UNKNOWN"


class SidecarUnavailableError(LockusherError):
    """The sidecar is unreachable, or did not respond in time."""

    reason = "SIDECAR_UNAVAILABLE"
