"""Calls the sidecar at argv[1] on a gzip channel, and prints each call's status and reason."""

import sys

import grpc


def encode_string(field_number: int, text: str) -> bytes:
    data = text.encode()
    length, varint = len(data), bytearray()
    while length > 0x7F:
        varint.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([field_number << 3 | 2, *varint, length]) + data


def print_outcome(channel: grpc.Channel, path: str, request: bytes) -> None:
    try:
        channel.unary_unary(path)(request, timeout=60)
        print("OK")
    except grpc.RpcError as error:
        print(
            error.code().name, dict(error.trailing_metadata() or ())["lockusher-reason"]
        )


ACQUIRE = "/lockusher.v1.LockService/Acquire"
OPTIONS = [("grpc.enable_http_proxy", 0)]

with grpc.insecure_channel(sys.argv[1], OPTIONS, grpc.Compression.Gzip) as gzip_channel:
    # The library compresses a message only if that makes it shorter.
    for name in ["short", "long" * 100, "x" * (1 << 20)]:
        print_outcome(gzip_channel, ACQUIRE, encode_string(1, name))
    print_outcome(
        gzip_channel, "/grpc.health.v1.Health/Check", encode_string(1, "unknown" * 100)
    )
