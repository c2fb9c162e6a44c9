"""Fixtures for the tests of tokens and TLS."""

import pytest

from callers import Callers
from certificates import Authority


@pytest.fixture
def callers(processes, bin_dir, helper_bin_dir):
    return Callers(processes, bin_dir, helper_bin_dir)


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"), "our CA")


@pytest.fixture(scope="session")
def other_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"), "other CA")


@pytest.fixture
def refusal_to_start(processes, bin_dir):
    """`refusal_to_start(*flags)` is what a coordinator says as it fails to start."""

    def start(*flags):
        server = processes.run(bin_dir / "gradcoord", "serve", "--listen", "127.0.0.1:0", *flags)
        assert server.returncode in (1, 2) and "listening" not in server.stdout, server
        return server.stderr

    return start
