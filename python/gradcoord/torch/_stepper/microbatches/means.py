"""Refuses a mean that was passed as a sum, which the step would divide by its count twice."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Container
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradcoord import ArgumentError
from gradcoord.torch._internals.autograd import is_mean_loss, made_scalar, mean_input, operand_of

# Nodes that pass scalars on as they are, or add them.
_PASSING = ("Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Clone", "Alias", "View", "Squeeze")
_DEPTH = 8


class _Term(NamedTuple):
    """A scalar of the graph. It is read before backward frees it, and judged once the weight is."""

    is_mean_loss: bool = False
    counts: Container[float] = ()  # The weights that would make a plain `mean` one over the batch.
    parts: tuple[_Term, ...] = ()  # Or it is the sum of these, times `factor`, over `divisor`.
    factor: float = 1.0
    divisor: Tensor | float = 1.0

    def means(self, weight: float) -> list[float] | None:
        """The factor of each mean that it adds up, or None if it holds anything else."""
        divisor = float(self.divisor)
        is_count = divisor > 1 and math.isclose(divisor, weight, rel_tol=1e-5)
        if self.is_mean_loss or weight in self.counts or is_count:
            return [1.0]
        found = [part.means(weight) for part in self.parts]
        # Dividing a mean by the number of microbatches leaves a mean.
        if not found or None in found or not abs(divisor) >= 1:
            return None
        return [self.factor * each for factors in found for each in factors or ()]


class MeanCheck:
    """A loss is a mean if it only adds up means, and nothing multiplies them by a count.

    One of torch's losses with reduction="mean" is always refused. Other forms can be mistaken for a
    mean by chance, and their divisor may be on a device, so they are judged only until one
    microbatch with weight has passed.
    """

    def __init__(self) -> None:
        self._has_passed = False

    def of(self, loss: object) -> Callable[[float], None] | None:
        """What to call with the loss's weight."""
        if not isinstance(loss, Tensor) or loss.grad_fn is None or loss.numel() != 1:
            return None
        if self._has_passed and not is_mean_loss(loss.grad_fn):
            return None
        return functools.partial(self._judge, _term(loss.grad_fn, _DEPTH))

    def _judge(self, term: _Term, weight: float) -> None:
        if weight > 1 and (term.is_mean_loss or not self._has_passed):
            means = term.means(weight) or []
            # With as many means as the weight, each may be one sequence's loss.
            if sum(means) >= 0.5 and len(means) < weight:
                raise ArgumentError(
                    f"`loss_sum` is a mean, and the step would divide it again, by its weight of "
                    f'{weight:g}. Pass the sum: use reduction="sum", or multiply by the weight. If '
                    "it is a sum over a constant that only happens to be the weight, multiply by "
                    "the reciprocal instead"
                )
        self._has_passed |= weight > 0


def _term(node: Node, depth: int) -> _Term:
    sources = [(source, i) for source, i in node.next_functions if source is not None]
    if is_mean_loss(node):
        return _Term(is_mean_loss=True)
    if depth == 0 or not all(made_scalar(*each) for each in sources):
        return _Term(counts=set(itertools.accumulate(mean_input(node) or (), operator.mul)))
    operand = 1.0 if node.name().startswith(_PASSING) else operand_of(node)
    if operand is None:
        return _Term()
    parts = tuple(_term(source, depth - 1) for source, _ in sources)
    if node.name().startswith("Div"):
        return _Term(parts=parts, divisor=operand)
    if isinstance(operand, float) and 0 < abs(operand) <= 1:
        return _Term(parts=parts, factor=abs(operand))
    return _Term()
