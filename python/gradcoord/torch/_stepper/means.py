"""Refuses a mean that was passed as a sum, which the step would divide by its count twice."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradcoord import ArgumentError
from gradcoord.torch._internals.autograd import constant_of, is_mean_loss, made_scalar, mean_input

# Nodes that pass scalars on as they are, or add them.
_PASSING = ("Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Clone", "Alias", "View", "Squeeze")
_DEPTH = 8


class _Term(NamedTuple):
    node: Node
    factor: float


class MeanCheck:
    """A loss is a mean if it only adds up means, and nothing multiplies them by a count.

    One of torch's losses with reduction="mean" is always refused. Other forms can be mistaken for a
    mean by chance, so they are judged only until one microbatch has passed.
    """

    def __init__(self) -> None:
        self._has_passed = False

    def of(self, loss: object) -> Callable[[float], None] | None:
        """What to call with the loss's weight. The graph is read now, before backward frees it."""
        if not isinstance(loss, Tensor) or loss.grad_fn is None or loss.numel() != 1:
            return None
        if self._has_passed:
            return functools.partial(self._judge, []) if is_mean_loss(loss.grad_fn) else None
        counts: list[set[int]] = []
        share = 0.0
        for node, factor in _terms(loss.grad_fn, 1.0, _DEPTH):
            if (shape := mean_input(node)) is not None:
                counts.append(set(itertools.accumulate(shape, operator.mul)))
            elif not is_mean_loss(node):
                if node.name().startswith("Div"):  # By a count, as label smoothing's term is.
                    continue
                return functools.partial(self._judge, None)
            share += factor
        return functools.partial(self._judge, counts if share >= 0.5 else None)

    def _judge(self, counts: list[set[int]] | None, weight: float) -> None:
        """`counts` has the weights that would make each plain `mean` one over the batch."""
        if weight <= 1:
            return
        if counts is not None and all(weight in each for each in counts):
            raise ArgumentError(
                f"`loss_sum` is a mean, and the step would divide it again, by its weight of "
                f'{weight:g}. Pass the sum: use reduction="sum", or multiply by the weight'
            )
        self._has_passed = True


def _terms(node: Node, factor: float, depth: int) -> Iterator[_Term]:
    sources = [(source, i) for source, i in node.next_functions if source is not None]
    if depth > 0 and sources and all(made_scalar(*each) for each in sources):
        constant = 1.0 if node.name().startswith(_PASSING) else constant_of(node)
        if constant is not None and 0 < abs(constant) <= 1:
            # Dividing a mean by the number of microbatches leaves a mean.
            is_quotient = node.name().startswith("Div")
            inner = factor * (1 if is_quotient else abs(constant))
            terms = [term for source, _ in sources for term in _terms(source, inner, depth - 1)]
            if not is_quotient or all(_is_mean(term.node) for term in terms):
                yield from terms
                return
    yield _Term(node, factor)


def _is_mean(node: Node) -> bool:
    return is_mean_loss(node) or mean_input(node) is not None
