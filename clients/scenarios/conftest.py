import uuid
from contextlib import ExitStack

import pytest
from harness import LIBRARIES, Driver, Sidecar


@pytest.fixture(scope="session")
def sidecar():
    with Sidecar("dev") as sidecar:
        yield sidecar


@pytest.fixture(scope="session")
def serve_arguments(sidecar):
    """The arguments of another sidecar on the same ZooKeeper and Redis."""
    return ["serve", *sidecar.wait_for_log(r"join them with (--zk) (\S+) (--redis) (\S+)\n")]


@pytest.fixture(scope="session")
def second_sidecar(serve_arguments):
    with Sidecar(*serve_arguments) as sidecar:
        yield sidecar


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def drivers(sidecar):
    with ExitStack() as stack:
        yield {library: stack.enter_context(Driver(library, sidecar.address)) for library in LIBRARIES}


@pytest.fixture(params=LIBRARIES)
def driver(request, drivers):
    return drivers[request.param]


@pytest.fixture
def name():
    """An unused lock name or stock id."""
    return uuid.uuid4().hex
