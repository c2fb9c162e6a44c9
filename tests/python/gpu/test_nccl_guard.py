"""The guard, the Stepper and the clip on an engine that behaves as NCCL does."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord.torch import Stepper, clip_grad_norm_, default_job, engine_intact, guard
from gradcoord.torch._internals.tensors import local_tensor, placed_like

import queued_engine
from ranks import run_ranks
from scope_support import Boom, FailInBackward, caught, engine_sum
from stepper_support import MAX_NORM, Model, Reference, batches, everyone, run_window, sgd

WORLD = 2
FREED_WITHIN_S = 2.0


def ddp(model):
    # With views, nothing in backward touches the sum, so the host leaves it at once.
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))


def healthy(rank):
    queued_engine.install()
    for wrap in (ddp, fsdp):
        model, reference = Model(), Reference()
        wrapped, optimizer = wrap(model), sgd(model)
        stepper = Stepper(wrapped, MAX_NORM)
        for step in range(3):
            with guard():
                result = run_window(stepper, wrapped, batches(step, rank))
                reference.step(everyone(step, WORLD)).compare(result, model).update(optimizer)
    return engine_intact()


def test_a_healthy_run_matches_one_process():
    assert run_ranks(healthy, WORLD) == [True] * WORLD


def loss_sum(model, fail):
    return FailInBackward.apply(model(torch.ones(2, 3)), fail).sum()


def fail_if(fail):
    if fail:
        raise Boom("on purpose")


# Each is given a wrapped model and its optimizer, and returns a step in which rank 1 can fail.


def stepper_alone(model, optimizer):
    """With no guard. The host first waits in the read pass of finish()."""
    stepper = Stepper(model)

    def step(fail):
        stepper.backward(loss_sum(model, fail), 2)
        stepper.finish()
        optimizer.step()

    return step


def stepper_and_a_wait_of_the_callers(model, optimizer):
    stepper = Stepper(model)

    def step(fail):
        stepper.backward(loss_sum(model, fail), 2)
        torch.ones(1).tolist()  # As when the loss is printed.
        stepper.finish()
        optimizer.step()

    return step


def stepper_in_a_guard(model, optimizer):
    stepper = Stepper(model)

    def step(fail):
        with guard():
            for _ in stepper.window(range(2)):
                fail_if(fail)
                stepper.backward(loss_sum(model, False), 2)
            stepper.finish()
            optimizer.step()

    return step


def optimizer_in_a_guard(model, optimizer):
    def step(fail):
        with guard():
            loss_sum(model, fail).backward()
            optimizer.step()

    return step


def closure_in_a_guard(model, optimizer):
    def step(fail):
        with guard():
            optimizer.step(lambda: loss_sum(model, fail).backward())

    return step


def largest_element_in_a_guard(model, optimizer):
    return clip_in_a_guard(model, optimizer, "inf")


def clip_in_a_guard(model, _, order=2):
    def step(fail):
        with guard():
            loss_sum(model, fail).backward()
            clip_grad_norm_(model.parameters(), 1.0, order)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= parameter.grad

    return step


def guard_with_nothing_after_the_collective(*_):
    def step(fail):
        with guard():
            fail_if(fail)
            dist.all_reduce(torch.ones(3))

    return step


def stepper_beside_another_groups_failure(model, optimizer, balance_check):
    """The Stepper's own round succeeds, or fails the balance, on a sum that never happened."""
    stepper = Stepper(model, replica_check="off", balance_check=balance_check)
    group = default_job().group("other", range(WORLD))

    def step(fail):
        if not fail:
            stepper.backward(loss_sum(model, False), 2)
            stepper.finish()
            optimizer.step()
            return
        with pytest.raises(gradcoord.ArgumentError):
            group.abort("raised Boom: on purpose")
        with contextlib.suppress(gradcoord.BalanceError):  # A Stepper then makes one more round.
            stepper.layout.finish_step({}, 0, 0, step=1, replica_check="off")

    return step


CASES = {
    f"{case.__name__}, {wrap.__name__}": (case, wrap)
    for case, wraps in [
        (stepper_alone, [ddp, fsdp]),
        (stepper_and_a_wait_of_the_callers, [ddp]),
        (stepper_in_a_guard, [ddp, fsdp]),
        (optimizer_in_a_guard, [ddp, fsdp]),
        (closure_in_a_guard, [ddp]),
        (clip_in_a_guard, [ddp, fsdp]),
        (largest_element_in_a_guard, [ddp]),
        (guard_with_nothing_after_the_collective, [ddp]),
    ]
    for wrap in wraps
}


def weights(model):
    return [local_tensor(each).tolist() for each in model.parameters()]


def every_case(rank, folder):
    queued_engine.install()
    results = {}
    for number, (name, (case, wrap)) in enumerate(CASES.items()):
        model = nn.Linear(3, 4)
        wrapped = wrap(model)
        parameters, job = list(model.parameters()), default_job()
        step = case(wrapped, sgd(model))
        for _ in range(2):  # DDP's second forward holds a collective.
            step(False)
            model.zero_grad()
        before = [local_tensor(each).tolist() for each in parameters]
        job.barrier()
        start = time.monotonic()
        with caught() as result:
            step(rank == 1)
        result.seconds = time.monotonic() - start
        result.is_unchanged = before == [local_tensor(each).tolist() for each in parameters]
        result.keeps_job = default_job() is job
        result.intact = engine_intact()
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/{number}", rank=rank, world_size=WORLD)
        result.engine_sum = engine_sum()
        results[name] = result
    default_job().barrier()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(every_case, WORLD, tmp_path_factory.mktemp("stores"))


