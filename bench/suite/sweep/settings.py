"""The rows of what a step may also do: norms and limits by group, loss terms and spikes."""

import collections
import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import gradcoord
from gradcoord.torch import Stepper

from .steps import TINY, Named, declared, gradients, holding
from .table import Pair, Place, row


def falling() -> Callable[[], float]:
    """Limits under which each call has something to clip."""
    return (0.99**index for index in itertools.count(1)).__next__


@gradients('Layout.clip with norms="parameters"', "torch's norms and clip")
def _(named: Named, place: Place) -> Pair:
    layout, theirs = declared(named, place), holding(named)
    our_limit, their_limit = falling(), falling()

    def plain() -> dict[str, float]:
        norms = torch.stack(torch._foreach_norm([p.grad for p in theirs if p.grad is not None]))
        nn.utils.clip_grads_with_norm_(theirs, their_limit(), norms.norm(), foreach=True)
        return dict(zip(named, norms.tolist(), strict=True))

    return lambda: layout.clip(named, our_limit(), norms="parameters").norms, plain


@gradients("Layout.clip with limits for up to ten groups", "torch's clip of each")
def _(named: Named, place: Place) -> Pair:
    layout, groups = declared(named, place), collections.defaultdict(list)
    for name, parameter in zip(named, holding(named), strict=True):
        groups[f"*{name[-1]}"].append(parameter)
    our_limit, their_limit = falling(), falling()

    def plain() -> float:
        limit = their_limit()
        norms = [nn.utils.clip_grad_norm_(each, limit, foreach=True) for each in groups.values()]
        return float(torch.stack(norms).norm())

    return lambda: layout.clip(named, dict.fromkeys(groups, our_limit())).norm, plain


@gradients("Layout.clip with SkipSpikes", "torch's clip after a mean and deviation")
def _(named: Named, place: Place) -> Pair:
    layout, theirs, skip = declared(named, place), holding(named), gradcoord.SkipSpikes()
    history = collections.deque([1e6] * 2, maxlen=skip.window)
    our_limit, their_limit = falling(), falling()

    def plain() -> float:
        norm = nn.utils.get_total_norm([p.grad for p in theirs if p.grad is not None], foreach=True)
        deviation, mean = torch.std_mean(torch.tensor(history))
        if norm <= mean + skip.sigmas * deviation:
            history.append(float(norm))
            nn.utils.clip_grads_with_norm_(theirs, their_limit(), norm, foreach=True)
        return float(norm)

    return lambda: layout.clip(named, our_limit(), skip=skip).norm, plain


TERMS = {"text": 3.0, "image": 2.0, "router": 1.0}


@gradients("Layout.announce_weights and finish_step with three terms", "torch's clip")
def _(named: Named, place: Place) -> Pair:
    layout, theirs = declared(named, place), holding(named)
    our_limit, their_limit = falling(), falling()

    def ours() -> float:
        layout.announce_weights(TERMS)
        return layout.finish_step(named, TERMS, TERMS, max_norm=our_limit()).norm

    return ours, lambda: float(nn.utils.clip_grad_norm_(theirs, their_limit(), foreach=True))


@gradients("Accumulator.announce_weights and step with three terms", "torch's copy and clip")
def _(named: Named, _: Place) -> Pair:
    accumulator = gradcoord.Accumulator({name: len(each) for name, each in named.items()}, 1)
    tensors, theirs = list(named.values()), holding(named)
    sums = [p.grad for p in theirs if p.grad is not None]

    def ours() -> float | None:
        accumulator.announce_weights(TERMS)
        result = accumulator.step(named, TERMS, TERMS)
        return None if result is None else result.norm

    def plain() -> float:
        torch._foreach_copy_(sums, tensors)
        return float(nn.utils.clip_grad_norm_(theirs, 1.0, foreach=True))

    return ours, plain


def with_terms(terms: int, layers: int, place: Place, *, in_window: bool) -> Pair:
    """A step whose loss has a term for each of the first outputs."""
    ours = nn.Sequential(*(nn.Linear(512, 512) for _ in range(layers)))
    stock, batches = copy.deepcopy(ours), [torch.randn(32, 512)] * 2
    stepper = Stepper(ours, TINY, job=place.job)
    weights: dict[str, Any] = {f"term{i}": 1.0 + i for i in range(terms)}

    def sums(output: Tensor) -> dict[str, Tensor]:
        return {name: output[:, i].square().sum() for i, name in enumerate(weights)}

    def step() -> tuple[float, dict[str, float]]:
        ours.zero_grad()
        if in_window:
            for batch in stepper.window(batches, weights=lambda _: weights):
                stepper.backward(sums(ours(batch)))
        else:
            stepper.announce({name: len(batches) * weight for name, weight in weights.items()})
            for batch in batches:
                stepper.backward(sums(ours(batch)), weights)
        result = stepper.finish()
        return result.norm, dict(result.losses)

    def plain() -> tuple[float, dict[str, float]]:
        stock.zero_grad()
        means = dict.fromkeys(weights, 0.0)
        for batch in batches:
            parts = {
                n: each / (len(batches) * weights[n]) for n, each in sums(stock(batch)).items()
            }
            torch.autograd.backward(torch.stack(list(parts.values())).sum())
            means = {name: means[name] + each.item() for name, each in parts.items()}
        return float(nn.utils.clip_grad_norm_(stock.parameters(), TINY, foreach=True)), means

    return step, plain


@row("Stepper.window with weights of three terms", "the stock recipe", "layers of 512", 1, 3)
def _(layers: int, place: Place) -> Pair:
    return with_terms(3, layers, place, in_window=True)


@row("Stepper.announce and backward with many terms", "the stock recipe", "terms", 2, 6)
def _(terms: int, place: Place) -> Pair:
    return with_terms(terms, 3, place, in_window=False)
