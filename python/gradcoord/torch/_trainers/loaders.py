"""Follows accelerate's loaders through a loop that is the caller's, to know a filler's backward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from accelerate.data_loader import (  # type: ignore[import-untyped]
    DataLoaderDispatcher,
    DataLoaderShard,
)

from gradcoord import ArgumentError
from gradcoord.torch._trainers.repeats import drop_repeats, real_part

_Theirs: TypeAlias = Any  # A loader or a batch.


class Followed:
    """A loader that yields no repeated rows, and remembers what it yielded last."""

    is_filler = is_uneven = False
    unused = 0  # Batches since the last backward, or since an evaluation last gathered.

    def __iter__(self) -> Iterator[_Theirs]:
        self.unused = 0
        for whole in super().__iter__():  # type: ignore[misc]
            batch, counts, self.is_uneven = real_part(self, whole)
            self.is_filler = not counts
            self.unused += 1
            yield batch


class _Shard(Followed, DataLoaderShard):  # type: ignore[misc]
    pass


class _Dispatcher(Followed, DataLoaderDispatcher):  # type: ignore[misc]
    pass


def follow(loader: _Theirs) -> _Theirs:
    """Changes it in place, since the Accelerator keeps it too."""
    if kind := {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}.get(type(loader)):
        drop_repeats(loader)
        vars(object)["__class__"].__set__(loader, kind)  # The loader's own attribute is read-only.
    return loader


class Fillers:
    """An Accelerator has one, and asks it at each backward."""

    def __init__(self) -> None:
        self._loader: Followed | None = None  # The one that the last backward ran inside.

    def take(self, active: object, prepared: Iterable[object]) -> bool:
        """Whether the batch is a filler. `active` is the loader whose loop is running, if any."""
        if isinstance(active, Followed):
            self._loader = active
        elif active is not None:
            raise ArgumentError(
                "the loader may repeat rows to fill its last batches, because this Accelerator did "
                "not make it. Use its own prepare() and skip_first_batches()"
            )
        # With none so far, one may have been read to its end before the first backward.
        ended = (each for each in prepared if isinstance(each, Followed) and each.unused)
        if (loader := self._loader if self._loader is not None else next(ended, None)) is None:
            return False
        unused, loader.unused = loader.unused, 0
        if loader.is_filler and (unused > 1 or loader is not active):
            raise ArgumentError(
                "this rank's last batch only fills the epoch, but batches were read ahead or left "
                "out, so its backward cannot be told from the others. Call backward() for each "
                "batch before reading the next, or make the loader with drop_last=True"
            )
        return loader.is_filler
