"""Several NCCL ranks that share one card, beside one float64 process. On the CPU they use Gloo."""

import json
import signal
import time

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradcoord.torch import Stepper, clip_grad_norm_, guard, run_elastic

import elastic_support
from gpu_support import TOLERANCE, backend_on, moved, on_card, train
from ranks import run_ranks
from stepper_support import (
    MAX_NORM,
    Model,
    Reference,
    batches,
    everyone,
    failure_of,
    loss_of,
    relative,
    run_window,
    sgd,
    whole,
)


def _joined(rank, device, store, body, *arguments):
    dist.init_process_group(backend_on(device), f"file://{store}", rank=rank, world_size=2)
    return body(rank, device, *arguments)


@pytest.fixture
def pair(device, tmp_path):
    """`pair(body, *arguments)` returns `body(rank, device, *arguments)` of two ranks."""
    start = (_joined, 2, device, tmp_path / "store")
    return lambda *work: run_ranks(*start, *work, process_group=False, timeout=50)


def _wrapped(engine, device):
    model = Model().to(device)
    if engine == "ddp":
        return DistributedDataParallel(model), model
    mesh = init_device_mesh(device, (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model, model


def _stepping(rank, device, engine):
    wrapped, model = _wrapped(engine, device)
    return train(Stepper(wrapped, MAX_NORM), wrapped, model, device, rank, 2)


def _queueing(rank, device, engine):
    wrapped, model = _wrapped(engine, device)
    stepper, reference, optimizer = Stepper(wrapped, MAX_NORM), Reference(), sgd(model)
    steps = []
    for step in range(3):
        for each in stepper.window(moved(batches(step, rank), device)):
            stepper.backward(*loss_of(wrapped, each))
        steps.append((stepper.finish_async(), reference.step(everyone(step, 2)).norm))
        reference.update(optimizer)
    for pending, expected in steps:
        assert pending.norm.item() == pending.result().norm == pytest.approx(expected, TOLERANCE)
    return pending.result().norm


def _clipping(rank, device):
    model, _ = _wrapped("fsdp", device)
    reference = Reference().step(everyone(0, 2, 1))
    loss_sum, _ = loss_of(model, moved(batches(0, rank, 1), device)[0])
    (2 * loss_sum / reference.weight).backward()  # FSDP2 takes the ranks' mean.
    norm = clip_grad_norm_(model.parameters(), MAX_NORM).item()
    assert norm == pytest.approx(reference.norm, rel=TOLERANCE)
    expected = reference.model.head.weight.grad
    assert relative(whole(model.head.weight.grad).cpu(), expected) < TOLERANCE
    return norm


@on_card
def test_ddp_stepper_trains_as_float64_does(pair):
    first, second = pair(_stepping, "ddp")
    assert first == second


@on_card
def test_fsdp_stepper_trains_as_float64_does(pair):
    first, second = pair(_stepping, "fsdp")
    assert first == second


@on_card
def test_ddp_steps_that_are_queued_train_as_float64_does(pair):
    first, second = pair(_queueing, "ddp")
    assert first == second


@on_card
def test_fsdp_steps_that_are_queued_train_as_float64_does(pair):
    first, second = pair(_queueing, "fsdp")
    assert first == second


@on_card
def test_fsdp_gradients_are_clipped_as_float64s_are(pair):
    first, second = pair(_clipping)
    assert first == second


def _raising(rank, device, engine):
    """Returns the error, when rank 1 raised, and when this rank was free."""
    wrapped, _ = _wrapped(engine, device)
    stepper = Stepper(wrapped, MAX_NORM)
    microbatches = moved(batches(0, rank), device)
    raised = []

    def step(fails):
        with guard():
            if fails:
                time.sleep(1)  # By then its peer is waiting in a collective.
                raised.append(time.monotonic())
                raise ValueError("a bad batch")
            run_window(stepper, wrapped, microbatches)

    # The communicator forms in the first step, and DDP makes its buckets again in the second.
    for _ in range(2):
        step(False)
        wrapped.zero_grad()
    return failure_of(step, rank == 1), raised, time.monotonic()


@on_card
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_raising_rank_frees_its_peer_within_two_seconds(pair, engine, record_property):
    (error, _, freed), (own_error, (raised,), _) = pair(_raising, engine)
    record_property(f"{engine} freed after", f"{freed - raised:.2f} s")
    assert error == own_error and "a bad batch" in error[1] and error[2] == [1]
    assert freed - raised < 2


def _elastic(folder, device, address):
    def run(epoch):
        state = elastic_support.state_of(
            DistributedDataParallel(elastic_support.Model().to(device))
        )
        model, optimizer, schedule, cursor = state.values()
        stepper = Stepper(model, elastic_support.MAX_NORM)
        for step in epoch.steps(10**6, **state):
            time.sleep(0.03)  # It runs until it is killed, so this only saves the processor.
            rows = epoch.share(cursor.next()).to(device)
            stepper.backward(elastic_support.loss_sum(model, rows), len(rows))
            result = stepper.finish()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            epoch.commit()
            line = {"step": step, "loss": result.loss, "time": time.monotonic()}
            line |= {"epoch": epoch.number, "world_size": epoch.world_size}
            with (folder / "steps").open("a") as log:
                log.write(json.dumps(line) + "\n")

    run_elastic(run, address=address, min_workers=2, max_workers=3, backend=backend_on(device))


@on_card
def test_elastic_workers_go_on_after_a_kill_with_the_losses_of_one_process(
    device, pool, serve, record_property
):
    address = serve().address
    victim, *others = (pool.add(_elastic, device, address) for _ in range(3))
    pool.trains_with(victim, *others)
    killed = time.monotonic()
    victim.send_signal(signal.SIGKILL)
    epoch = pool.trains_with(*others)
    resumed = next(line["time"] for line in others[0].steps if line["epoch"] == epoch)
    record_property("went on after", f"{resumed - killed:.2f} s")
    pool.trains_with(*others, pool.add(_elastic, device, address))
    pool.close()
    pool.check_losses()
