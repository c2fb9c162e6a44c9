"""finish_async where it simply completes, known weights, and the Stepper under the compiler.

tests/cuda/test_queued_torch.py has the step that really is queued.
"""

import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord.torch import Stepper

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
)


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


def gradients(model):
    return [each.grad for each in model.parameters() if each.requires_grad]


def fill(stepper, model, microbatches, factor=1.0):
    for each in stepper.window(microbatches):
        loss_sum, weight = loss_of(model, each)
        stepper.backward(loss_sum * factor, weight)


def tokens_of(each):
    return (each[1] != -100).sum()


def test_on_a_cpu_it_completes_with_the_bits_of_finish(job):
    model, twin = Model(), Model()
    stepper = Stepper(model, MAX_NORM, job=job)
    expected = run_window(Stepper(twin, MAX_NORM, job=job), twin, batches(0, 0))
    fill(stepper, model, batches(0, 0))
    pending = stepper.finish_async()
    assert pending.ready() and pending.result() == expected and stepper.stats.updates == 1
    scalars = pending.norm, pending.loss, pending.ok
    assert [each.tolist() for each in scalars] == [expected.norm, expected.loss, True]
    assert all(map(torch.equal, gradients(model), gradients(twin)))


@pytest.mark.parametrize("fault", ["nan", "error"])
def test_step_that_is_not_ok_leaves_zeros_and_is_skipped_by_a_fused_optimizer(job, fault):
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    stepper = Stepper(model, optimizer=optimizer, fused=True, job=job)
    fill(stepper, model, batches(0, 0), math.nan if fault == "nan" else 1)
    model.head.weight.grad.mul_(3)
    pending = stepper.finish_async()
    assert not pending.ok and pending.norm.isnan() and not any(map(torch.any, gradients(model)))
    optimizer.step()
    assert all(map(torch.equal, model.parameters(), Model().parameters()))
    if fault == "nan":
        assert not pending.result().finite
    else:
        assert failure_of(pending.result)[0] == "BalanceError"
    assert run_window(stepper, model, batches(0, 0)).finite


@pytest.mark.parametrize("by_scaler", [False, True])
def test_fused_sgd_that_skips_its_first_step_starts_its_momentum_at_the_next(job, by_scaler):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5, dampening=0.75, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=by_scaler)
    options = {"loss_scale": scaler, "optimizer": optimizer, "fused": not by_scaler}
    stepper = Stepper(model, None, job=job, **options)
    for gradient, weight in ((math.nan, 0), (4, -4), (math.nan, -4), (4, -7)):
        stepper.backward(model(torch.ones(1)).sum() * gradient, 1)
        stepper.finish_async()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert model.weight.item() == weight


@pytest.mark.parametrize("then", ["finish", "finish_async", "close", "reset"])
def test_error_that_nobody_asked_for_is_raised_once_by_what_comes_next(job, then):
    model = Model()
    stepper = Stepper(model, MAX_NORM, job=job)
    fill(stepper, model, batches(0, 0))
    model.head.weight.grad.mul_(3)
    stepper.finish_async()
    fill(stepper, model, batches(1, 0))
    if then == "reset":
        stepper.reset()
    else:
        with pytest.raises(gradcoord.BalanceError, match=r"head\.weight"):
            getattr(stepper, then)()
    assert gradients(model) == [None] * len(gradients(model))
    stepper = Stepper(model, MAX_NORM, job=job) if then == "close" else stepper
    Reference().step(batches(0, 0)).compare(run_window(stepper, model, batches(0, 0)), model)


def test_error_that_is_asked_for_inside_the_next_window_discards_it(job):
    model = Model()
    stepper = Stepper(model, MAX_NORM, job=job)
    fill(stepper, model, batches(0, 0))
    model.head.weight.grad.mul_(3)
    pending = stepper.finish_async()
    fill(stepper, model, batches(1, 0))
    assert failure_of(pending.result)[0] == "BalanceError" and stepper.microbatches == 0
    Reference().step(batches(0, 0)).compare(run_window(stepper, model, batches(0, 0)), model)


def test_with_known_weights_a_step_that_is_not_clipped_writes_nothing(job):
    model, reference = Model(), Reference().step(batches(0, 0))
    stepper = Stepper(model, 1e3, job=job)
    for each in stepper.window(iter(batches(0, 0)), weights=tokens_of):
        stepper.backward(loss_of(model, each)[0])
    before = [(each.clone(), each._version) for each in gradients(model)]
    result = stepper.finish()
    assert result.factor == 1 and result.weight == reference.weight
    assert relative([result.norm, result.loss], [reference.norm, reference.loss]) < 1e-6
    for gradient, (copy, version) in zip(gradients(model), before, strict=True):
        assert torch.equal(gradient, copy) and gradient._version == version


def test_with_known_weights_a_float16_sum_does_not_overflow(job):
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float16)
    stepper, rows = Stepper(model, None, job=job), torch.full((1000, 1), 100.0).half()
    for weights in (None, len):
        for each in stepper.window([rows], weights=weights):
            stepper.backward(model(each).float().sum(), len(each))
        result = stepper.finish()
        assert result.finite == (weights is len)
    assert result.norm == pytest.approx(100, rel=1e-3)


