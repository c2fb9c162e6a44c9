"""The main job on two hosts, from an installed wheel. scripts/check-stacks runs it.

Its name keeps it out of a plain pytest run. No variable tells a program which address to use.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import Hosts

import gradcoord

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.prefix) / "bin" / "gradcoord"
ADDRESS = "node0:7411"
TIMEOUT_S = 600


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return shutil.copy(ROOT / "docs" / "steps.md", tmp_path_factory.mktemp("text"))


@pytest.fixture
def nodes(processes):
    """Two hosts, with the wheel's coordinator on the first. Unlike `hosts`, it never skips."""
    assert Path(gradcoord.__file__).is_relative_to(sys.prefix), gradcoord.__file__
    with Hosts(processes) as hosts:
        nodes = hosts.cluster(2)
        server = nodes[0].start(
            COMMAND, "serve", "--listen", "0.0.0.0:7411", "--allow-unauthenticated"
        )
        server.wait_for_output("listening on")
        yield nodes


def finish(started):
    for process in started:
        assert process.wait(TIMEOUT_S) == 0, started


def compare(name, found, expected, steps, tolerance):
    assert len(found) == len(expected) == steps
    worst = max(abs(a / b - 1) for a, b in zip(found, expected, strict=True))
    print(f"\n{name}: from {found[0]} to {found[-1]}, within {worst:.1e} of one process")
    assert found == pytest.approx(expected, rel=tolerance, abs=0)


def test_reference_worker(nodes, processes, bin_dir, text, tmp_path):
    steps = 20
    worker = (bin_dir / "gradcoord-worker", "--data", text, "--steps", steps, "--log")
    finish([processes.start(COMMAND, "run", "-n", 1, "--", *worker, tmp_path / "one")])
    pair = ("--address", ADDRESS, "--min-workers", 2, "--max-workers", 2)
    finish([node.start(*worker, tmp_path / "two", *pair) for node in nodes])

    found, expected = (
        [json.loads(line)["loss"] for line in (tmp_path / name).read_text().splitlines()]
        for name in ("two", "one")
    )
    compare("gradcoord-worker's loss", found, expected, steps, 1e-6)


STEPS = 3


def finetune(text, microbatches):
    sizes = ("--microbatches", microbatches, "--batch-size", 1, "--max-tokens", 32)
    return [*map(str, (ROOT / "examples" / "finetune.py", text, "--steps", STEPS, *sizes))]


def table(output):
    """The tokens, losses and norms that finetune.py printed."""
    rows = [line.split() for line in output.splitlines() if line[:4].strip().isdigit()]
    return [[float(row[column]) for row in rows] for column in (1, 2, 4)]


@functools.cache
def environment(release):
    install = [ROOT / "scripts" / "torch-releases", "--install", release]
    env = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "HOME"))}
    env |= {"PYTHONPATH": subprocess.check_output(install, text=True).strip()}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
    ask = [sys.executable, "-c", "import importlib.metadata as m; print(m.version('torch'))"]
    assert subprocess.check_output(ask, env=env, text=True).startswith(f"{release}.")
    return env


@functools.cache
def one_process(release, text):
    command = [sys.executable, *finetune(text, microbatches=4)]
    return table(subprocess.check_output(command, env=environment(release), text=True))


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("release", ["2.11", "2.16"])
def test_finetune(nodes, text, release, engine):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")
    rendezvous = ("--rdzv-backend=gradcoord", f"--rdzv-endpoint={ADDRESS}")
    command = (*torchrun, *rendezvous, *finetune(text, microbatches=2), "--parallel", engine)
    agents = [node.start(*command, env=environment(release)) for node in nodes]
    finish(agents)

    tokens, losses, norms = table("".join(agent.stdout for agent in agents))
    expected = one_process(release, text)
    assert tokens == expected[0]
    compare(f"torch {release}, {engine}, loss", losses, expected[1], STEPS, 1e-5)
    compare(f"torch {release}, {engine}, norm", norms, expected[2], STEPS, 1e-4)
