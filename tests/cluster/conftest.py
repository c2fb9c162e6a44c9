"""Scenarios on real pods. scripts/cluster starts the node, and runs these on its network."""

import contextlib
import os
import statistics
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "e2e"))  # For its training.py.

from jobs import Job, Undisturbed
from pods import Node, Site
from processes import Processes

_MEASURED = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="leave out what is marked `full`")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: needs the real images, or minutes of waiting")
    config.stash[_MEASURED] = {}


def pytest_collection_modifyitems(config, items):
    if config.getoption("--short", default=False):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_terminal_summary(terminalreporter, config):
    for what, times in config.stash[_MEASURED].items():
        each = " ".join(f"{time:.1f}" for time in times)
        terminalreporter.line(f"{what}: median {statistics.median(times):.1f} s ({each})")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """The node will be gone by the time that anyone reads of a failure."""
    report = (yield).get_result()
    if report.failed and "node" in item.funcargs:
        report.sections.append(("The cluster", item.funcargs["node"].describe()))


@pytest.fixture(scope="session")
def short(pytestconfig):
    return pytestconfig.getoption("--short", default=False)


@pytest.fixture
def measured(pytestconfig):
    """`measured(what, seconds)` is printed at the end. It depends on the machine, so none fails."""
    return lambda what, time: pytestconfig.stash[_MEASURED].setdefault(what, []).append(time)


@pytest.fixture(scope="session")
def node(tmp_path_factory, clean_env):
    if "GRADCOORD_NODE" not in os.environ:
        pytest.skip("scripts/cluster runs this")
    with contextlib.closing(Processes(tmp_path_factory.mktemp("commands"), clean_env)) as processes:
        yield Node(processes, tmp_path_factory.mktemp("node"), Path(os.environ["GRADCOORD_NODE"]))


@pytest.fixture(scope="session")
def site(node, short):
    """The release that most scenarios share, with the chart's defaults."""
    made = Site(node)
    made.install({"minReadySeconds": 0} if short else {})
    return made


@pytest.fixture
def new_site(node):
    """Makes namespaces with nothing in them."""
    made = []
    yield lambda level="baseline": made.append(Site(node, level)) or made[-1]
    for each in made:
        node.call("DELETE", f"/api/v1/namespaces/{each.name}")


@pytest.fixture(scope="session")
def undisturbed(node):
    return Undisturbed(Site(node))


@pytest.fixture
def install(node):
    """`install(site, example, *flags, **values)` starts a job, which goes with the test."""
    with contextlib.ExitStack() as jobs:
        yield lambda *arguments, **values: jobs.enter_context(Job(*arguments, **values))
