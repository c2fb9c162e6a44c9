"""Checks, once a step is finished, that its weights were the loss's own denominators.

One weight serves for several means only if their denominators keep the same proportion in every
microbatch of every rank. Those numbers may be on a device, which the step has waited for by then.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradcoord import ArgumentError, Group
from gradcoord.torch._internals.reductions import Number
from gradcoord.torch._stepper.gradients import failing_together

REMEDY = (
    "Override the trainer's loss_weight(inputs) to return what the loss is divided by, which must "
    "be a count of that microbatch alone."
)
SEVERAL = (
    "Override the trainer's loss_weight(inputs) to return a dictionary of what each mean is "
    "divided by, and compute_loss to return the means under the same names. If it returns one "
    "number, all means get that weight."
)
WHOLE = ""  # The name of a loss that has one term.

_ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FLOAT32_ROUNDING = 2e-5  # Of class weights that are totalled in two orders.


class Audit:
    """One for each window."""

    def __init__(self, last: Audit | None = None) -> None:
        # Once a divisor has differed inside a window, it is known to be no count of windows.
        self._divisor_varies: bool = last is not None and last._divisor_varies
        self._divisors: list[tuple[Number, Callable[[float], bool]]] = []
        self._sizes: dict[str, list[Sequence[Number]]] = collections.defaultdict(list)
        self._counts: list[tuple[Number, Sequence[Number]]] = []
        self.has_doubts = False  # If no rank has any, nobody needs to `settle`.

    def note_sizes(self, term: str, sizes: Sequence[Number]) -> None:
        """A microbatch's weight in `term`, and then the other denominators that it stands for."""
        self._sizes[term].append(sizes)
        self.has_doubts |= len(sizes) > 1

    def note_count(self, given: Number, targets: Sequence[Number]) -> None:
        """Cross-entropies' sums over so many `targets` were divided by the count `given`."""
        self._counts.append((given, targets))
        self.has_doubts = True

    def note_divisor(self, divisor: Number, is_foreign: Callable[[float], bool]) -> None:
        """A sum was divided by it. `is_foreign` says if a number came from outside the batch."""
        if not self._divisor_varies:
            self._divisors.append((divisor, is_foreign))
            self.has_doubts = True

    def settle(self, group: Group, terms: Sequence[str]) -> None:
        """One round. It raises on all ranks or on none."""
        with failing_together(group):
            for given, targets in self._counts:
                sizes = [float(each) for each in targets]
                if float(given) not in (*sizes, sum(sizes)):  # They may be chunks of one.
                    raise ArgumentError(
                        f"the batch seems to hold {float(given):g} items, but the loss's "
                        f"cross-entropy covers {sum(sizes):g}. {REMEDY}"
                    )
            self._check_divisors()
            bounds = [bound for term in terms for bound in _bounds(self._sizes[term])]
        bounds = group.all_reduce(bounds, "max", tag="loss_weight")
        for term, low, negated_high in zip(terms, bounds[::2], bounds[1::2], strict=True):
            if low > -negated_high:
                seen = [[float(size) for size in each] for each in self._sizes[term][:4]]
                raise ArgumentError(
                    f"no one weight is right for the loss{f' {term!r}' if term else ''}: it adds "
                    "up means whose denominators differ in proportion from one microbatch to "
                    f"another. On this rank they were {seen}. {SEVERAL}"
                )

    def _check_divisors(self) -> None:
        if len(self._divisors) < 2:
            return
        divisor, *others = {float(each) for each, _ in self._divisors}
        self._divisor_varies = bool(others)
        if not others and any(is_foreign(divisor) for _, is_foreign in self._divisors):
            raise ArgumentError(
                f"every microbatch's loss is divided by {divisor:g}, which seems to count the "
                "whole window. Divide by the microbatch's own count: gradcoord makes the mean of "
                "the window from those. If it is that already, override the trainer's "
                "loss_weight(inputs) to return it"
            )


def _bounds(microbatches: list[Sequence[Number]]) -> tuple[float, float]:
    """Each microbatch's proportions, as one number with its rounding, are an interval.

    Returns the highest start and the negated lowest end, so that a maximum merges both.
    """
    low, high = -math.inf, math.inf
    for sizes in microbatches:
        weight, *others = (abs(float(size)) for size in sizes)
        if weight == 0:
            if any(others):
                return math.inf, math.inf
            continue
        types = (size.dtype for size in sizes if isinstance(size, Tensor))
        rounding = max((_ROUNDING.get(each, 0) for each in types), default=0) or _FLOAT32_ROUNDING
        # With unrelated factors, a rise in one proportion does not hide a fall in another.
        factors = [1 + math.sqrt(2 + place) % 1 for place in range(len(others))]
        logs = [1 + math.log(other / weight or 1e-300) for other in others]
        middle, slack = math.fsum(map(float.__mul__, factors, logs)), rounding * len(others) / 2
        low, high = max(low, middle - slack), min(high, middle + slack)
    return low, -high
