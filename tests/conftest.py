"""Fixtures for tests that drive the built programs.

CTest runs the test_*.py under e2e/ and python/. To run one by hand:

    GRADCOORD_BUILD_DIR=build /usr/bin/python3 -m pytest tests/e2e/commands/test_run.py
    .cache/venv/bin/python -m pytest tests/python/package/test_rounds.py
"""

import os
import signal
import socket
from pathlib import Path

import pytest
from hosts import Hosts, obstacle

from processes import Processes

_KEPT_VARIABLES = (
    "PATH",
    "LD_LIBRARY_PATH",
    "TMPDIR",
    "ASAN_OPTIONS",
    "LSAN_OPTIONS",
    "TSAN_OPTIONS",
    "UBSAN_OPTIONS",
)


def pytest_addoption(parser):
    parser.addoption("--alarm-seeds", type=int, default=21, help="healthy runs that must pass")
    parser.addoption("--culprit-seeds", default="16", help="trials with a fault: [FIRST+]COUNT")


@pytest.fixture(scope="session")
def build_dir():
    default = Path(__file__).parents[1] / "build"
    return Path(os.environ.get("GRADCOORD_BUILD_DIR", default)).resolve()


@pytest.fixture(scope="session")
def bin_dir(build_dir):
    """Holds gradcoord and gradcoord-worker."""
    return build_dir / "bin"


@pytest.fixture(scope="session")
def helper_bin_dir(build_dir):
    """Holds the programs that only tests use."""
    return build_dir / "tests" / "bin"


@pytest.fixture(scope="session")
def clean_env():
    """No launcher's rank, coordinator's address or proxy leaks in from the caller."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    return kept | {"LC_ALL": "C.UTF-8"}


@pytest.fixture
def processes(tmp_path_factory, clean_env):
    """Starts processes with `start` or `run`, and ends them with the test."""
    started = Processes(tmp_path_factory.mktemp("processes"), clean_env)
    yield started
    started.close()


@pytest.fixture
def hosts(processes):
    """Makes hosts in namespaces. See hosts.py."""
    if problem := obstacle():
        pytest.skip(f"cannot make network namespaces: {problem}")
    with Hosts(processes) as made:
        yield made


@pytest.fixture
def serve(processes, bin_dir):
    """`serve(*flags)` starts a coordinator and returns its process, which has an `address`."""
    servers = []

    def start(*flags, listen="127.0.0.1:0"):
        server = processes.start(bin_dir / "gradcoord", "serve", "--listen", listen, *flags)
        server.address = server.wait_for_output(r"listening on (\S+)\n").group(1)
        servers.append(server)
        return server

    yield start
    # A clean stop is what lets the leak checker run.
    for server in servers:
        if server.returncode is None:
            server.send_signal(signal.SIGCONT)  # First, or it could hang the leak checker.
            server.send_signal(signal.SIGTERM)
            assert server.wait() in (0, -signal.SIGKILL), server


@pytest.fixture
def closed_address():
    """A loopback address that refuses connections. Its port stays reserved for the test."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
