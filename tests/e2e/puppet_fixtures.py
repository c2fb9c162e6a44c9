"""Fixtures for tests that use puppets. A test file names this module in `pytest_plugins`."""

import pytest

from processes import Processes
from puppets import PATIENT, Cluster


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory, clean_env, build_dir):
    processes = Processes(tmp_path_factory.mktemp("processes"), clean_env)
    try:
        shared = Cluster(processes, build_dir, **PATIENT)
        yield shared
        shared.close()
    finally:
        processes.close()


@pytest.fixture
def cluster(module_cluster):
    """A patient coordinator that the file's tests share, for those that signal no process."""
    module_cluster.recycle()
    return module_cluster


@pytest.fixture
def start_cluster(processes, build_dir):
    """`start_cluster(grace="1s")` starts the test's own. Other timers are patient by default."""
    clusters = []

    def start(base=PATIENT, **flags):
        clusters.append(Cluster(processes, build_dir, **base | flags))
        return clusters[-1]

    yield start
    for started in clusters:
        started.close()


@pytest.fixture
def state_dir(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def stored(start_cluster, state_dir):
    """As `start_cluster`, with a store. Only a test that shortens its lease sees that run out."""
    return lambda **flags: start_cluster(
        **{"state_dir": state_dir, "lease_duration": "10m"} | flags
    )


@pytest.fixture
def unshare(processes):
    """`unshare(*flags)` is a command that runs the words after it in namespaces of its own."""

    def command(*flags):
        words = ["unshare", "--map-root-user", *flags]
        trial = processes.run(*words, "true")
        if trial.returncode != 0:
            pytest.skip(f"no such namespaces here: {trial.stderr}")
        return words

    return command
