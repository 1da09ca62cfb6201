"""The scenario driver of both Python clients: `driver.py sync|asyncio`. See scenarios/harness.py."""

import asyncio
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.message import Message

import lockusher

IS_SYNC = sys.argv[1] == "sync"
output_lock = threading.Lock()
main_thread_jobs = queue.SimpleQueue()
commands, leases, tasks = {}, {}, {}


def to_json(value):
    if isinstance(value, Message):
        return {field.name: field_value for field, field_value in value.ListFields()}
    return dict(value) if isinstance(value, Mapping) else list(value)


def emit_event(request, **fields):
    with output_lock:
        print(json.dumps({"id": request["id"], **fields}, default=to_json), flush=True)


def emit_error(request, error):
    fields = {name: getattr(error, name, None) for name in ("reason", "details", "request_id")}
    is_cancellation = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
    error_type = "Cancelled" if is_cancellation else type(error).__name__
    emit_event(request, error={"type": error_type, "message": str(error), **fields})


def emit_grant(request, lease):
    leases[request["id"]] = lease
    emit_event(
        request,
        lease={name: getattr(lease, name) for name in ("lease_id", "fencing_token", "fencing_tokens")},
    )


def is_finished(request):
    if commands.get(request["id"]) == "fail":
        raise RuntimeError("the work failed")
    return request["id"] in commands


def run_sync(client, request):
    def do_work(lease):
        emit_grant(request, lease)
        while not is_finished(request):
            if lease.lost.wait(0.01):
                return emit_event(request, stopped=True)

    method, args, options = getattr(client, request["method"]), request["args"], request["options"]
    try:
        if request["method"] == "lock":
            with method(*args, **options) as lease:
                result = do_work(lease)
        elif request["method"] == "run_as_leader":
            result = method(*args, do_work, **options)
        elif request["method"] == "watch_lock":
            result = next(method(*args))
        else:
            result = method(*args, **options)
        emit_event(request, result=list(result) if isinstance(result, Iterator) else result)
    except BaseException as error:  # noqa: BLE001
        emit_error(request, error)


async def run_async(client, request):
    async def do_work(lease):
        emit_grant(request, lease)
        try:
            while not is_finished(request):
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            emit_event(request, stopped=True)
            raise

    method, args, options = getattr(client, request["method"]), request["args"], request["options"]
    try:
        if request["method"] == "lock":
            async with method(*args, **options) as lease:
                result = await do_work(lease)
        elif request["method"] == "run_as_leader":
            result = await method(*args, do_work, **options)
        elif request["method"] == "watch_lock":
            result = await anext(method(*args))
        else:
            call = method(*args, **options)
            result = [entry async for entry in call] if isinstance(call, AsyncIterator) else await call
        emit_event(request, result=result)
    except BaseException as error:  # noqa: BLE001
        emit_error(request, error)


async def serve_requests():
    client_type = lockusher.Client if IS_SYNC else lockusher.AsyncClient
    client = client_type(max_attempts=int(sys.argv[2]), timeout=float(os.getenv("DRIVER_TIMEOUT", "10")))
    executor = ThreadPoolExecutor(300)
    while line := await asyncio.to_thread(sys.stdin.readline):
        for request in json.loads(line):
            method, options = request["method"], request["options"]
            if "parent" in options:
                options["parent"] = leases[options["parent"]]
            is_cancellable = options.pop("cancellable", False)
            if method == "list_error_reasons":
                emit_event(
                    request, result=[error.reason for error in lockusher.LockusherError.__subclasses__()]
                )
            elif method in ("finish", "fail"):
                commands[request["id"]] = method
            elif method == "cancel" and IS_SYNC:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            elif method == "cancel":
                tasks[request["id"]].cancel()
            elif not IS_SYNC:
                tasks[request["id"]] = asyncio.create_task(run_async(client, request))
            elif is_cancellable:
                # Only the main thread gets KeyboardInterrupt.
                main_thread_jobs.put((client, request))
            else:
                executor.submit(run_sync, client, request)
    os._exit(0)


signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=asyncio.run, args=(serve_requests(),), daemon=True).start()
while True:
    run_sync(*main_thread_jobs.get())
