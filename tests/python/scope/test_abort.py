"""guard: a rank that waits in the engine for a failed peer comes out, with the peer's error."""

import functools
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradcoord
from gradcoord.torch import default_job, engine_intact, guard
from gradcoord.torch._ranks import breaking, waits

from ranks import run_ranks
from scope_support import Boom, FailInBackward, caught, engine_sum, rebuild_engine

WORLD = 3


def alarm_of(job):
    """An event that is set once this rank has been told of a failure."""
    told = threading.Event()
    return told, job.watch(lambda _: told.set())


def all_reduce(fail):
    group = dist.new_group()

    def run():
        if fail:
            raise Boom("on purpose")
        dist.all_reduce(torch.ones(3), group=group)

    return run


def receive(fail):
    def run():
        if fail:
            raise Boom("on purpose")
        dist.recv(torch.ones(3), src=1)

    return run


def ddp(fail):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    return lambda: FailInBackward.apply(model(torch.ones(2, 3)), fail).sum().backward()


def fsdp(fail):
    mesh = init_device_mesh("cpu", (WORLD,))
    model = fully_shard(torch.nn.Linear(3, 3), mesh=mesh)
    return lambda: FailInBackward.apply(model(torch.ones(2, 3)), fail).sum().backward()


def blocked(rank, job, prepare):
    run = prepare(rank == 1)
    with caught() as result, guard(job):
        run()
    return result


def late(rank, job):
    """The failure arrives before the peers are even in the guard."""
    told, watching = alarm_of(job)
    with watching:
        job.barrier()
        assert rank == 1 or told.wait(30)
    return blocked(rank, job, receive)


def left_over(rank, job):
    """Nobody is blocked, but a collective was begun that rank 1 never joins."""
    with caught() as result, guard(job):
        if rank == 1:
            raise Boom("on purpose")
        dist.all_reduce(torch.ones(3), async_op=True)
        job.barrier()
    return result


def busy(rank, job):
    """Ranks 0 and 2 hear of the failure while they work, and go on using the engine."""
    pair = dist.new_group([0, 2])
    told, watching = alarm_of(job)
    looks = threading.Semaphore(0)
    unfinished = breaking.open_collectives
    with watching, pytest.MonkeyPatch.context() as patch, caught() as result, guard(job):
        patch.setattr(breaking, "open_collectives", lambda g: (looks.release(), unfinished(g))[1])
        job.barrier()
        if rank == 1:
            raise Boom("on purpose")
        assert told.wait(30)
        for _ in range(round(1.5 * waits._GLOO_AGE_S / waits.POLL_S)):
            assert looks.acquire(timeout=30)
            dist.all_reduce(torch.ones(3), group=pair)
        job.barrier()
    return result


def nested(rank, job):
    with caught() as result, guard(job), guard(job):
        if rank == 1:
            raise Boom("on purpose")
        job.barrier()
    return result


def local_argument_error(rank, job):
    """This error of gradcoord's spent no round, so the guard must."""
    with caught() as result, guard(job):
        if rank == 1:
            gradcoord.LossTotals().add(1.0, -1.0)
        job.barrier()
    return result


BREAKING = {
    "all_reduce": functools.partial(blocked, prepare=all_reduce),
    "ddp": functools.partial(blocked, prepare=ddp),
    "fsdp": functools.partial(blocked, prepare=fsdp),
    "late": late,
    "left_over": left_over,
}
# These come last, so that they also show that the earlier failures have left nothing behind.
HARMLESS = {"busy": busy, "nested": nested, "local_argument_error": local_argument_error}


def every_case(rank, folder):
    job = gradcoord.connect()
    results = {}
    for name, case in (BREAKING | HARMLESS).items():
        result = results[name] = case(rank, job)
        result.next_round = job.all_reduce([rank], tag=name)
        result.intact = engine_intact(job)
        if not result.intact:
            rebuild_engine(folder / name)
        result.engine_sum = engine_sum()
    job.barrier()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(every_case, WORLD, tmp_path_factory.mktemp("stores"))


@pytest.mark.parametrize("name", BREAKING | HARMLESS)
def test_every_rank_gets_the_cause_and_stays_in_step(results, name):
    cause = "ArgumentError" if name == "local_argument_error" else "Boom"
    for result in (each[name] for each in results):
        assert type(result.error) is gradcoord.ArgumentError
        assert result.error.ranks == [1]
        assert f"raised {cause}: " in str(result.error)
        assert result.next_round == [3]
        assert result.engine_sum == 6
    assert results[1][name].cause == cause


@pytest.mark.parametrize("name", BREAKING | HARMLESS)
def test_the_engine_is_broken_only_if_a_collective_was_stuck(results, name):
    assert [each[name].intact for each in results] == [name in HARMLESS] * WORLD


def killed(rank):
    job = default_job()
    job.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    # Rank 0 waits for rank 1, so Gloo alone would not tell it that rank 2 is gone.
    with caught() as result, guard():
        dist.recv(torch.ones(1), src=rank + 1)
    return result


def test_a_dead_rank_is_named_to_those_who_wait_behind_others():
    for result in run_ranks(killed, WORLD, may_die=[2])[:2]:
        assert type(result.error) is gradcoord.MembershipChanged
        assert result.error.ranks == [2]


def without_a_recorder(rank):
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    waits._BLIND_PATIENCE_S = 0.2
    job = default_job()
    result = blocked(rank, job, all_reduce)
    result.intact = engine_intact(job)
    return result


def test_a_rank_comes_out_when_torch_records_no_collectives():
    for result in run_ranks(without_a_recorder, 2):
        assert result.error.ranks == [1]
        assert not result.intact


def test_a_process_group_is_refused_in_place_of_a_group():
    with pytest.raises(gradcoord.ArgumentError, match="`group` is a str"):
        guard("world")
