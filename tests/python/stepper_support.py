"""A small language model, its batches, and one float64 process to compare a Stepper with."""

import logging
import warnings

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

import ranks

ranks.preload("pytest", "gradcoord.torch")
torch.set_num_threads(1)

VOCABULARY, WIDTH, LENGTH = 11, 6, 4
MAX_NORM = 0.05
TOLERANCE = 1e-5

# It advises on the speed of full_tensor(), which only the comparison calls.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 10)
        self.down = nn.Linear(10, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Model(nn.Module):
    """Its rows do not divide among 4 ranks, and `gain` leaves three of them an empty shard."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.gain = nn.Parameter(torch.ones(1))
        self.blocks[0].up.bias.requires_grad_(False)
        self.to(dtype)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens)))) * self.gain


def batch(step, rank, index, rows=None):
    """Batches differ in rows and tokens. Rank 1 has no tokens in step 1, nor 0 in its last."""
    generator = torch.Generator().manual_seed(1000 * step + 10 * rank + index)
    shape = (rows or 1 + (2 * rank + index + step) % 4, LENGTH)
    tokens, labels = torch.randint(VOCABULARY, (2, *shape), generator=generator)
    ignored = torch.rand(shape, generator=generator) < 0.15 * (1 + rank % 3)
    if (step, rank) == (1, 1) or (step, rank, index) == (2, 0, 2):
        ignored[:] = True
    return tokens, labels.masked_fill(ignored, -100)


def batches(step, rank, microbatches=3):
    return [batch(step, rank, index) for index in range(microbatches)]


def everyone(step, places, microbatches=3):
    return [each for rank in range(places) for each in batches(step, rank, microbatches)]


def loss_and_weight(logits, labels):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss_sum = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return loss_sum, (labels != -100).sum()


def loss_of(model, each):
    return loss_and_weight(model(each[0]), each[1])


def run_window(stepper, model, microbatches):
    for each in stepper.window(microbatches):
        stepper.backward(*loss_of(model, each))
    return stepper.finish()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def relative(value, expected):
    value, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (value, expected))
    difference = (value.to_dense() - expected.to_dense()).norm()
    return float(difference / expected.to_dense().norm()) if difference != 0 else 0.0


class Reference:
    """One process in float64 on the whole batch, with nothing of gradcoord's."""

    def __init__(self, model=None, max_norm=MAX_NORM):
        self.model = (Model() if model is None else model).double()
        self.max_norm = max_norm
        self.errors = {"loss": 0.0, "norm": 0.0, "gradients": 0.0}

    def step(self, microbatches, loss=loss_of, divisor=None):
        self.model.zero_grad()
        sums, weights = zip(*(loss(self.model, each) for each in microbatches), strict=True)
        self.weight = float(sum(weights))
        self.loss = float(sum(sums).detach()) / self.weight
        (sum(sums) / (divisor or self.weight)).backward()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        self.norm = float(torch.cat([g.to_dense().flatten() for g in gradients]).norm())
        assert self.norm > 2 * self.max_norm, "clipping must be active"
        for gradient in gradients:
            gradient *= self.max_norm / (self.norm + 1e-6)
        return self

    def compare(self, result, parameters, tolerance=TOLERANCE):
        """Each parameter's gradient is held to the tolerance, not only all of them together."""
        assert result.finite and result.clipped and result.weight == self.weight, result
        found = [("loss", "loss", result.loss, self.loss), ("norm", "norm", result.norm, self.norm)]
        if isinstance(parameters, nn.Module):
            parameters = dict(parameters.named_parameters())
        assert parameters
        for name, parameter in parameters.items():
            expected = self.model.get_parameter(name).grad
            if expected is None:
                assert parameter.grad is None, name
            else:
                found.append(("gradients", name, whole(parameter.grad), expected))
        for kind, name, value, expected in found:
            error = relative(value, expected)
            assert error <= tolerance, f"{name} is off by {error:.3g}"
            self.errors[kind] = max(self.errors[kind], error)
        return self

    def update(self, *optimizers):
        torch.optim.SGD(self.model.parameters(), lr=1.0).step()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sgd(*models, **options):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=1.0, **options)


def failure_of(function, *arguments, **keywords):
    """The kind, text and ranks of what the call raises, in a form that ranks can return."""
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return type(error).__name__, str(error), getattr(error, "ranks", None)
    raise AssertionError("nothing was raised")


def strict_warnings():
    warnings.filterwarnings("error", message=".*(loss_replicas|no weight).*")
