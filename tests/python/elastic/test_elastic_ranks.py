"""State that differs between the ranks of an elastic loop comes back, or is refused."""

import itertools
import json
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradcoord.torch
from gradcoord.torch import PerRank

from elastic_support import Cursor, Model, loss_sum, reference_losses, spring, state_of, wrap


def say(**fields):
    print(json.dumps(fields))


def said(worker):
    return [json.loads(line) for line in worker.output.splitlines() if line.startswith("{")]


def _run(folder, train, total, options, *arguments):
    gradcoord.torch.run_elastic(
        lambda epoch: train(epoch, total, folder, *arguments), backend="gloo", **options
    )


@pytest.fixture
def run(pool, serve, tmp_path):
    """Runs a job to its end, and returns what its workers said, by step and rank."""
    address, names = serve("--gather", "60s").address, itertools.count()

    def start(train, size, total, *arguments, checkpoint="saved", fails=None):
        options = {"address": address, "job": f"job{next(names)}"}
        options |= {"min_workers": size, "max_workers": size, "checkpoint": tmp_path / checkpoint}
        workers = [pool.add(_run, train, total, options, *arguments) for _ in range(size)]
        for worker in workers:
            assert worker.wait() == bool(fails) and (fails or "") in worker.output, worker
        lines = [line for worker in workers for line in said(worker)]
        return sorted(lines, key=lambda line: (line["step"], line["rank"]))

    return start


def experts(epoch, total, _):
    """Rank r has r + 1 experts before the layer that all share, and statistics of its own."""
    torch.manual_seed(0)
    shared = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    torch.manual_seed(epoch.rank + 1)
    random.seed(epoch.rank)
    np.random.seed(epoch.rank)
    own = nn.Sequential(*(nn.Linear(3, 3) for _ in range(epoch.rank + 1)), nn.Dropout())
    model = nn.ModuleDict({"experts": own, "shared": shared})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    stepper = gradcoord.torch.Stepper(model, distinct=["experts.*"], summed=["shared.*"])
    loader = torch.Generator().manual_seed(epoch.rank)
    for step in epoch.steps(total, model=model, optimizer=optimizer, loader=PerRank(loader)):
        rows = torch.randn(4, 3, generator=loader) * random.random() + np.random.rand()
        stepper.backward((shared(own(rows)) - rows).square().sum(), 4)
        loss = stepper.finish().loss
        optimizer.step()
        optimizer.zero_grad()
        say(step=step, rank=epoch.rank, loss=loss, mean=shared[1].running_mean.tolist())


