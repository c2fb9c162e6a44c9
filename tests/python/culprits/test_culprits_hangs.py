"""A rank that hangs is named and left behind. One that is long at work is not."""

import datetime
import io
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord.torch import Stepper, default_job, guard

import queued_engine
from ranks import run_ranks

TIMERS = ("--stall-warning", "1500ms", "--stall-timeout", "3s")
LONG_S = 5


def in_parallel(run, cases):
    run_ranks(abs, 1, process_group=False)  # Starts the fork server, which threads must not.
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(run, cases))


def one_step(model, stepper):
    stepper.backward(model(torch.ones(2, 3)).sum(), 2)
    return stepper.finish()


def start(address, name, wrap=DistributedDataParallel):
    os.environ.update(GRADCOORD_ADDRESS=address, GRADCOORD_JOB=name)
    model = wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    stepper = Stepper(model)
    one_step(model, stepper)
    return model, stepper


class SlowDisk(io.BytesIO):
    def flush(self):
        time.sleep(LONG_S)


def slow_compiler(graph, _):
    time.sleep(LONG_S)
    return graph.forward


def in_phase(_):
    with default_job().phase("evaluation"):
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()  # As a linear probe would.
        time.sleep(LONG_S)


def in_eval_mode(model):
    model.module.eval()
    time.sleep(LONG_S)
    model.module.train()


def of_its_own(_):
    """Its stack changes, though it tells nobody."""
    for part in (lambda: time.sleep(1), lambda: time.sleep(1.0)) * 3:
        part()


def awaits_a_save(model):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.save, model.state_dict(), SlowDisk()).result()


LONG_WORK = {
    "background checkpoint": awaits_a_save,
    "phase": in_phase,
    "eval mode": in_eval_mode,
    "of its own": of_its_own,
    "checkpoint": lambda model: torch.save(model.state_dict(), SlowDisk()),
    "compilation": lambda _: torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1)),
    "barrier": lambda _: time.sleep(LONG_S),
    "all": lambda _: time.sleep(LONG_S),
}


def long_work(rank, address, name):
    model, stepper = start(address, name)
    if rank == 0 or name == "all":
        LONG_WORK[name](model)
    if name == "barrier":
        dist.barrier()
    return one_step(model, stepper).finite


def test_long_work_is_no_hang(serve):
    server = serve(*TIMERS)
    ends = in_parallel(lambda name: run_ranks(long_work, 2, server.address, name), LONG_WORK)
    assert ends == [[True, True]] * len(LONG_WORK)
    assert "has not moved" not in server.stderr and "waited" not in server.stderr


def failure_of(call):
    try:
        call()
    except gradcoord.Error as error:
        return type(error).__name__, error.ranks, str(error)


def hang_until_failure():
    while default_job()._notices.alarm is None:
        time.sleep(0.2)


def beside_the_training(rank, address, name):
    """Rank 1 is long in a collective of another thread's, or in one that it has not waited for."""
    model, stepper = start(address, name)
    group = dist.new_group()
    with ThreadPoolExecutor(1) as thread:
        begin = {
            "thread": lambda: thread.submit(dist.all_reduce, torch.ones(1), group=group).result,
            "async": lambda: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait,
        }[name]
        if rank == 1:
            wait = begin()
            time.sleep(LONG_S)
        default_job().barrier()
        (wait if rank == 1 else begin())()
    return one_step(model, stepper).finite


def test_a_collective_beside_the_training_is_no_wait(serve):
    address = serve().address
    assert (
        in_parallel(
            lambda name: run_ranks(beside_the_training, 2, address, name), ["thread", "async"]
        )
        == [[True, True]] * 2
    )


def hangs_unusually(rank, address, name):
    model, stepper = start(address, name)
    job = default_job()

    def train():
        for step in range(4):
            hangs = (rank, step) == (1, 3)
            if hangs and name == "after an evaluation":
                model.eval()
                job.phase("data")
            if name == "after another thread's phase":
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(job.phase, "checkpoint").result()
            if hangs and name != "after its own backward":
                return hang_until_failure()
            if name == "before each step's broadcast":
                dist.broadcast(torch.ones(1), 1)
            stepper.record(model(torch.ones(2, 3)).sum(), 2).backward()
            if hangs and name == "after its own backward":
                assert not job._reporter.in_engine()
                hang_until_failure()
            stepper.finish()

    return failure_of(train)


def test_a_hang_is_not_hidden_by_what_came_before(serve):
    address = serve(*TIMERS).address
    names = [
        "after an evaluation",
        "after another thread's phase",
        "after its own backward",
        "before each step's broadcast",
    ]
    for (kind, ranks, message), _ in in_parallel(
        lambda name: run_ranks(hangs_unusually, 2, address, name), names
    ):
        assert (kind, ranks) == ("StallError", [1]) and "in hang_until_failure" in message


def busy_for_ever(rank, address):
    model, stepper = start(address, "busy")
    if rank == 1:
        with default_job().phase("checkpoint"):
            return hang_until_failure()
    return failure_of(lambda: one_step(model, stepper))


def test_a_rank_that_is_busy_for_ever_has_a_limit_too(serve):
    server = serve(*TIMERS, "--busy-timeout", "4s")
    kind, ranks, message = run_ranks(busy_for_ever, 2, server.address)[0]
    assert (kind, ranks) == ("StallError", [1]) and 'in phase "checkpoint"' in message


def silent_engine(rank, address):
    queued_engine.install()
    start(address, "silent")
    if rank == 1:
        return hang_until_failure()
    total, used = torch.ones(1), []
    failure = failure_of(lambda: (dist.all_reduce(total), used.append(total.item())))
    return failure, used


