"""Starts servers and drivers.

A driver is a program that wraps one library, configured by the LOCKUSHER_ variables and one argument,
max_attempts. To add a library, write its driver and add it to `get_driver_command`.

Each input line is a JSON list of {id, method, args, options} to start concurrently, with the Python
library's names and units. Each output line is {id, result}, {id, error}, {id, lease} or {id, stopped}.
`lock` and `run_as_leader` emit `lease` when their work starts, and `stopped` when the library stops it.
A request with the same id and the method `finish`, `fail` or `cancel` ends the work too.
"""

import itertools
import json
import os
import queue
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
BINARY = os.getenv("LOCKUSHER") or str(REPOSITORY_ROOT / "target/debug/lockusher")
LIBRARIES = ["python", "asyncio", "node", "rust"]
TIMEOUT = 60
TCP_MD5SIG = 14
BASE_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("LOCKUSHER_")}
BASE_ENVIRONMENT["PATH"] += ":/usr/sbin"


def get_driver_command(library):
    """INSTALL_DIRECTORY has the installed packages: see clients/install.sh."""
    directory = Path(os.environ["INSTALL_DIRECTORY"])
    return {
        "python": [sys.executable, REPOSITORY_ROOT / "clients/python/driver.py", "sync"],
        "asyncio": [sys.executable, REPOSITORY_ROOT / "clients/python/driver.py", "asyncio"],
        "node": ["node", directory / "driver.ts"],
        "rust": [REPOSITORY_ROOT / "target/debug/examples/scenario-driver"],
    }[library]


def wait_until(get_value):
    deadline = time.monotonic() + TIMEOUT
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"the condition was false for {TIMEOUT} s"
        time.sleep(0.02)
    return value


class Sidecar:
    def __init__(self, *arguments, listen="127.0.0.1:0"):
        self._command = [BINARY, *arguments, "--admin-listen", "127.0.0.1:0"]
        self.address = listen
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.resume()
        self.process.terminate()
        self.process.wait()
        self._log.close()

    def start(self):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        command = ["setpriv", "--pdeathsig", "TERM", *self._command, "--listen", self.address]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=BASE_ENVIRONMENT)
        self.address, self._admin_address = self.wait_for_log(r"listening on (\S+), admin on ([\d.:]+)")
        wait_until(lambda: self._read_admin_page("readyz") is not None)

    def pause(self, cleanup):
        self.process.send_signal(signal.SIGSTOP)
        cleanup.callback(self.resume)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def wait_for_log(self, pattern):
        def search_log():
            log = Path(self._log.name).read_text()
            assert self.process.poll() is None, log
            return re.search(pattern, log)

        return wait_until(search_log).groups()

    def get_call_count(self, method):
        match = re.search(
            rf'lockusher_calls_total{{method="{method}"}} (\d+)', self._read_admin_page("metrics")
        )
        return int(match[1]) if match else 0

    def _read_admin_page(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://{self._admin_address}/{path}", timeout=TIMEOUT) as page:
            return page.read().decode()


class Proxy:
    """Closes the connection instead of forwarding a response message, `drop_count` times."""

    def __init__(self, target):
        host, port = target.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.drop_count = 0
        self._connections = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def make_half_open(self):
        """Closes each connection without a packet that its client accepts, as a crashed host does."""
        # The clients have no TCP MD5 key, so they discard the resets that are signed with this one.
        host = socket.inet_aton("127.0.0.1")
        key = struct.pack("HH4s120xBBHi80s", socket.AF_INET, 0, host, 0, 0, 1, 0, b"k")
        for client, server in self._connections:
            client.setsockopt(socket.IPPROTO_TCP, TCP_MD5SIG, key)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.shutdown(socket.SHUT_RDWR)
        self._connections.clear()

    def _accept_connections(self):
        while True:
            client, server = self._listener.accept()[0], socket.create_connection(self._target)
            self._connections.append((client, server))
            for forward in (self._forward_requests, self._forward_responses):
                threading.Thread(
                    target=self._run_forwarder, args=(forward, client, server), daemon=True
                ).start()

    def _run_forwarder(self, forward, client, server):
        with suppress(OSError):
            forward(client, server)
        for connection in (client, server):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        client.close()

    def _forward_requests(self, client, server):
        while data := client.recv(65536):
            server.sendall(data)

    def _forward_responses(self, client, server):
        reader = server.makefile("rb")
        while len(header := reader.read(9)) == 9:
            is_data_frame = header[3] == 0
            if is_data_frame and self.drop_count:
                self.drop_count -= 1
                return
            client.sendall(header + reader.read(int.from_bytes(header[:3])))


class PendingCall:
    def __init__(self, driver, call_id):
        self._driver = driver
        self.id = call_id
        self.events = queue.SimpleQueue()
        self.is_work_stopped = False

    def wait_for(self, kind):
        """Returns the next event, which must be a `result`, an `error` or a `lease`."""
        event = self.events.get(timeout=TIMEOUT)
        assert kind in event, event
        return event[kind]

    def send_command(self, command):
        self._driver.send_requests([{"id": self.id, "method": command, "args": [], "options": {}}])

    def finish(self):
        self.send_command("finish")
        self.wait_for("result")


class Driver:
    def __init__(self, library, address, max_attempts=6, **variables):
        environment = BASE_ENVIRONMENT | {"LOCKUSHER_ADDRESS": address} | variables
        command = [*get_driver_command(library), str(max_attempts)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        self.library = library
        self._call_ids = itertools.count()
        self._calls = {}
        threading.Thread(target=self._read_events, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def send_requests(self, requests):
        print(json.dumps(requests), file=self._process.stdin, flush=True)

    def start_calls(self, specifications):
        """Starts each (method, args, options) in the same event loop iteration."""
        requests = [
            {"id": next(self._call_ids), "method": method, "args": args, "options": options}
            for method, args, options in specifications
        ]
        calls = {request["id"]: PendingCall(self, request["id"]) for request in requests}
        self._calls.update(calls)
        self.send_requests(requests)
        return list(calls.values())

    def start_call(self, method, *args, **options):
        return self.start_calls([(method, args, options)])[0]

    def call(self, method, *args, **options):
        return self.start_call(method, *args, **options).wait_for("result")

    def get_error(self, method, *args, **options):
        return self.start_call(method, *args, **options).wait_for("error")

    def hold_lock(self, name, **options):
        scope = self.start_call("lock", name, **options)
        scope.lease = scope.wait_for("lease")
        return scope

    def wait_for_queue_length(self, name, expected):
        wait_until(lambda: self.call("inspect_lock", name)["queue_length"] == expected)

    def _read_events(self):
        for line in self._process.stdout:
            event = json.loads(line)
            if "stopped" in event:
                self._calls[event["id"]].is_work_stopped = True
            else:
                self._calls[event["id"]].events.put(event)
