"""The unary methods, defined once for both clients. Durations are in seconds."""

import functools
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypedDict, Unpack, overload

from google.protobuf.duration_pb2 import Duration

from ._retry import Call, Response
from .v1 import lock_pb2, stock_pb2

if TYPE_CHECKING:
    from ._async_client import AsyncClient
    from ._client import Client

Parameters = ParamSpec("Parameters")
Items = Mapping[str, int]
"""Quantities by stock id."""


class WriteOptions(TypedDict, total=False):
    wait: float | None
    """Seconds to wait for the item's lock. Default: 5."""
    lease_id: str | None
    """The caller's exclusive lease on the item's lock."""
    total_timeout: float | None
    """Seconds that the call may take, with its retries. Default: no limit."""


def to_duration(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    duration = Duration()
    duration.FromNanoseconds(round(seconds * 1e9))
    return duration


def _to_fields(options: WriteOptions) -> dict[str, Any]:
    if not options:
        return {}
    fields = {**options, "wait": to_duration(options.get("wait"))}
    fields.pop("total_timeout", None)
    return fields


def _to_lines(items: Items | None) -> list[stock_pb2.StockLine] | None:
    if items is None:
        return None
    if not items:
        # The sidecar reads an empty list as "all items".
        raise ValueError("items is empty: give at least one item, or omit it")
    return [stock_pb2.StockLine(stock_id=stock_id, quantity=quantity) for stock_id, quantity in items.items()]


def _ensure_id(given_id: str | None) -> str:
    return given_id or os.urandom(16).hex()


class _Method(Generic[Parameters, Response]):
    """Turns a function that builds a `Call` into a method that runs it, within its `total_timeout` argument."""

    runner_name: str

    def __init__(self, build_call: Callable[Concatenate[Any, Parameters], Call[Response]]) -> None:
        @functools.wraps(build_call)
        def run_call(client: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = build_call(client, *args, **kwargs)
            if (total_timeout := kwargs.get("total_timeout")) is not None:
                call.deadline = time.monotonic() + total_timeout
            return getattr(client, self.runner_name)(call)

        self._function = run_call

    def __set_name__(self, owner: type, name: str) -> None:
        # At run time the method is a plain function. The subclasses' `__get__` only declares its types.
        setattr(owner, name, self._function)


class _UnaryMethod(_Method[Parameters, Response]):
    runner_name = "_run_call"

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: Client, owner: Any) -> Callable[Parameters, Response]: ...
        @overload
        def __get__(
            self, client: AsyncClient, owner: Any
        ) -> Callable[Parameters, Coroutine[Any, Any, Response]]: ...
        def __get__(self, client: Any, owner: Any) -> Any: ...


class _PagedMethod(_Method[Parameters, Response]):
    runner_name = "_iterate_pages"

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: Client, owner: Any) -> Callable[Parameters, Iterator[Response]]: ...
        @overload
        def __get__(
            self, client: AsyncClient, owner: Any
        ) -> Callable[Parameters, AsyncIterator[Response]]: ...
        def __get__(self, client: Any, owner: Any) -> Any: ...


PAGE_FIELDS = {"ListStock": "items", "ListReservations": "reservations", "ListLocks": "locks"}


