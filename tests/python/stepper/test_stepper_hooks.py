"""On a GPU most gradient hooks are muted in a Stepper's backward. Here CPU tensors stand in."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord.torch import Stepper
from gradcoord.torch._stepper import production

from ranks import run_ranks
from stepper_support import whole

PERIOD, COUNT = 8, 32


class Chosen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.p = torch.nn.ParameterList(torch.ones(2) for _ in range(COUNT))

    def forward(self, places):
        return sum(self.p[place].sum() for place in places)


@pytest.fixture
def stepping(monkeypatch):
    """A Stepper whose first steps, which check every parameter, are behind it."""
    monkeypatch.setattr(production, "is_scanned", lambda _: False)
    heard, hear = [], production.Production._on_gradient
    monkeypatch.setattr(
        production.Production, "_on_gradient", lambda *given: (heard.append(1), hear(*given))
    )
    with gradcoord.connect(world_size=1) as job:
        model = Chosen()
        stepper = Stepper(model, None, balance_period=PERIOD, job=job)
        for _ in range(PERIOD):
            stepper.backward(model(range(COUNT)), 1)
            stepper.finish()
        heard.clear()
        yield stepper, model, heard


def test_each_parameter_is_heard_once_in_a_period_which_is_enough_for_the_balance(stepping):
    stepper, model, heard = stepping
    for _ in range(PERIOD):
        stepper.backward(model(range(COUNT)), 1)
        assert stepper.finish().norm == 8
    assert len(heard) == COUNT
    with pytest.raises(gradcoord.BalanceError, match=r"p\.5"):
        for _ in range(PERIOD):
            stepper.backward(model(range(COUNT)), 1)
            model.p[5].grad.mul_(2)
            stepper.finish()


def test_the_callers_backward_is_heard_also_after_one_that_raised(stepping):
    stepper, model, heard = stepping
    loss = model(range(COUNT))
    loss.register_hook(mock.Mock(side_effect=KeyError, __name__="raises"))
    with pytest.raises(KeyError):
        stepper.backward(loss, 1)
    stepper.record(model(range(COUNT)), 1).backward()
    assert len(heard) == COUNT and stepper.finish().norm == 8


def with_unused(rank, engine):
    model, found = Chosen(), []
    wrapped = DistributedDataParallel(model) if engine == "ddp" else fully_shard(model)
    with mock.patch.object(production, "is_scanned", lambda _: False):
        stepper = Stepper(wrapped, None, normalize="none", balance_period=PERIOD)
        for step in range(PERIOD + 2):
            for places in stepper.window([[step], [step + 1, 20 + rank], [step]]):
                stepper.backward(wrapped(places), 1)
            stepper.finish()
            gradients = {i: p.grad for i, p in enumerate(model.p) if p.grad is not None}
            found.append({i: whole(each)[0].item() for i, each in gradients.items()})
    return found


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_only_what_no_microbatch_of_any_rank_used_has_no_gradient(engine):
    expected = [{step: 4, step + 1: 2, 20: 1, 21: 1} for step in range(PERIOD + 2)]
    assert run_ranks(with_unused, 2, engine) == [expected] * 2
