"""Finds the rows that transformers' `batch_rebalance` sampler repeats in an epoch's last window.

It does so if fewer rows are left than the ranks have microbatches. Each microbatch then holds one
row, so a repeat is a whole filler.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, TypeAlias

import transformers

from gradcoord import ArgumentError
from gradcoord.torch._trainers.repeats import Part

_Theirs: TypeAlias = Any


class _Dealing:
    """Stands in for the method that deals a window's rows, and keeps the last deal."""

    def __init__(self, assign: Callable[..., _Theirs]) -> None:
        self._assign = assign

    def __call__(self, rows: list[int], lengths: list[int]) -> _Theirs:
        self.rows, self.by_rank = rows, self._assign(rows, lengths)
        return self.by_rank


def watch_padding(loader: _Theirs) -> None:
    """Call it before the loader is read."""
    if (sampler := _padding_sampler(loader)) is None:
        return
    if not hasattr(sampler, "_assign"):
        raise ArgumentError(
            f"gradcoord cannot tell which rows transformers {transformers.__version__} repeats "
            'with "batch_rebalance". Set dataloader_drop_last=True'
        )
    if not isinstance(sampler._assign, _Dealing):
        sampler._assign = _Dealing(sampler._assign)


def mark_padding(loader: _Theirs, parts: list[Part]) -> None:
    """Turns the repeats among the parts of an epoch's last window into fillers."""
    if (sampler := _padding_sampler(loader)) is None:
        return
    deal = sampler._assign
    left = collections.Counter(deal.rows[: sampler.remainder])
    left.subtract(row for earlier in deal.by_rank[: sampler.rank] for (row,) in earlier)
    for place, (row,) in enumerate(deal.by_rank[sampler.rank], -sampler.grad_accum):
        if place >= -len(parts):
            parts[place] = parts[place]._replace(counts=left[row] > 0)
        left[row] -= 1


def _padding_sampler(loader: _Theirs) -> _Theirs:
    kind = getattr(transformers.trainer_pt_utils, "BatchRebalanceSampler", ())
    sampler = loader
    while sampler is not None and not isinstance(sampler, kind):
        sampler = getattr(sampler, "batch_sampler", None)
    if sampler is None or not sampler.has_tail:
        return None
    return sampler if sampler.remainder < sampler.dp_size * sampler.grad_accum else None