@pytest.mark.parametrize("weight", [3e6, 1e8])
def test_known_weight_whose_reciprocal_a_float16_loss_would_lose_is_refused(job, weight):
    def norm(loss_scale):
        model = torch.nn.Linear(1, 1, bias=False)
        stepper = Stepper(model, None, loss_scale=loss_scale, job=job)
        for each in stepper.window([torch.ones(1)], weights=lambda _: weight):
            stepper.backward(model(each).half().sum())
        return stepper.finish().norm

    with pytest.raises(gradcoord.ArgumentError, match="float16, which cannot hold"):
        norm(1)
    assert norm(2**15) == pytest.approx(1 / weight, rel=1e-3)


@pytest.mark.parametrize("weights", [[], [0, 0], [0, 3]])
def test_known_weights_may_be_zero(job, weights):
    model = torch.nn.Linear(1, 1, bias=False)
    stepper = Stepper(model, None, job=job)
    for weight in stepper.window(iter(weights), weights=float):
        stepper.backward(model(torch.ones(1)).sum() * (6 if weight else math.nan))
    result = stepper.finish_async().result()
    assert (result.weight, result.norm) == (sum(weights), 2 if any(weights) else 0)


def test_weights_that_were_not_kept_to_are_refused(job, tmp_path):
    model = Model()
    stepper = Stepper(model, MAX_NORM, job=job)

    def run(weights, act=lambda each: stepper.backward(*loss_of(model, each))):
        for each in stepper.window(batches(0, 0), weights=weights):
            if act(each):
                break
        stepper.finish()

    for arguments, words in [
        ((lambda each: 2 * tokens_of(each),), "was announced"),
        ((tokens_of, lambda each: stepper.backward(loss_of(model, each)[0]) or 1), "was announced"),
        ((lambda _: 0,), "was announced"),
        ((lambda _: -1,), "weight is -1"),
        ((lambda _: [1, 2],), "one real number"),
        ((lambda _: {"tokens": 1},), "a loss without terms"),
        (([1, 2, 3],), "a function"),
        ((tokens_of, lambda _: stepper.save(tmp_path / "window")), "cannot be saved"),
    ]:
        kind, text, _ = failure_of(run, *arguments)
        assert kind == "ArgumentError" and words in text
        stepper.reset()
    stepper.backward(*loss_of(model, batches(0, 0)[0]))
    assert "has begun" in failure_of(run, tokens_of)[1]
    run(lambda _: 0, lambda each: stepper.backward(loss_of(model, each)[0]))
    Reference().step(batches(0, 0)).compare(run_window(stepper, model, batches(0, 0)), model)


def train_with_weights(rank):
    mesh = init_device_mesh("cpu", (2,))
    for engine in ("ddp", "fsdp", "tensor"):
        model = wrapped = Model()
        if engine == "ddp":
            wrapped = DistributedDataParallel(model)
        elif engine == "fsdp":
            fully_shard(model, mesh=mesh)
        else:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(model.blocks[1], mesh, plan)
        place, places = (0, 1) if engine == "tensor" else (rank, 2)
        reference, optimizer = Reference(), sgd(model)
        with Stepper(wrapped, MAX_NORM, loss_scale=4) as stepper:
            for step in range(3):
                for each in stepper.window(batches(step, place), weights=tokens_of):
                    stepper.backward(loss_of(wrapped, each)[0])
                result = stepper.finish_async().result()
                reference.step(everyone(step, places)).compare(result, model).update(optimizer)

    # Only one rank asks for the error, and both fail the next step.
    wrapped = DistributedDataParallel(model := Model())
    stepper = Stepper(wrapped, MAX_NORM)
    fill(stepper, wrapped, batches(0, rank))
    model.head.weight.grad.mul_(3)
    pending = stepper.finish_async()
    assert not pending.ok and (rank == 1 or failure_of(pending.result)[0] == "BalanceError")
    failure = failure_of(run_window, stepper, wrapped, batches(0, rank))
    Reference().step(everyone(0, 2)).compare(run_window(stepper, wrapped, batches(0, rank)), model)
    return failure[0], "head.weight" in failure[1]


def test_ranks_train_with_known_weights_and_fail_together():
    assert run_ranks(train_with_weights, 2) == [("ArgumentError", True), ("BalanceError", True)]


@pytest.mark.parametrize("own_backward", [False, True])
def test_stepper_inside_a_compiled_function_gives_the_eager_result(job, own_backward):
    model, compiled = Model(), []
    stepper, reference, optimizer = Stepper(model, MAX_NORM, job=job), Reference(), sgd(model)

    def step(microbatches):
        for each in stepper.window(microbatches):
            if own_backward:
                stepper.record(*loss_of(model, each)).backward()
            else:
                stepper.backward(*loss_of(model, each))
        return stepper.finish_async()

    torch.compiler.reset()
    step = torch.compile(step, backend=lambda graph, _: compiled.append(graph) or graph.forward)
    for number in range(3):
        result = step(batches(number, 0)).result()
        reference.step(batches(number, 0)).compare(result, model).update(optimizer)
    assert any("embedding" in graph.code for graph in compiled), "the model was not compiled"
