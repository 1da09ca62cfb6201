"""Connection settings, method stubs, and the decoding of gRPC errors."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import grpc
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from ._retry import Call
from .errors import LockusherError, SidecarUnavailableError
from .v1 import lock_pb2, stock_pb2

_ERROR_TYPES = {error_type.reason: error_type for error_type in LockusherError.__subclasses__()}
# The sidecar's default.
_DEFAULT_WAIT = 5
# The longest possible ttl. A ping timeout closes the connection, which frees its locks, so every lease of a
# frozen sidecar must have passed its deadline by then.
_PING_TIMEOUT_MS = 30 * 60_000
_CHANNEL_OPTIONS = {
    # gRPC's default backoff grows to 2 minutes, and a sidecar restarts in seconds.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    # gRPC has no option for TCP keepalive. On a half-open connection, a ping causes a TCP reset.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": _PING_TIMEOUT_MS,
    "grpc.http2.ping_timeout_ms": _PING_TIMEOUT_MS,
    "grpc.http2.max_pings_without_data": 0,
}


class ClientOptions(TypedDict, total=False):
    """Each file defaults to the LOCKUSHER_ variable of the same name."""

    token_file: str | Path
    tls_ca: str | Path
    client_cert: str | Path
    client_key: str | Path
    timeout: float
    """Seconds to wait for each attempt's response, in addition to `wait`. Default: 10."""
    max_attempts: int
    """Default: 6."""


class Transport:
    """A channel and its stubs. `grpc_module` is `grpc` or `grpc.aio`."""

    def __init__(self, grpc_module: Any, address: str | None, options: ClientOptions) -> None:
        if unknown_options := options.keys() - ClientOptions.__annotations__.keys():
            raise TypeError(f"unknown client options: {sorted(unknown_options)}")
        self.is_closed = False
        self.timeout = options.get("timeout", 10.0)
        self.max_attempts = options.get("max_attempts", 6)
        token, ca, certificate, key = (
            _read_file_option(options, name) for name in ("token_file", "tls_ca", "client_cert", "client_key")
        )
        if (certificate is None) != (key is None):
            raise ValueError("client_cert and client_key must be set together")
        self.metadata = None
        if token is not None:
            self.metadata = (("authorization", "Bearer " + token.decode().strip().split("\n")[0].strip()),)

        address = address or os.getenv("LOCKUSHER_ADDRESS") or "127.0.0.1:7600"
        target = address.removeprefix("http://").removeprefix("https://").removesuffix("/")
        channel_options: list[tuple[str, int | str]] = list(_CHANNEL_OPTIONS.items())
        if target.startswith("unix:"):
            channel_options.append(("grpc.default_authority", "localhost"))
        if address.startswith("https://") or ca is not None or certificate is not None:
            credentials = grpc.ssl_channel_credentials(ca, key, certificate)
            self._channel = grpc_module.secure_channel(target, credentials, channel_options)
        else:
            self._channel = grpc_module.insecure_channel(target, channel_options)

        self.stubs: dict[str, Any] = {}
        for module in (lock_pb2, stock_pb2):
            for service in module.DESCRIPTOR.services_by_name.values():
                for method in service.methods:
                    create = (
                        self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
                    )
                    self.stubs[method.name] = create(
                        f"/{service.full_name}/{method.name}",
                        request_serializer=GetMessageClass(method.input_type).SerializeToString,
                        response_deserializer=GetMessageClass(method.output_type).FromString,
                    )

    def close(self) -> Any:
        self.is_closed = True
        return self._channel.close()

    def start_call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        return self.stubs[method](request, timeout=timeout, metadata=self.metadata)

    def send_call(self, call: Call[Any]) -> Any:
        """Makes one attempt of a unary call."""
        return self.start_call(call.method, call.request, self.get_timeout(call))

    def get_timeout(self, call: Call[Any]) -> float:
        """Returns an attempt's timeout: the client's plus the request's `wait`, up to the call's deadline."""
        return min(self.timeout + _get_wait(call.request), call.deadline - time.monotonic())


def _get_wait(request: Any) -> float:
    if isinstance(request, stock_pb2.BatchStockRequest):
        requests = (value for operation in request.operations for _, value in operation.ListFields())
        return max(map(_get_wait, requests), default=0)
    if not hasattr(request, "wait"):
        return 0
    wait: float = request.wait.ToNanoseconds() / 1e9 if request.HasField("wait") else _DEFAULT_WAIT
    return max(wait, 0)


def _read_file_option(options: Mapping[str, Any], name: str) -> bytes | None:
    path = options.get(name) or os.getenv(f"LOCKUSHER_{name.upper()}")
    return Path(path).read_bytes() if path else None


def create_error(reason: str, message: str, details: Mapping[str, str]) -> LockusherError:
    error = _ERROR_TYPES.get(reason, LockusherError)(message, details)
    error.reason = reason
    return error


def decode_error(rpc_error: Any) -> LockusherError:
    """Converts a `grpc.RpcError`. One that has no reason did not come from the sidecar."""
    trailers = {key: value for key, value in rpc_error.trailing_metadata() or ()}
    if "lockusher-reason" not in trailers:
        return SidecarUnavailableError(f"{rpc_error.code().name}: {rpc_error.details()}")
    error_info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        detail.Unpack(error_info)
    return create_error(trailers["lockusher-reason"], rpc_error.details(), error_info.metadata)
