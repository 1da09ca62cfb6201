"""A kazoo client for tests. Its argument is ZooKeeper's address.

Each input line is `acquire TYPE PATH TIMEOUT_MS` or `release TYPE PATH`, where TYPE is lock, read,
write, election or patterns. The response is `true`, or `false` on a timeout.
"""

import sys
from functools import cache
from threading import Event, Thread

from kazoo.client import KazooClient
from kazoo.exceptions import LockTimeout

IDENTIFIER = "python-worker"


class ElectionLock:
    """Adapts `Election`, which leads while a callback runs, to the interface of `Lock`."""

    def __init__(self, client: KazooClient, path: str) -> None:
        self.election = client.Election(path, IDENTIFIER)

    def acquire(self, timeout: float) -> bool:
        self.elected, self.released = Event(), Event()
        self.thread = Thread(
            target=self.election.run, args=[self.hold_leadership], daemon=True
        )
        self.thread.start()
        if self.elected.wait(timeout):
            return True
        self.election.cancel()
        self.release()
        return False

    def release(self) -> None:
        self.released.set()
        self.thread.join()

    def hold_leadership(self) -> None:
        self.elected.set()
        self.released.wait()


def main(address: str) -> None:
    client = KazooClient(address, timeout=60)
    client.start(timeout=60)
    constructors = {
        "lock": lambda path: client.Lock(path, IDENTIFIER),
        "read": lambda path: client.ReadLock(path, IDENTIFIER),
        "write": lambda path: client.WriteLock(path, IDENTIFIER),
        "election": lambda path: ElectionLock(client, path),
        "patterns": lambda path: client.Lock(
            path, IDENTIFIER, extra_lock_patterns=["-lock-"]
        ),
    }
    # A reused lock does not create its path again, so it fails if the path was removed.
    get_lock = cache(lambda lock_type, path: constructors[lock_type](path))
    print("ready", flush=True)
    for line in sys.stdin:
        action, lock_type, path, *arguments = line.split()
        lock, succeeded = get_lock(lock_type, path), True
        if action == "release":
            lock.release()
        else:
            try:
                succeeded = lock.acquire(timeout=int(arguments[0]) / 1000)
            except LockTimeout:
                succeeded = False
        print(str(succeeded).lower(), flush=True)


main(*sys.argv[1:])
