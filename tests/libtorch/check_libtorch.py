"""examples/libtorch against one float64 process of plain torch. scripts/check-libtorch runs it.

GRADCOORD_BUILD_DIR has `gradcoord` and the example's `train` in its bin/. The workers take a GPU if
they find one.
"""

import contextlib
import fcntl
import functools
import json
import os
import re
import signal
import subprocess
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from processes import wait_for

STEPS = 400
MAX_NORM = 0.5
_PAGE = 4096
_LINE = re.compile(
    r"step (\d+), rank (\d+) of (\d+): (\d+) of (\d+) tokens, loss (\S+), norm (\S+)"
)


class Line(NamedTuple):
    step: float
    rank: float
    world_size: float
    own_tokens: float
    tokens: float
    loss: float
    norm: float


def parse(text):
    return [Line(*map(float, _LINE.fullmatch(line).groups())) for line in text.splitlines()]


@functools.cache
def reference():
    """Each step's tokens, loss and norm. The random numbers are drawn as in model.h."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(32, 24), nn.Linear(24, 48), nn.Tanh(), nn.Linear(48, 32))
    optimizer = torch.optim.Adam(model.double().parameters(), 3e-3)
    steps = {}
    for step in range(STEPS):
        draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(step))
        tokens, noise, lengths = draw(32, (10, 16)), draw(4, (10, 16)), draw(16, (10, 1)) + 1
        valid = torch.arange(16) < lengths
        loss = F.cross_entropy(model(tokens[valid]), ((3 * tokens + noise) % 32)[valid])
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        steps[step + 1] = (valid.sum().item(), loss.item(), norm.item())
    return steps


def assert_right(lines):
    for line in lines:
        expected = pytest.approx(reference()[line.step], rel=1e-5)
        assert (line.tokens, line.loss, line.norm) == expected, line


class Worker:
    """It prints into a pipe that holds about 60 steps, so the job waits for the test to read."""

    def __init__(self, processes, command, env):
        self.process = processes.start(*command, env=env, stdout=subprocess.PIPE)
        self._pipe = self.process.popen.stdout.fileno()
        fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PAGE)
        os.set_blocking(self._pipe, False)
        self.lines = []

    def read(self):
        with contextlib.suppress(BlockingIOError):
            self.lines += parse(os.read(self._pipe, _PAGE).decode())

    def assert_finishes(self):
        """It has taken every step once, from its first to the job's last."""
        assert self.process.wait() == 0, self.process
        steps = [line.step for line in self.lines]
        assert steps == list(range(int(steps[0]), STEPS + 1))
        assert_right(self.lines)


class Pool:
    """An elastic job of two or three workers."""

    def __init__(self, processes, bin_dir, server):
        self._processes, self._bin_dir = processes, bin_dir
        self._env = {"GRADCOORD_ADDRESS": server.address, "GRADCOORD_JOB": "pool"}
        self.workers = []

    def start(self, steps=STEPS):
        # With a host's id each, NCCL's ranks can share one card.
        nccl = {"NCCL_HOSTID": f"worker{len(self.workers)}", "NCCL_SOCKET_IFNAME": "lo"}
        env = self._env | nccl | {"NCCL_IB_DISABLE": 1, "GRADCOORD_THREADS": 1}
        self.workers.append(Worker(self._processes, (self._bin_dir / "train", steps, 2, 3), env))
        return self.workers[-1]

    def start_three(self):
        """Returns them by rank, once all have taken a step."""
        three = [self.start() for _ in range(3)]
        self.run_until(lambda: all(each.lines for each in three))
        return sorted(three, key=lambda each: each.lines[0].rank)

    def wait_for_arrival(self, worker):
        """Returns it once it waits for an epoch, or has one. The job stands still meanwhile."""

        def has_arrived():
            command = (self._bin_dir / "gradcoord", "status", "--json")
            job = json.loads(self._processes.run(*command, env=self._env).stdout)["jobs"][0]
            present = [each["pid"] for each in job["unranked"] + job["members"]]
            return worker.process.pid in present or worker.process.returncode is not None

        wait_for(has_arrived, lambda: f"the arrival of {worker.process}")
        return worker

    def run_until(self, condition):
        def has_come():
            for worker in self.workers:
                worker.read()
            return condition()

        wait_for(has_come, lambda: "\n".join(repr(each.process) for each in self.workers))

    def run_to_end(self):
        self.run_until(lambda: all(each.process.returncode is not None for each in self.workers))
        for worker in self.workers:
            worker.read()


@pytest.fixture
def pool(processes, bin_dir, serve):
    # The long --gather has the first epoch wait for all three.
    return Pool(processes, bin_dir, serve("--gather", "60s", "--silence-timeout", "4s"))


def sizes(worker):
    """The world sizes that it has gone through."""
    seen = [line.world_size for line in worker.lines]
    return [size for i, size in enumerate(seen) if i == 0 or size != seen[i - 1]]


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_take_the_steps_of_one_process(processes, bin_dir, workers):
    command = (bin_dir / "train", 100, workers, workers)
    env = {"CUDA_VISIBLE_DEVICES": ""} if workers > 1 else {}  # They would share one card.
    run = processes.run(bin_dir / "gradcoord", "run", "-n", workers, "--", *command, env=env)
    assert run.returncode == 0, run
    lines = parse(run.stdout)
    assert sorted(line[:2] for line in lines) == [
        (step, rank) for step in range(1, 101) for rank in range(workers)
    ]
    assert_right(lines)
    assert workers == 1 or len({line.own_tokens for line in lines if line.step == 1}) > 1
    assert {line.norm > MAX_NORM for line in lines} == {True, False}
    assert lines[-1].loss < lines[0].loss / 2


def test_a_newcomer_replaces_a_killed_rank_zero(pool):
    victim, *survivors = pool.start_three()
    victim.process.send_signal(signal.SIGKILL)
    pool.run_until(lambda: all(sizes(each) == [3, 2] for each in survivors))
    newcomer = pool.wait_for_arrival(pool.start())
    pool.run_to_end()
    for worker in survivors:
        assert worker.lines[0].step == 1
        assert sizes(worker) == [3, 2, 3]
        worker.assert_finishes()
    assert newcomer.lines[0].step > victim.lines[-1].step
    newcomer.assert_finishes()


def test_a_frozen_worker_is_left_behind_and_comes_back_with_the_newest_state(pool):
    # Its sockets stay open, so only the coordinator can get the others out of their collective.
    sleeper, *others = pool.start_three()
    sleeper.process.send_signal(signal.SIGSTOP)
    pool.run_until(lambda: all(sizes(each) == [3, 2] for each in others))
    sleeper.process.send_signal(signal.SIGCONT)
    pool.wait_for_arrival(sleeper)
    pool.run_to_end()
    for worker in others:
        assert sizes(worker) == [3, 2, 3]
        worker.assert_finishes()
    assert sleeper.process.returncode == 0, sleeper.process
    assert sleeper.lines[-1][:2] == (STEPS, 2)
    assert_right(sleeper.lines)


def test_a_newcomer_with_other_settings_fails_alone(pool):
    *survivors, victim = pool.start_three()
    victim.process.send_signal(signal.SIGKILL)
    stranger = pool.wait_for_arrival(pool.start(steps=STEPS + 1))
    pool.run_to_end()
    assert stranger.process.returncode == 1
    assert f"this worker has {STEPS + 1} steps" in stranger.process.stderr
    assert not stranger.lines
    for worker in survivors:
        worker.assert_finishes()
