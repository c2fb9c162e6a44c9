"""What a caller may do to a model around a step: other backwards, freezing, moving."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as Ddp

from gradcoord.torch import Stepper

from ranks import run_ranks
from stepper_support import sgd, whole


class Sums(nn.Module):
    """The gradient of each element of a parameter is the factor that is given for it."""

    def __init__(self):
        super().__init__()
        self.main, self.aux = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

    def forward(self, **factors):
        return sum(factor * getattr(self, name).sum() for name, factor in factors.items())


def wrapped(engine):
    model = Sums()
    if engine == "fsdp":
        return model, fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if engine == "hsdp":
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
        return model, fully_shard(model, mesh=mesh)
    return model, Ddp(model, find_unused_parameters=True, gradient_as_bucket_view=engine == "view")


def first(tensor):
    return None if tensor is None else whole(tensor.detach())[0].item()


def gradients(model):
    return first(model.main.grad), first(model.aux.grad)


def step(stepper, model):
    """Its gradients are 1 and 2."""
    for _ in stepper.window(range(2)):
        stepper.backward(model(main=1, aux=2), 1)
    stepper.finish()


def test_a_backward_after_finish_leaves_alone_what_it_does_not_reach():
    model = Sums()
    step(stepper := Stepper(model, None), model)
    model(aux=10).backward()
    assert first(model.main.grad) == 1
    stepper.close()
    assert gradients(model) == (1, 12)


def backward_after_finish(rank, engines):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    for engine in engines:
        for then in ("update", "window", "zero_grad"):
            model, outer = wrapped(engine) if engine else (Sums(),) * 2
            stepper, optimizer = Stepper(outer, None), sgd(model)
            step(stepper, outer)
            for _ in range(2):
                outer(aux=5).backward()
            if then == "zero_grad":
                model.zero_grad()
                outer(aux=1).backward()
            if then != "window":
                optimizer.step()
                expected = (-1, -2 - 10 * ranks) if then == "update" else (0, -ranks)
                assert (first(model.main), first(model.aux)) == expected, (engine, then)
            if then == "zero_grad":
                model.zero_grad()
            step(stepper, outer)
            assert gradients(model) == (1, 7 if then == "window" else 2), (engine, then)


def test_a_backward_after_finish_counts_once_in_the_update_or_else_in_the_next_step():
    backward_after_finish(0, [None])
    run_ranks(backward_after_finish, 2, ["ddp", "view", "fsdp"])


def unsynced_strays(rank):
    for engine in ("fsdp", "hsdp"):
        model, _ = wrapped(engine)
        stepper = Stepper(model, None)
        hsdp = engine == "hsdp"
        set_sync = model.set_requires_all_reduce if hsdp else model.set_requires_gradient_sync
        for set_to_none in (True, False):
            for strays, kept in ((1, 0), (2, 1), (1, 1)):
                set_sync(False)
                for index in range(strays):
                    model(main=10, aux=10).backward()
                    if index < strays - kept:
                        model.zero_grad(set_to_none)
                set_sync(True)
                step(stepper, model)
                assert gradients(model) == (1 + 5 * kept, 2 + 5 * kept), (engine, strays, kept)


def test_zero_grad_clears_a_backward_that_fsdp_has_not_summed():
    run_ranks(unsynced_strays, 2)


def two_steppers(rank):
    for engine in ("ddp", "fsdp"):
        model, outer = wrapped(engine)
        steppers = [Stepper(outer, None), Stepper(outer, None)]
        for stepper in steppers * 2:
            step(stepper, outer)
            assert gradients(model) == (1, 2)
        for stepper in steppers * 2:
            outer(main=1, aux=2).backward()
            stepper.record(0, 1)
            stepper.finish()
            assert gradients(model) == (1, 2)


def test_one_steppers_gradients_never_count_in_anothers_step():
    run_ranks(two_steppers, 2)


def test_a_parameter_that_is_frozen_after_the_forward_gets_no_gradient():
    model = Sums()
    stepper, loss = Stepper(model, None), model(main=1, aux=2)
    model.aux.requires_grad_(False)
    stepper.backward(loss, 1)
    model.aux.requires_grad_(True)
    assert stepper.finish().finite and gradients(model) == (1, None)


def frozen_before_finish(rank):
    for engine in ("summed", "ddp", "fsdp"):
        model, outer = (Sums(),) * 2 if engine == "summed" else wrapped(engine)
        stepper = Stepper(outer, None, summed=["*"] if engine == "summed" else [])
        for _ in range(2):
            model.requires_grad_(True)
            stepper.backward(outer(main=1, aux=2) if rank else outer(main=1), 1)
            model.requires_grad_(False)
            stepper.finish()
            assert gradients(model) == (1, 1), engine


def test_a_parameter_that_is_frozen_after_the_backward_keeps_its_gradient():
    run_ranks(frozen_before_finish, 2)


def swapped(rank):
    model = nn.Linear(1, 2)
    plan = ColwiseParallel(use_local_output=False)
    stepper = Stepper(parallelize_module(model, init_device_mesh("cpu", (2,)), plan), None)
    for _ in range(3):
        stepper.backward(model(torch.ones(1, 1)).full_tensor().sum(), 1)
        assert stepper.finish().norm == pytest.approx(2)
        model.zero_grad()
        model.to("cpu").to("cpu")


def test_a_model_whose_tensors_were_swapped_still_balances():
    run_ranks(swapped, 2)
