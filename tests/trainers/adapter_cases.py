"""A small language model on rows of uneven length, and one float64 process that trains it."""

import dataclasses
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, mse_loss

from ranks import run_ranks

WORDS, LENGTH, LIMIT = 13, 6, 0.25


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed, self.up = nn.Embedding(WORDS, 8), nn.Linear(8, 16)
            self.head = nn.Linear(16, WORDS)

    def forward(self, tokens):
        return self.head(self.up(self.embed(tokens)).tanh())


def rows(count, empty=()):
    """Each has from 1 to LENGTH labels, but those in `empty`."""
    made = []
    for number in range(count):
        generator = torch.Generator().manual_seed(number)
        tokens, labels = torch.randint(WORDS, (2, LENGTH), generator=generator)
        labels[0 if number in empty else 1 + number * number % 7 % LENGTH :] = -100
        made.append({"tokens": tokens, "labels": labels, "number": number})
    return made


def mean_loss(model, batch):
    logits = model(batch["tokens"])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def two_terms(model, batch):
    """One is a mean over labels, and the other over rows."""
    logits = model(batch["tokens"])
    first = logits[:, 0, 0]
    return {
        "words": cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()),
        "rows": 0.5 * mse_loss(first, torch.ones_like(first)),
    }


def labels_in(batch):
    return (batch["labels"] != -100).sum()


def term_weights(batch):
    return {"words": labels_in(batch), "rows": len(batch["labels"])}


class Wrapper(torch.optim.Optimizer):
    """It looks like the optimizer inside, which does not see what is set on it."""

    def __init__(self, inner):
        vars(self).update(vars(inner), inner=inner)

    def step(self, closure=None):
        return self.inner.step(closure)


def optimizer_of(parameters, adam=False, wrapped=False, **options):
    """With momentum and decay, a step that should have been skipped shows."""
    if wrapped:
        return Wrapper(optimizer_of(parameters, adam, **options))
    if adam:  # With the usual `eps`, rounding decides the update of a tiny gradient.
        return torch.optim.AdamW(parameters, lr=0.1, eps=0.01, **options)
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.9, weight_decay=0.01, **options)


def whole(model):
    values = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([each.detach().double().flatten() for each in values])


def clip_norm(model, limit=LIMIT):
    torch.nn.utils.clip_grad_norm_(model.parameters(), limit)


def clip_by_group(model):
    clip_norm(model.head, 0.1)
    clip_norm(nn.ModuleList([model.embed, model.up]), 0.2)


@dataclasses.dataclass
class Run:
    losses: list
    norms: list
    parameters: torch.Tensor
    more: object = None

    def __add__(self, later):
        lists = self.losses + later.losses, self.norms + later.norms
        return Run(*lists, later.parameters, self.more + later.more)


def reference(data, steps, clip=clip_norm, loss=mean_loss, trained=None, rates=None, adam=False):
    """`steps` has the numbers of each update's rows."""
    model, losses, norms = Model().double(), [], []
    optimizer = optimizer_of((model if trained is None else trained(model)).parameters(), adam)
    for place, numbers in enumerate(steps):
        model.zero_grad()
        value = loss(model, torch.utils.data.default_collate([data[n] for n in numbers]))
        value = sum(value.values()) if isinstance(value, dict) else value
        value.backward()
        losses.append(value.item())
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        if clip is not None:
            clip(model)
        if rates is not None:
            optimizer.param_groups[0]["lr"] = rates[place]
        optimizer.step()
    return Run(losses, norms, whole(model))


def in_steps(count, size):
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def check(runs, expected, tolerance=1e-5):
    change = (expected.parameters - whole(Model())).norm()
    assert change > 0.01
    for run in runs:
        assert run.losses == pytest.approx(expected.losses, rel=tolerance)
        assert run.norms == pytest.approx(expected.norms, rel=tolerance)
        assert (run.parameters - expected.parameters).norm() < tolerance * change
        assert (run.losses, run.norms) == (runs[0].losses, runs[0].norms)


def as_launched():
    """Trainers take their rank from the launcher's variables."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(OMP_NUM_THREADS="1")


def _call(rank, function, *arguments):
    return function(*arguments)


def on_ranks(function, *arguments, ranks=2):
    return run_ranks(_call, ranks, function, *arguments, process_group=ranks > 1)


def failure(function, *arguments, **keywords):
    with pytest.raises(Exception) as caught:
        function(*arguments, **keywords)
    return f"{caught.typename}: {caught.value}"


def poisoned(loss, number, factor=torch.nan):
    """The loss has that factor in the batch that has that row."""
    return functools.partial(_poisoned, loss, number, factor)


def _poisoned(loss, number, factor, model, batch):
    return loss(model, batch) * (factor if number in batch["number"] else 1)
