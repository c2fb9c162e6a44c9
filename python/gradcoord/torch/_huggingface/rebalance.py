"""Finds the rows that transformers' `batch_rebalance` sampler repeats in an epoch's last window.

It does so if fewer rows are left than the ranks have microbatches. Each microbatch then holds one
row, so a repeat is a whole filler.
"""

from __future__ import annotations

import collections
from typing import Any, TypeAlias

import transformers

from gradcoord.torch._internals.trainers import dealing_of
from gradcoord.torch._trainers.repeats import Part

_Theirs: TypeAlias = Any


def watch_padding(loader: _Theirs) -> None:
    """Call it before the loader is read."""
    if (sampler := _padding_sampler(loader)) is not None:
        dealing_of(sampler)


def mark_padding(loader: _Theirs, parts: list[Part]) -> None:
    """Turns the repeats among the parts of an epoch's last window into fillers."""
    if (sampler := _padding_sampler(loader)) is None:
        return
    deal = dealing_of(sampler)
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