@pytest.mark.parametrize("name", CASES)
def test_a_rank_that_raises_frees_its_peer_before_anything_is_applied(results, name):
    for result in (each[name] for each in results):
        assert type(result.error) is gradcoord.ArgumentError
        assert result.error.ranks == [1] and "raised Boom: on purpose" in str(result.error)
        assert result.is_unchanged
        assert result.seconds < FREED_WITHIN_S


@pytest.mark.parametrize("name", CASES)
def test_the_default_job_outlives_the_default_group(results, name):
    for result in (each[name] for each in results):
        assert result.keeps_job and not result.intact
        assert result.engine_sum == 3


def beside_another_group(rank, balance_check):
    queued_engine.install()
    model = nn.Linear(3, 4)
    step = stepper_beside_another_groups_failure(ddp(model), sgd(model), balance_check)
    before = weights(model)
    with caught() as result:
        step(rank == 1)
        default_job().barrier()
    return str(result.error), before == weights(model)


@pytest.mark.parametrize("balance_check", ["off", "error"])
def test_a_step_that_succeeds_on_an_aborted_sum_is_not_applied(balance_check):
    for error, is_unchanged in run_ranks(beside_another_group, WORLD, balance_check):
        assert "a collective was aborted" in error and is_unchanged


def finished_but_unrecorded(rank):
    """Both fail just after a collective, which the recorder shows as open for another second."""
    engine, job = queued_engine.install(), default_job()
    time.sleep(queued_engine.POLL_S - time.monotonic() % queued_engine.POLL_S)
    with caught(), guard():
        dist.all_reduce(torch.ones(1))
        engine.wait()
        raise Boom("on purpose")
    return engine_intact(job), engine_sum()


def test_a_collective_that_the_recorder_has_not_seen_finish_is_not_stuck():
    assert run_ranks(finished_but_unrecorded, WORLD) == [(True, 3)] * WORLD


def with_the_old_wrapper(rank):
    queued_engine.install()
    model = ddp(nn.Linear(3, 4))
    stepper, errors = Stepper(model, replica_check="off"), []
    for fail in (rank == 1, False):
        with caught() as result, guard():
            stepper.backward(loss_sum(model, fail), 2)
            stepper.finish()
        errors.append(str(result.error))
        assert not engine_intact()
    return errors


def test_a_wrapper_whose_group_was_aborted_never_makes_another_step():
    for first, second in run_ranks(with_the_old_wrapper, WORLD):
        assert "on purpose" in first and "DDP's process group was aborted" in second


def bad_weight_behind_a_long_queue(rank):
    engine = queued_engine.install()
    model = ddp(nn.Linear(3, 4))
    stepper = Stepper(model)
    engine.streams[-1].work_s = 2.0
    with caught() as result:
        stepper.backward(loss_sum(model, False), -1 if rank == 1 else 2)
        stepper.finish()
    return result.error.ranks, engine_intact()


def test_a_bad_weight_keeps_the_engine_however_far_the_host_is_ahead():
    assert run_ranks(bad_weight_behind_a_long_queue, WORLD) == [([1], True)] * WORLD


def killed(rank, wait_first):
    queued_engine.install()
    model = ddp(nn.Linear(3, 4))
    stepper = Stepper(model)
    for _ in range(2):
        stepper.backward(loss_sum(model, False), 2)
        stepper.finish()
    default_job().barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with caught() as result:
        loss = loss_sum(model, False)
        if wait_first:  # Reading the loss waits for the forward's collectives, such as FSDP's.
            dist.all_reduce(torch.ones(1))
        stepper.backward_sum(loss, 2) if wait_first else stepper.backward(loss, 2)
        stepper.finish()
    return result.error


@pytest.mark.parametrize("wait_first", [False, True])
def test_a_stepper_names_a_rank_that_died_in_a_collective(wait_first):
    error = run_ranks(killed, WORLD, wait_first, may_die=[1])[0]
    assert type(error) is gradcoord.MembershipChanged and error.ranks == [1]


def summed_on_the_cpu(rank):
    queued_engine.install(card_only=True)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    model = Model()
    result = run_window(Stepper(model, MAX_NORM, summed=["*"]), model, batches(0, rank))
    Reference().step(everyone(0, WORLD)).compare(result, model)


def test_gradients_on_the_cpu_are_summed_in_a_group_that_refuses_them():
    run_ranks(summed_on_the_cpu, WORLD)


def offloaded(rank):
    """As under FSDP2's CPU offload: the mesh is on the card, and the shards are not."""
    torch.meta = torch.cpu  # DTensor asks the device's module how many there are.
    mesh = DeviceMesh.from_group(dist.group.WORLD, queued_engine.CARD.type)
    on_card = DTensor.from_local(torch.ones(2, dtype=torch.bfloat16), mesh, [Shard(0)])
    model = nn.Module()
    model.weight = nn.Parameter(placed_like(on_card, torch.ones(2, dtype=torch.bfloat16)))
    # The hook below stands in for FSDP2, which the Stepper then cannot see producing a gradient.
    stepper = Stepper(model, None, edited=["weight"], loss_replicas=1, lockstep=False)
    whole = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    whole.register_hook(lambda each: setattr(model.weight, "grad", placed_like(on_card, each)))
    for _ in range(2):  # bfloat16 microbatches are held apart, and then put back in `.grad`.
        stepper.backward((whole * torch.full((2,), 3.0)).sum(), 1)
    result = stepper.finish()
    return result.norm, local_tensor(model.weight.grad).tolist()


def test_offloaded_gradients_stay_on_the_cpu():
    assert run_ranks(offloaded, WORLD) == [(3.0, [1.5, 1.5])] * WORLD
