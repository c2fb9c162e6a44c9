"""One API server serves the whole folder, and each test has a namespace of its own."""

import contextlib
import socket
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "e2e"))  # For its training.py.

from api_server import ApiServer
from coordinators import Coordinators
from kube_api import Namespace
from processes import Processes


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, clean_env):
    processes = Processes(tmp_path_factory.mktemp("servers"), clean_env)
    with (
        contextlib.closing(processes),
        contextlib.closing(ApiServer(processes, tmp_path_factory.mktemp("cluster"))) as started,
    ):
        yield started


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)


@pytest.fixture
def ipv6():
    """IPv6's loopback address."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    return "::1"


@pytest.fixture
def release(cluster, processes, bin_dir):
    """None is started yet."""
    made = Coordinators(cluster, processes, bin_dir)
    yield made
    made.stop()
