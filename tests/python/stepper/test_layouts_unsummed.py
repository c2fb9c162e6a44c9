"""What FSDP2 holds with sync off: each release of torch keeps, sums and drops it in its own way."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gradcoord
from gradcoord.torch import Stepper

from ranks import run_ranks
from scope_support import Boom, FailInBackward
from stepper_support import relative, whole

WORLD, MICROBATCHES = 2, 3
POLICIES = {
    "float32": (MixedPrecisionPolicy(), 1e-5),
    "mixed": (MixedPrecisionPolicy(torch.bfloat16, torch.float32), 3e-2),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)
        self.early, self.late = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def forward(self, rank, index, fail=None):
        """Only rank 0 uses `early`, in its first microbatch, and rank 1 `late`, in its last."""
        rows = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * rank + index))
        hidden = self.first(rows.to(self.early.dtype)).tanh()
        if fail == "forward":
            raise Boom("on purpose")
        output = self.second(FailInBackward.apply(hidden, fail == "backward"))
        gain = {(0, 0): self.early, (1, MICROBATCHES - 1): self.late}.get((rank, index), 1)
        return (output * gain).double().square().sum()


def run(model, stepper, rank, leave_after=None):
    for index in stepper.window(iter(range(MICROBATCHES))):
        stepper.backward(model(rank, index), 1)
        if index + 1 == leave_after:
            break


# Each leaves a window for finish(), and returns its length.


def whole_window(model, stepper, rank):
    run(model, stepper, rank)
    return MICROBATCHES


def left_early(model, stepper, rank):
    run(model, stepper, rank, leave_after=2)
    return 2


def after_a_reset(model, stepper, rank):
    run(model, stepper, rank, leave_after=2)
    stepper.reset()
    return whole_window(model, stepper, rank)


def after_exceptions(model, stepper, rank):
    for where in ("forward", "backward"):
        with pytest.raises((Boom, gradcoord.ArgumentError)):
            for index in stepper.window(range(MICROBATCHES)):
                stepper.backward(model(rank, index, where if index == 1 else None), 1)
        stepper.reset()
    return whole_window(model, stepper, rank)


CASES = [whole_window, left_early, after_a_reset, after_exceptions]


def error_of(model, microbatches):
    reference = Model().double()
    places = list(itertools.product(range(WORLD), range(microbatches)))
    (sum(reference(*place) for place in places) / len(places)).backward()
    pairs = list(zip(model.parameters(), reference.parameters(), strict=True))
    assert all((p.grad is None) == (r.grad is None) for p, r in pairs)
    return max(relative(whole(p.grad), r.grad) for p, r in pairs if r.grad is not None)


def every_case(rank):
    mesh, errors = init_device_mesh("cpu", (WORLD,)), {}
    for name, (policy, _) in POLICIES.items():
        model = Model()
        for module in (model.first, model.second, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        # What a backward has left before the Stepper is made must not count either.
        model.set_requires_gradient_sync(False)
        model(rank, 1).backward()
        stepper = Stepper(model, max_norm=None)
        for case in CASES:
            microbatches = case(model, stepper, rank)
            assert stepper.finish().weight == WORLD * microbatches
            errors[name, case.__name__] = error_of(model, microbatches)
    return errors


@pytest.fixture(scope="module")
def errors():
    return run_ranks(every_case, WORLD, timeout=60)


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
@pytest.mark.parametrize("policy", POLICIES)
def test_each_gradient_is_that_of_one_process(errors, policy, case):
    assert max(each[policy, case] for each in errors) < POLICIES[policy][1]