def stages(epoch, total, _):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.manual_seed(epoch.rank)
    model = nn.Linear(3, 3)  # The same names on both ranks.
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    stage = PipelineStage(model, epoch.rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(
        stage, 2, lambda out, target: ((out - target).square().sum(), len(out))
    )
    stepper = gradcoord.torch.Stepper(schedule)
    for step in epoch.steps(total, model=model, optimizer=optimizer):
        rows = torch.eye(4, 3) + step
        schedule.step(rows) if epoch.rank == 0 else schedule.step(target=rows)
        say(step=step, rank=epoch.rank, loss=stepper.finish().loss)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("train", [experts, stages])
def test_each_ranks_own_state_comes_back_to_the_bit(run, train):
    assert run(train, 2, 2) + run(train, 2, 5) == run(train, 2, 5, checkpoint="whole")


def test_experts_are_refused_at_another_size_and_stay_saved(run, tmp_path):
    run(experts, 2, 2)
    run(experts, 3, 4, fails="is different on each of the 2 ranks that trained to step 2")
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["step-000000002"]


def deal(states, rank, world_size):
    return sorted(sample for state in states for sample in state)[rank::world_size]


def dealt(epoch, total, _):
    samples = list(range(epoch.rank, 100, epoch.world_size))
    for step in epoch.steps(total, samples=PerRank(samples, deal)):
        say(step=step, rank=epoch.rank, sample=samples.pop(0), drawn=torch.rand(()).item())


def test_own_state_is_divided_as_the_caller_says(run):
    lines = run(dealt, 2, 2) + run(dealt, 3, 4) + run(dealt, 1, 6)
    assert [line["sample"] for line in lines] == list(range(12))


def seeded(epoch, total, _, by_rank):
    torch.manual_seed(epoch.rank if by_rank else 0)
    for step in epoch.steps(total):
        say(step=step, rank=epoch.rank, drawn=torch.rand(()).item())


def test_ranks_that_join_repeat_no_numbers_and_keep_the_programs_seeding(run):
    apart = run(seeded, 1, 2, True) + run(seeded, 3, 4, True) + run(seeded, 1, 5, True)
    assert len({line["drawn"] for line in apart}) == len(apart) == 9
    alike = [run(seeded, size, total, False, checkpoint="b") for size, total in [(1, 2), (3, 4)]]
    torch.manual_seed(0)
    expected = [torch.rand(()).item() for _ in range(4)]
    assert [line["drawn"] for line in alike[0] + alike[1]] == [
        expected[step] for step in (0, 1, 2, 2, 2, 3, 3, 3)
    ]


def unmarked(epoch, total, _, kind, when):
    state = {"same": 1.5, "count": 0, "ids": torch.arange(5), "mean": torch.ones(300)}
    state |= {"array": np.zeros(3), "seen": {1, 2}}
    for step in epoch.steps(total, totals=state):
        if (step, epoch.rank) == (when, 1):
            state[kind] = {3} if kind == "seen" else state[kind] + 1


@pytest.mark.parametrize(
    ("kind", "when"), [("count", 0), ("ids", 2), ("mean", 0), ("array", 2), ("seen", 2)]
)
def test_state_that_differs_unmarked_is_refused_by_name(run, tmp_path, kind, when):
    run(unmarked, 2, 4, kind, when, fails=f'"totals.{kind}"')
    assert not list((tmp_path / "saved").iterdir())


def rounded(epoch, total, _):
    model = nn.Linear(30, 30)
    nn.init.constant_(model.weight, 1 + epoch.rank * 2**-23)
    nn.init.constant_(model.bias, -float("inf"))
    for step in epoch.steps(total, model=model):
        say(step=step, rank=epoch.rank)


def test_rounding_and_masks_are_no_difference(run):
    assert len(run(rounded, 2, 2) + run(rounded, 2, 3)) == 6


def hybrid(epoch, total, folder):
    mesh = dist.init_device_mesh("cpu", (epoch.world_size // 2, 2), mesh_dim_names=("a", "b"))
    state = state_of(fully_shard(Model(), mesh=mesh))
    model, optimizer, schedule, cursor = state.values()
    stepper = gradcoord.torch.Stepper(model, max_norm=0.5)
    for step in epoch.steps(total, **state):
        rows = epoch.share(cursor.next())
        loss = loss_sum(model, rows)
        if (epoch.number, step, epoch.rank) == (1, 3, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        stepper.backward(loss, len(rows))
        say(step=step, size=epoch.world_size, loss=stepper.finish().loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def test_a_whole_replica_of_hsdp_goes_on_from_memory(pool, serve, tmp_path):
    options = {"address": serve("--gather", "60s").address, "checkpoint": tmp_path / "saved"}
    options |= {"min_workers": 2, "max_workers": 4, "multiple_of": 2}
    workers = [pool.add(_run, hybrid, 6, options) for _ in range(4)]
    assert sorted(worker.wait() for worker in workers) == [-signal.SIGKILL, 0, 0, 0], workers
    logs = sorted(map(said, workers), key=len)
    for log in logs[2:]:
        assert [(line["step"], line["size"]) for line in log] == list(enumerate([4, 4, 4, 2, 2, 2]))
        assert [line["loss"] for line in log] == pytest.approx(reference_losses(6), rel=1e-9)


def counted(epoch, total, folder):
    count = {"steps": 0}
    for step in epoch.steps(total, count=PerRank(count)):
        if step == 3:
            spring(folder, "step")
        count["steps"] += 1


def test_own_state_that_is_lost_with_no_folder_is_an_error(pool, serve):
    options = {"address": serve("--gather", "60s").address, "min_workers": 1, "max_workers": 2}
    pool.add(_run, counted, 6, options, traps=[("step", "SIGKILL")])
    survivor = pool.add(_run, counted, 6, options)
    assert survivor.wait() == 1 and "took its own ['count'] with it" in survivor.output, survivor


class Batches(torch.utils.data.Dataset):
    def __getitem__(self, position):
        cursor = Cursor()
        cursor.position = position
        return cursor.next()


def loading(epoch, total, _, parallel):
    """SIGTERM reaches the loader's process too, when the step's last round is over."""
    model, optimizer, schedule, _ = state_of(wrap(Model(), parallel)).values()
    stepper = gradcoord.torch.Stepper(model, max_norm=0.5)
    steps = epoch.steps(total, model=model, optimizer=optimizer, schedule=schedule)
    order = range(epoch.step, total)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 1}
    batches = iter(torch.utils.data.DataLoader(Batches(), None, sampler=order, **options))
    for step in steps:
        rows = epoch.share(next(batches))
        stepper.backward(loss_sum(model, rows), len(rows))
        say(step=step, rank=epoch.rank, loss=stepper.finish().loss)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            batches._workers[0].kill()
            batches._workers[0].join()
            time.sleep(0)  # Python runs the handler of SIGCHLD.
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_sigterm_that_also_ends_the_loader_loses_no_step(run, parallel):
    first = run(loading, 2, 20, parallel)
    assert first[-1]["step"] in (3, 4)
    losses = [line["loss"] for line in first + run(loading, 2, 7, parallel) if line["rank"] == 0]
    assert losses == pytest.approx(reference_losses(7), rel=1e-9)


def tied(epoch, total, _, parallel):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    wrapped = wrap(model, "ddp") if parallel == "ddp" else fully_shard(model, mesh=cpu_mesh())
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    stepper = gradcoord.torch.Stepper(wrapped)
    for step in epoch.steps(total, model=wrapped, optimizer=optimizer):
        stepper.backward(wrapped(torch.arange(4) + epoch.rank).square().sum(), 4)
        say(step=step, rank=epoch.rank, loss=stepper.finish().loss)
        optimizer.step()
        optimizer.zero_grad()


def cpu_mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_tied_weights_are_compared_and_come_back(run, parallel):
    whole = run(tied, 2, 4, parallel, checkpoint="whole")
    assert run(tied, 2, 2, parallel) + run(tied, 2, 4, parallel) == whole


def losing_rank_0(epoch, total, _):
    torch.manual_seed(0)
    for step in epoch.steps(total):
        if (epoch.number, epoch.rank, step) == (1, 0, 2):
            os._exit(0)
        say(step=step, drawn=torch.rand(()).item())


def test_last_rank_that_survives_alone_draws_what_all_would_have(pool, serve):
    options = {"address": serve("--gather", "60s").address, "job": "job"}
    options |= {"min_workers": 1, "max_workers": 2}
    workers = [pool.add(_run, losing_rank_0, 5, options) for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    torch.manual_seed(0)
    expected = {(step, torch.rand(()).item()) for step in range(5)}
    assert {(line["step"], line["drawn"]) for each in workers for line in said(each)} == expected
