"""Takes out the rows that a DistributedSampler repeats, to give all ranks equally many."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from gradcoord import ArgumentError


class Padding:
    """A rank has at most one such row, which is its last. The loader is changed until `close`.

    The row is left out before it is loaded, so any collator will do. If it is a batch by itself
    it must stay, or this rank would have one batch fewer, and that batch must get the weight 0.
    With `drop_last` no batch may be short. One process would drop the last global batch, which is
    not full, so that gets the weight 0 on all ranks.
    """

    def __init__(self, loader: DataLoader[Any], sampler: DistributedSampler[Any]) -> None:
        self._loader, self._batches = loader, loader.batch_sampler
        size = 1
        if isinstance(self._batches, BatchSampler) and _keeps_order(self._batches):
            size = self._batches.batch_size
        elif self._batches is not None:
            raise ArgumentError(
                f"the DistributedSampler repeats rows, which a {type(self._batches).__name__} may "
                "put in any batch. Make the sampler with drop_last=True"
            )
        rest = sampler.num_samples % size
        drops_last = size > 1 and getattr(self._batches, "drop_last", False)
        is_dropped = drops_last and rest > 0
        rows = len(sampler.dataset)  # type: ignore[arg-type]
        is_here = not is_dropped and (drops_last or sampler.rank >= rows % sampler.num_replicas)
        # The same on all ranks.
        self.fills_a_batch = not is_dropped and (drops_last or rest == 1 or size == 1)
        self._lone_batch = len(loader) - 1 if is_here and self.fills_a_batch else None
        self._is_resumable = hasattr(loader, "load_state_dict")
        if is_here and not self.fills_a_batch:
            assert isinstance(self._batches, BatchSampler)
            vars(loader)["batch_sampler"] = _WithoutLastRow(self._batches)

    @classmethod
    def of(cls, loader: object) -> Padding | None:
        """None if no rank's loader has such a row."""
        if not isinstance(loader, DataLoader):
            return None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if not isinstance(sampler, DistributedSampler):
            return None
        is_padded = sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]
        return cls(loader, sampler) if is_padded else None

    def is_repeat(self, index: int, first: int) -> bool:
        """Of an epoch that was resumed at batch `first`, where most loaders start afresh."""
        return index - (0 if self._is_resumable else first) == self._lone_batch

    def close(self) -> None:
        vars(self._loader)["batch_sampler"] = self._batches


def _keeps_order(batches: BatchSampler) -> bool:
    return type(batches).__iter__ is BatchSampler.__iter__


class _WithoutLastRow(BatchSampler):
    def __init__(self, batches: BatchSampler) -> None:
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        count = len(self)
        for number, rows in enumerate(super().__iter__(), 1):
            yield rows[:-1] if number == count else rows
