import contextlib
import gc
import importlib.metadata
import itertools
import os
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import gradcoord

if release := os.environ.get("GRADCOORD_TEST_TORCH"):  # By scripts/torch-releases.
    assert importlib.metadata.version("torch").startswith(f"{release}.")

# No launcher's rank or coordinator's address leaks in from the caller.
for name in list(os.environ):
    if re.fullmatch(r"GRADCOORD_(?!BUILD_DIR).*|(LOCAL_)?(RANK|WORLD_SIZE)|(OMPI|SLURM)_.*", name):
        del os.environ[name]


def pytest_collectstart():
    """Finding the tests imports torch, which is a third quicker without the garbage collector."""
    gc.disable()


def pytest_collection_finish():
    """Later collections then walk only what the tests have made."""
    gc.freeze()
    gc.enable()


def pytest_sessionfinish():
    """Or nanobind would report all that is frozen as leaked."""
    gc.unfreeze()


@pytest.fixture
def cluster(serve):
    """`cluster(n, body)` returns `body(job)` of each rank of a new job, with a thread for each."""
    address = serve("--log-level", "off").address
    names = (f"job{i}" for i in itertools.count())

    def run(world_size, body):
        name = next(names)

        def main(rank):
            with gradcoord.connect(address, job=name, rank=rank, world_size=world_size) as job:
                return body(job)

        with ThreadPoolExecutor(world_size) as pool:
            futures = [pool.submit(main, rank) for rank in range(world_size)]
            # The first to fail is the cause of the others' failures.
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]

    return run


@pytest.fixture
def python(processes, tmp_path, build_dir):
    """`python(source, *arguments)` starts a script, maybe on `host`. `before` are for Python."""
    scripts = {}  # Equal sources are one program.

    def start(source, *arguments, env=None, launcher=(), host=None, before=()):
        script = scripts.setdefault(source, tmp_path / f"script{len(scripts)}.py")
        if not script.exists():
            script.write_text(textwrap.dedent(source))
        path = os.pathsep.join([str(build_dir / "python"), os.environ.get("PYTHONPATH", "")])
        usual = {"GLOO_SOCKET_IFNAME": "lo"} if host is None else {"OMP_NUM_THREADS": 1}
        env = {"PYTHONPATH": path.rstrip(os.pathsep)} | usual | (env or {})
        command = (*launcher, sys.executable, "-u", *before, script, *arguments)
        return (host or processes).start(*command, env=env)

    return start


@pytest.fixture
def pool(tmp_path):
    """Starts the workers of an elastic job."""
    from elastic_support import Pool  # It imports torch.

    with contextlib.closing(Pool(tmp_path)) as started:
        yield started