def test_a_sum_that_an_abort_cut_short_is_not_used_even_with_no_guard(serve):
    (kind, ranks, _), used = run_ranks(silent_engine, 2, serve(*TIMERS).address)[0]
    assert (kind, ranks, used) == ("StallError", [1], [])


def engine_timeout(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    model = DistributedDataParallel(nn.Linear(3, 3), process_group=group)
    stepper = Stepper(model)
    if rank == 1:
        return hang_until_failure()

    def guarded_step():
        with guard():
            one_step(model, stepper)

    return failure_of(guarded_step)[:2]


def test_when_the_engine_times_out_first_the_rank_that_it_waited_for_is_named():
    assert run_ranks(engine_timeout, 3) == [("StallError", [1]), None, ("StallError", [1])]


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image, self.head = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, has_image):
        return self.head(self.image(self.text(x)) if has_image else self.text(x))


def skips_a_branch(rank, from_step):
    model, mesh = Branch(), dist.init_device_mesh("cpu", (3,))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    stepper, done = Stepper(model), []

    def train():
        for step in range(from_step + 1):
            # All ranks may take another branch together.
            has_image = step != 1 and (step, rank) != (from_step, 1)
            stepper.backward(model(torch.ones(2, 3), has_image).sum(), 2)
            done.append(stepper.finish().finite)

    return failure_of(train), done


@pytest.mark.parametrize("from_step", [0, 3])
def test_a_rank_that_skips_an_fsdp2_unit_is_told_apart_before_weights_are_mixed(from_step):
    for (kind, ranks, message), done in run_ranks(skips_a_branch, 3, from_step):
        assert (kind, ranks, done) == ("OrderError", [1], [True] * from_step)
        assert re.search("FSDP2 gathers the unit of (image|head).weight", message)


def one_replica_runs_a_frozen_unit(rank):
    model = Branch()
    model.image.requires_grad_(False)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    with default_job():
        stepper = Stepper(model)
        for step in range(3):
            stepper.backward(model(torch.ones(2, 3), step == 0 or rank < 2).sum(), 2)
            assert stepper.finish().finite
    model(torch.ones(2, 3), False).sum().backward()  # The model outlives its job.


def test_the_check_of_fsdp2s_order_stops_no_healthy_run():
    run_ranks(one_replica_runs_a_frozen_unit, 4)


def rounds_of_steps(_):
    model, mesh = Branch(), dist.init_device_mesh("cpu", (2,))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    stepper, native, rounds = Stepper(model), default_job()._native, []
    for _step in range(4):
        for x in stepper.window([torch.ones(2, 3)] * 3):
            stepper.backward(model(x, True).sum(), 2)
        stepper.finish()
        with pytest.raises(gradcoord.ArgumentError, match=r"round \d+") as failure:
            native.abort("to read the round's number", gradcoord._native.FailureSource.own)
        rounds.append(int(str(failure.value).split()[1]))
    return rounds[-1] - rounds[-2] - 1


def test_once_the_order_of_units_is_known_it_costs_no_round():
    assert run_ranks(rounds_of_steps, 2) == [2, 2]  # The window's and the step's.


WAITER = """
    import ctypes, sys, time, gradcoord
    def holding_the_gil(): ctypes.PyDLL(None).pause()
    def sleeping(): time.sleep(1000)
    job = gradcoord.connect(sys.argv[1], job="j", rank=int(sys.argv[2]), world_size=3)
    job.phase("data", step=41)
    print("ready")
    holding_the_gil() if job.rank == 1 else sleeping()
"""


def test_status_shows_equal_stacks_together_also_of_a_rank_that_holds_the_gil(
    serve, python, processes, bin_dir
):
    server = serve()
    for rank in [python(WAITER, server.address, rank) for rank in range(3)]:
        rank.wait_for_output("ready")
    status = bin_dir / "gradcoord", "status", "--address", server.address, "--job", "j", "--stacks"
    job = json.loads(processes.run(*status, "--json").stdout)["jobs"][0]
    innermost = {each["frames"][0].split()[-1]: each["ranks"] for each in job["stacks"]}
    assert innermost == {"sleeping": [0, 2], "holding_the_gil": [1]}
    where = [(each["progress"]["step"], each["progress"]["phase"]) for each in job["members"]]
    assert where == [(41, "data")] * 3
    text = processes.run(*status).stdout
    assert text.index("the stack of rank 1,") < text.index("the stack of ranks 0, 2,")


def test_an_unknown_phase_is_refused_by_name():
    with (
        gradcoord.connect(world_size=1) as job,
        pytest.raises(gradcoord.ArgumentError, match="data"),
    ):
        job.phase("loading")


def test_a_job_that_is_killed_for_a_hang_has_that_as_its_cause(serve, python, processes, bin_dir):
    server = serve("--stall-warning", "500ms")
    source = """
        import sys, time, gradcoord
        job = gradcoord.connect(sys.argv[1], job="j", rank=int(sys.argv[2]), world_size=2)
        time.sleep(1000) if job.rank == 1 else job.barrier()
    """
    ranks = [python(source, server.address, rank) for rank in range(2)]
    server.wait_for_output("Rank 1 has not moved")
    for rank in ranks:
        rank.kill()
    server.wait_for_output('job "j" ended')
    status = processes.run(bin_dir / "gradcoord", "status", "--address", server.address, "--json")
    cause = json.loads(status.stdout)["ended"][0]["history"]["cause"]
    assert (cause["kind"], cause["ranks"], cause["pid"]) == ("StallError", [1], ranks[1].pid)