class Methods:
    @_UnaryMethod
    def decr_stock(
        self,
        stock_id: str = "",
        quantity: int = 0,
        *,
        items: Items | None = None,
        buyer: str = "",
        request_id: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> Call[stock_pb2.DecrStockResponse]:
        """Sells `quantity` of one item, or the cart `items`, all or none."""
        request = stock_pb2.DecrStockRequest(
            stock_id=stock_id,
            quantity=quantity,
            items=_to_lines(items),
            buyer=buyer,
            request_id=_ensure_id(request_id),
            **_to_fields(options),
        )
        return Call("DecrStock", request, "decr")

    @_UnaryMethod
    def incr_stock(
        self, stock_id: str, quantity: int, *, request_id: str | None = None, **options: Unpack[WriteOptions]
    ) -> Call[stock_pb2.IncrStockResponse]:
        """Adds stock to an item."""
        request = stock_pb2.IncrStockRequest(
            stock_id=stock_id, quantity=quantity, request_id=_ensure_id(request_id), **_to_fields(options)
        )
        return Call("IncrStock", request, "incr")

    @_UnaryMethod
    def set_stock(
        self,
        stock_id: str,
        quantity: int,
        *,
        expected: int | None = None,
        overwrite: bool = False,
        basis: Literal["available", "on_hand"] | None = None,
        request_id: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> Call[stock_pb2.SetStockResponse]:
        """Creates an item. With `expected` or `overwrite`, sets its count."""
        request = stock_pb2.SetStockRequest(
            stock_id=stock_id,
            quantity=quantity,
            expected=expected,
            overwrite=overwrite,
            basis=stock_pb2.StockBasis.Value(f"STOCK_BASIS_{(basis or 'unspecified').upper()}"),
            request_id=_ensure_id(request_id),
            **_to_fields(options),
        )
        return Call("SetStock", request, "set")

    @_UnaryMethod
    def get_stock(
        self, stock_id: str, *, total_timeout: float | None = None
    ) -> Call[stock_pb2.GetStockResponse]:
        """Reads an item."""
        request = stock_pb2.GetStockRequest(stock_id=stock_id)
        return Call("GetStock", request, "get", is_write=False)

    @_UnaryMethod
    def refund_stock(
        self,
        stock_id: str,
        request_id: str,
        *,
        items: Items | None = None,
        refund_id: str = "",
        **options: Unpack[WriteOptions],
    ) -> Call[stock_pb2.RefundStockResponse]:
        """Restores the sale `request_id`, or only `items` of it."""
        request = stock_pb2.RefundStockRequest(
            stock_id=stock_id,
            request_id=request_id,
            items=_to_lines(items),
            refund_id=_ensure_id(refund_id) if items else refund_id,
            **_to_fields(options),
        )
        return Call("RefundStock", request, "refund")

    @_UnaryMethod
    def reserve_stock(
        self,
        stock_id: str = "",
        quantity: int = 0,
        *,
        items: Items | None = None,
        buyer: str = "",
        request_id: str | None = None,
        ttl: float | None = None,
        **options: Unpack[WriteOptions],
    ) -> Call[stock_pb2.ReserveStockResponse]:
        """Takes stock that is restored unless it is confirmed within `ttl`."""
        request = stock_pb2.ReserveStockRequest(
            stock_id=stock_id,
            quantity=quantity,
            items=_to_lines(items),
            buyer=buyer,
            request_id=_ensure_id(request_id),
            ttl=to_duration(ttl),
            **_to_fields(options),
        )
        return Call("ReserveStock", request, "reserve")

    @_UnaryMethod
    def update_reservation(
        self,
        stock_id: str,
        request_id: str,
        *,
        items: Items | None = None,
        ttl: float | None = None,
        update_id: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> Call[stock_pb2.UpdateReservationResponse]:
        """Changes an open reservation's items or expiry time."""
        request = stock_pb2.UpdateReservationRequest(
            stock_id=stock_id,
            request_id=request_id,
            items=_to_lines(items),
            ttl=to_duration(ttl),
            update_id=_ensure_id(update_id),
            **_to_fields(options),
        )
        return Call("UpdateReservation", request, "update")

    @_UnaryMethod
    def confirm_reservation(
        self, stock_id: str, request_id: str, *, items: Items | None = None, **options: Unpack[WriteOptions]
    ) -> Call[stock_pb2.ConfirmReservationResponse]:
        """Turns a reservation, or only `items` of it, into a sale."""
        request = stock_pb2.ConfirmReservationRequest(
            stock_id=stock_id, request_id=request_id, items=_to_lines(items), **_to_fields(options)
        )
        return Call("ConfirmReservation", request, "confirm")

    @_UnaryMethod
    def cancel_reservation(
        self, stock_id: str, request_id: str, **options: Unpack[WriteOptions]
    ) -> Call[stock_pb2.CancelReservationResponse]:
        """Restores an unconfirmed reservation."""
        request = stock_pb2.CancelReservationRequest(
            stock_id=stock_id, request_id=request_id, **_to_fields(options)
        )
        return Call("CancelReservation", request, "cancel")

    @_UnaryMethod
    def adjust_stock(
        self,
        stock_id: str,
        delta: int,
        *,
        reason: str = "",
        buyer: str = "",
        request_id: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> Call[stock_pb2.AdjustStockResponse]:
        """Records a write-off (a negative `delta`) or a late return."""
        request = stock_pb2.AdjustStockRequest(
            stock_id=stock_id,
            delta=delta,
            reason=reason,
            buyer=buyer,
            request_id=_ensure_id(request_id),
            **_to_fields(options),
        )
        return Call("AdjustStock", request, "adjust")

    @_UnaryMethod
    def set_buyer_limit(
        self, stock_id: str, limit: int, **options: Unpack[WriteOptions]
    ) -> Call[stock_pb2.SetBuyerLimitResponse]:
        """Limits each buyer's quantity of an item. Zero removes the limit."""
        request = stock_pb2.SetBuyerLimitRequest(stock_id=stock_id, limit=limit, **_to_fields(options))
        return Call("SetBuyerLimit", request, "set_buyer_limit", is_repeatable=False)

    @_UnaryMethod
    def lookup_request(
        self, stock_id: str, request_id: str, *, total_timeout: float | None = None
    ) -> Call[stock_pb2.LookupRequestResponse]:
        """Returns the state of a request id."""
        request = stock_pb2.LookupRequestRequest(stock_id=stock_id, request_id=request_id)
        return Call("LookupRequest", request, "lookup", is_write=False)

    @_UnaryMethod
    def delete_stock(
        self, stock_id: str, **options: Unpack[WriteOptions]
    ) -> Call[stock_pb2.DeleteStockResponse]:
        """Deletes an item with its records and reservations."""
        request = stock_pb2.DeleteStockRequest(stock_id=stock_id, **_to_fields(options))
        return Call("DeleteStock", request, "delete", is_repeatable=False)

    @_UnaryMethod
    def accept_rollback(
        self, *, total_timeout: float | None = None
    ) -> Call[stock_pb2.AcceptRollbackResponse]:
        """Resumes all rolled-back items at their present counts."""
        request = stock_pb2.AcceptRollbackRequest()
        return Call("AcceptRollback", request, is_repeatable=False)

    @_UnaryMethod
    def batch_stock(
        self, operations: Iterable[stock_pb2.StockOperation], *, total_timeout: float | None = None
    ) -> Call[stock_pb2.BatchStockResponse]:
        """Sends `operations` unchanged. Each result is a response or a `refusal`."""
        request = stock_pb2.BatchStockRequest(operations=operations)
        return Call("BatchStock", request, is_repeatable=False)

    @_PagedMethod
    def list_stock(
        self, prefix: str = "", *, page_size: int = 0, total_timeout: float | None = None
    ) -> Call[stock_pb2.StockSummary]:
        """Iterates over the items, in no order. An item may appear twice."""
        request = stock_pb2.ListStockRequest(prefix=prefix, page_size=page_size)
        return Call("ListStock", request, is_write=False)

    @_PagedMethod
    def list_reservations(
        self, stock_id: str, *, page_size: int = 0, total_timeout: float | None = None
    ) -> Call[stock_pb2.Reservation]:
        """Iterates over an item's open reservations."""
        request = stock_pb2.ListReservationsRequest(stock_id=stock_id, page_size=page_size)
        return Call("ListReservations", request, is_write=False)

    @_PagedMethod
    def list_locks(
        self, prefix: str = "", *, page_size: int = 0, total_timeout: float | None = None
    ) -> Call[lock_pb2.LockSummary]:
        """Iterates over the locks that are in use."""
        request = lock_pb2.ListLocksRequest(prefix=prefix, page_size=page_size)
        return Call("ListLocks", request, is_write=False)

    @_UnaryMethod
    def inspect_lock(
        self, name: str, *, total_timeout: float | None = None
    ) -> Call[lock_pb2.InspectLockResponse]:
        """Returns a lock's holders and queue."""
        request = lock_pb2.InspectLockRequest(name=name)
        return Call("InspectLock", request, is_write=False)

    @_UnaryMethod
    def force_release(
        self,
        name: str,
        fencing_token: int,
        *,
        reason: str = "",
        requester: str = "",
        total_timeout: float | None = None,
    ) -> Call[lock_pb2.ForceReleaseResponse]:
        """Revokes the lease of the holder that has `fencing_token`."""
        request = lock_pb2.ForceReleaseRequest(
            name=name, fencing_token=fencing_token, reason=reason, requester=requester
        )
        return Call("ForceRelease", request, is_repeatable=False)
