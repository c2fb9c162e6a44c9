"""What a step's result and a job's record say of a NaN, an exception and a rank's time."""

import json
import math
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord import Origin
from gradcoord._native import FailureSource, Phase
from gradcoord.torch import Stepper
from gradcoord.torch._ranks.device_clock import DeviceClock

from processes import wait_for
from ranks import run_ranks


def origins(rank):
    inner = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3), nn.Linear(3, 3))
    model = DistributedDataParallel(inner)
    # So that in later steps the balance leaves most parameters out.
    stepper, poison = Stepper(model, balance_period=32), {}

    def spoil(name):
        def hook(gradient):
            if poison.get("name") != name:
                return gradient
            gradient = gradient.clone()
            (gradient._values() if gradient.is_sparse else gradient)[-1, -1] = math.inf
            return gradient

        inner.get_parameter(name).register_hook(hook)

    def step(*faults):
        for microbatch in stepper.window(range(3)):
            poison["name"] = next((n for r, m, n in faults if (r, m) == (rank, microbatch)), None)
            loss = model(torch.arange(4)).sum()
            loss = loss + math.inf if poison["name"] == "value" else loss
            is_empty = poison["name"] == "empty"
            loss = loss * math.nan if is_empty or poison["name"] == "loss" else loss
            stepper.backward(loss, 4 * (not is_empty))
        return stepper.finish().origin

    spoil("1.weight"), spoil("0.weight")
    assert [step() for _ in range(4)] == [None] * 4
    return [
        step((1, 2, "1.weight")),
        step((2, 1, "0.weight")),
        step((0, 2, "1.weight"), (2, 1, "loss")),
        step((1, 0, "value")),
        step((1, 1, "empty")),
    ]


def test_the_origin_is_where_a_nan_was_before_the_sum():
    expected = [
        Origin([1], 2, "1.weight", "gradient"),
        Origin([2], 1, "0.weight", "gradient"),
        Origin([0, 2], 1, "2.bias", "loss"),
        Origin([1], 0, None, "loss"),
        None,
    ]
    assert run_ranks(origins, 3) == [expected] * 3


CRASH = """
    import multiprocessing, sys, threading, time, gradcoord
    address, rank, how = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jobs = []

    def train(job):
        job.barrier()
        if (rank, how) == (1, "thread"):
            threading.Thread(target=time.sleep, args=(1000,)).start()
        if rank == 1:
            try:
                raise KeyError("handled")
            except KeyError:
                pass
            if how == "none":
                return
            try:
                raise MemoryError("a\\ntest")
            except MemoryError:
                if how == "exit":
                    sys.exit(1)
                raise
        if how != "none":
            job.barrier()

    def main():
        jobs.append(gradcoord.connect(address, job="j", rank=rank, world_size=2))
        if how in ("with", "exit"):
            with jobs[0]:
                return train(jobs[0])
        train(jobs[0])

    if how == "child":
        multiprocessing.get_context("fork").Process(target=main).start()
    else:
        main()
"""


@pytest.mark.parametrize("how", ["uncaught", "with", "exit", "child", "thread", "none"])
def test_an_uncaught_exception_is_the_cause_also_after_a_restart(
    serve, python, processes, bin_dir, tmp_path, how
):
    def status(server, *flags):
        return processes.run(
            bin_dir / "gradcoord", "status", "--address", server.address, *flags
        ).stdout

    server = serve("--state-dir", tmp_path / "state")
    ranks = [python(CRASH, server.address, rank, how) for rank in range(2)]
    server.wait_for_output('job "j" ended')
    server.kill()
    server = serve("--state-dir", tmp_path / "state")
    (job,) = wait_for(lambda: json.loads(status(server, "--json"))["ended"])
    cause = job["history"]["cause"]
    if how == "none":
        assert (job["history"]["outcome"], cause) == ("finished", None)
        return
    assert (cause["kind"], cause["ranks"]) == ("MembershipChanged", [1])
    assert how == "child" or cause["pid"] == ranks[1].pid
    assert "raised MemoryError: a test" in cause["message"] and "handled" not in cause["message"]
    assert cause["message"] in status(server, "--job", "j")
    ranks[0].wait_for_output("MembershipChanged: .* rank 1 .* raised MemoryError")


def test_a_ranks_own_exception_replaces_the_symptom_that_came_first(serve, processes, bin_dir):
    server = serve("--settle", "10ms")
    with ThreadPoolExecutor(2) as threads:
        victim, culprit = threads.map(
            lambda rank: gradcoord.connect(server.address, job="j", rank=rank, world_size=2),
            range(2),
        )
    with pytest.raises(gradcoord.ArgumentError), victim:
        victim._abort("its connection was closed", FailureSource.engine)
    with pytest.raises(MemoryError), culprit:
        raise MemoryError
    server.wait_for_output('job "j" ended')
    status = processes.run(bin_dir / "gradcoord", "status", "--address", server.address, "--json")
    cause = json.loads(status.stdout)["ended"][0]["history"]["cause"]
    assert cause["ranks"] == [1] and "raised MemoryError" in cause["message"]


class Device:
    """Stands for a stream, whose work ends when the test says."""

    def __init__(self):
        self.queued_ms = self.done_ms = 0

    def record(self):
        device, at = self, self.queued_ms

        class Event:
            time = at

            def query(self):
                return at <= device.done_ms

            def elapsed_time(self, other):
                assert self.query() and other.query(), "it would wait for the device"
                return other.time - at

        return Event()


def test_a_devices_times_are_read_a_step_late_and_leave_out_its_waits():
    device = Device()
    clock = DeviceClock(device.record)

    def step(data_ms):
        for phase, ms in ((Phase.data, data_ms), (Phase.backward, 20)):
            clock.set_phase(phase)
            device.queued_ms += ms
        clock.enter_engine()
        device.queued_ms += 100
        clock.leave_engine()
        device.queued_ms += 5
        return clock.end_step()

    assert step(1) is None
    assert step(2) is None  # The device has not finished the first.
    device.done_ms = device.queued_ms
    assert step(3) == pytest.approx({Phase.data: 0.002, Phase.backward: 0.025, Phase.engine: 0.1})


def slow_before_a_collective(rank, address, gradcoord_command):
    os.environ.update(GRADCOORD_ADDRESS=address, GRADCOORD_JOB="j")
    model = DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    stepper = Stepper(model)
    for _ in range(40):
        time.sleep(0.03 * (rank == 1))
        torch.distributed.all_reduce(torch.ones(1))  # The others wait here, and that is no work.
        stepper.backward(model(torch.ones(2, 3)).sum(), 2)
        stepper.finish()
    status = [gradcoord_command, "status", "--address", address, "--json"]
    return json.loads(subprocess.run(status, capture_output=True, check=True).stdout)["jobs"][0]


def test_the_rank_that_is_usually_last_is_the_one_that_works_longest(serve, bin_dir):
    job = run_ranks(slow_before_a_collective, 3, serve().address, bin_dir / "gradcoord")[0]
    last, slow = job["groups"][0]["usually_last"], job["straggler"]
    assert (last["rank"], slow["rank"], slow["others"]) == (1, 1, 0)
    assert last["rounds"] >= 30 and slow["lost_us"] >= 30 * 25_000
