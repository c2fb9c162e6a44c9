"""Keeps out of a step the rows that accelerate repeats to fill an epoch's last batches.

    drop_repeats(loader)                      # once, after accelerator.prepare
    for batch in loader:
        batch, counts, is_uneven = real_part(loader, batch)

The rows are dropped before they are collated, so that any collator and any loss will do. A rank
that is left with no row still needs a batch, for the collectives of its forward and backward. It
gets a filler, which must be given the weight 0.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from accelerate.data_loader import (  # type: ignore[import-untyped]
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
)
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from torch import Tensor

_Theirs: TypeAlias = Any  # A loader, a row or a batch.


class Part(NamedTuple):
    batch: _Theirs
    counts: bool = True  # False for a filler.
    is_uneven: bool = False  # Whether the ranks may have different numbers of rows. All agree.


def drop_repeats(loader: _Theirs) -> None:
    """Changes a prepared loader, and those that `skip_first_batches` makes of it afterwards.

    Its length stays the same. Each of its batches must then pass through `real_part`.
    """
    if not isinstance(loader, DataLoaderShard):
        return
    base, sampler = loader.base_dataloader, _sampler_of(loader)
    # A DataLoader lets neither its dataset nor its sampler be replaced.
    if type(base.dataset) is IterableDatasetShard and not base.dataset.drop_last:
        base.dataset.__class__ = _Stream
        base.collate_fn = _Collate(base.collate_fn)
    elif type(sampler) is BatchSamplerShard and sampler.even_batches and not sampler.drop_last:
        sampler.__class__ = _Sampler
        base.in_order = True  # A filler is known by being the last.


def real_part(loader: _Theirs, batch: _Theirs) -> Part:
    """Call it with each batch, before `loader` is asked for the next."""
    if isinstance(loader, DataLoaderDispatcher):
        return _dispatched(loader, batch)
    if not isinstance(loader, DataLoaderShard):
        return Part(batch)
    if isinstance(loader.dataset, _Stream):
        # Each worker process has an end of its own.
        is_uneven = loader.end_of_dataloader or loader.num_workers > 1
        if isinstance(batch, _Filler):
            return Part(batch.content, False, is_uneven)
        return Part(batch, True, is_uneven)
    if loader.end_of_dataloader and isinstance(sampler := _sampler_of(loader), _Sampler):
        return Part(batch, not sampler.ends_in_filler, True)
    return Part(batch)


def gather_uneven(gather: Callable[[Tensor], Tensor], tensors: _Theirs) -> _Theirs:
    """Does what `gather`, an Accelerator's, does, also if the ranks' numbers of rows differ."""

    def one(tensor: Tensor) -> Tensor:
        if tensor.dim() == 0:
            return gather(tensor)
        sizes = gather(torch.tensor(len(tensor), device=tensor.device)).tolist()
        padding = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
        pieces = gather(torch.cat([tensor, padding])).chunk(len(sizes))
        return torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])

    return recursively_apply(one, tensors, error_on_other_type=True)


def _sampler_of(loader: _Theirs) -> _Theirs:
    for sampler in (loader.batch_sampler, loader.sampler):
        while sampler is not None and not isinstance(sampler, BatchSamplerShard):
            sampler = getattr(sampler, "batch_sampler", None)
        if sampler is not None:
            return sampler
    return None


def _dispatched(loader: _Theirs, batch: _Theirs) -> Part:
    """Rank 0 has collated all ranks' rows, and `remainder` of the last ones are real."""
    ranks, rank = loader.state.num_processes, loader.state.process_index
    if not loader.end_of_dataloader or loader.drop_last or loader.remainder % ranks == 0:
        return Part(batch)
    share = loader.remainder // ranks + 1
    real = min(loader.remainder - rank * share, share)
    if real > 0:
        batch = loader.slice_fn(batch, slice(0, real), process_index=rank, num_processes=ranks)
    return Part(batch, real > 0, True)


def _groups(items: Iterable[_Theirs], size: int) -> Iterator[list[_Theirs]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


class _Sampler(BatchSamplerShard):  # type: ignore[misc]
    """It runs in the process that reads the batches, so it can simply note a filler."""

    ends_in_filler = False

    def __iter__(self) -> Iterator[_Theirs]:
        ranks, rank = self.num_processes, self.process_index
        for group in _groups(self.batch_sampler, 1 if self.split_batches else ranks):
            if self.split_batches:
                rows, share = group[0], self.batch_size // ranks
                group = [rows[start : start + share] for start in range(0, len(rows), share)]
            self.ends_in_filler = rank >= len(group)
            yield group[0 if self.ends_in_filler else rank]


class _Filler(NamedTuple):
    """Marks a row, and then its batch. A named tuple survives pinning and the move to a device."""

    content: _Theirs


class _Stream(IterableDatasetShard):  # type: ignore[misc]
    """It may run in a worker process, so a filler has to travel with the data."""

    def __iter__(self) -> Iterator[_Theirs]:
        ranks, rank = self.num_processes, self.process_index
        share = self.batch_size // ranks if self.split_batches else self.batch_size
        whole = copy.copy(self)  # Unsharded, it still seeds the dataset for the epoch.
        whole.batch_size, whole.num_processes, whole.process_index = 1, 1, 0
        for rows in _groups(IterableDatasetShard.__iter__(whole), share * ranks):
            yield from rows[rank * share :][:share] or map(_Filler, rows[:share])


class _Collate(NamedTuple):
    collate: Callable[[list[_Theirs]], _Theirs]

    def __call__(self, rows: list[_Theirs]) -> _Theirs:
        if isinstance(rows[0], _Filler):
            return _Filler(self.collate([row.content for row in rows]))
        return self.collate(rows)
