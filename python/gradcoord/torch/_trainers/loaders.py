"""Follows accelerate's loaders through a loop that is the caller's.

accelerate prepares all loaders alike, and `backward` is not told its batch. So two things must be
worked out: whether a pass over a loader trains, and which backward is a filler's.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from accelerate.data_loader import (  # type: ignore[import-untyped]
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
)
from torch import Tensor, nn

from gradcoord import ArgumentError
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._trainers.repeats import drop_repeats, real_part

_Theirs: TypeAlias = Any  # A loader or a batch.

_logger = logging.getLogger("gradcoord")


class Loaders:
    """An Accelerator has one, and asks it at each backward."""

    def __init__(self) -> None:
        self.models: list[nn.Module] = []  # Those that are trained, as the loop calls them.
        self._sources: list[Source] = []
        self._last: list[Source] = []  # Those of the last backward.

    def __reduce__(self) -> tuple[type[Loaders], tuple[()]]:
        return Loaders, ()  # A loader that is pickled must not take the models along.

    def follow(self, loader: _Theirs, original: object = None) -> _Theirs:
        """Changes it in place. `original` is the loader whose first batches it skips, if any."""
        if kind := {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}.get(type(loader)):
            if not isinstance(original, Followed):
                self._sources.append(Source(self))
            loader.source = original.source if isinstance(original, Followed) else self._sources[-1]
            vars(object)["__class__"].__set__(loader, kind)  # Its own attribute is read-only.
        return loader

    def will_train(self, source: Source) -> bool:
        """Of a pass that begins now. Some train in `eval` mode, and prepare that loader first."""
        is_first = not self._last and source in self._sources[:1]
        if source.has_trained or (is_first and self.models):
            return True
        inner = (getattr(each, "module", each) for each in self.models)  # DDP's has its own mode.
        return torch.is_grad_enabled() and any(each.training for each in inner)

    def is_overdue(self) -> bool:
        """Whether the next backward is the last of a loader that was read ahead, past its end."""
        if any(each.is_open and each.unused for each in self._sources):
            return False
        return any(not each.is_open and each.backwards + 1 == each.batches for each in self._last)

    def take(self, active: object, *, may_repeat: bool) -> bool:
        """Whether the batch is a filler. `active` is the loader that began last, if it runs on."""
        fresh = [each for each in self._sources if each.is_open and each.unused]
        if may_repeat and not fresh and not isinstance(active, Followed | None):
            raise ArgumentError(
                "the loader may repeat rows to fill its last batches, because this Accelerator did "
                "not make it. Use its own prepare() and skip_first_batches()"
            )
        sources = (
            [each for each in fresh if each.trains]
            or [each for each in self._last if each.is_open]
            or fresh
            or [each for each in self._last if each.backwards < each.batches]
            or [each for each in self._sources if each.trains and each.unused][:1]  # Read whole.
        )
        if may_repeat and not all(each.trains for each in sources):
            raise ArgumentError(
                "the loader repeats rows to fill its last batches, as for an evaluation, because "
                "its loop began in eval mode or under no_grad. Call model.train() before the loop, "
                "or prepare this loader first"
            )
        self._last = sources or self._last
        fillers = [each.take() for each in sources]
        # A batch that several loaders make up may have real rows too, which must not be lost.
        return bool(fillers) and all(fillers)


class Source:
    """What a loader has yielded in its latest pass, and how many backwards have followed."""

    def __init__(self, loaders: Loaders) -> None:
        self.loaders = loaders
        self.has_trained = self.trains = self.is_open = self.is_uneven = False
        self.batches = self.backwards = 0
        self.unused = 0  # Batches since the last backward.
        self._is_filler = False  # The last batch.
        self._has_lagged = False  # Batches were read ahead or left out. Counts cannot tell which.
        self._sighting: _Sighting | None = None

    def begin(self, *, trains: bool) -> None:
        self.trains, self.is_open = trains, True
        self.batches = self.backwards = self.unused = 0
        self._is_filler = self.is_uneven = False

    def note(self, batch: object, before: object, *, is_filler: bool) -> None:
        if is_filler:
            self._stop_looking()
            if self._has_lagged or self.unused:
                self._sighting = _Sighting(self.loaders.models, batch, before)
        self._is_filler = is_filler
        self.batches += 1
        self.unused += 1

    def take(self) -> bool:
        """In doubt a batch counts, as it would with accelerate alone, so no data is lost."""
        self._has_lagged |= self.unused > 1
        self.has_trained, self.unused = True, 0
        self.backwards += 1
        if not self._has_lagged:
            return self._is_filler
        if (sighting := self._sighting) is None:
            return False
        is_last = self._is_filler and not self.is_open and self.backwards == self.batches
        if sighting.take() or is_last:
            sighting.was_found = True
            return True
        sighting.was_needed = True
        if sighting.was_found:
            self._stop_looking()
        return False

    def _stop_looking(self) -> None:
        sighting, self._sighting = self._sighting, None
        if sighting is None:
            return
        sighting.close()
        if sighting.was_needed and not sighting.was_found:
            _logger.warning(
                "a batch that only filled an epoch may have counted, because the loop reads ahead "
                "or leaves batches out, and gives the model copies. Use drop_last=True"
            )


class _Sighting:
    """Knows a filler by its tensors, as they go into a model. It keeps their memory from reuse."""

    def __init__(self, models: Iterable[nn.Module], filler: object, before: object) -> None:
        self.was_found = self.was_needed = self._is_seen = False
        self._filler = filler
        self._addresses = set(_addresses(filler)) - set(_addresses(before))  # Less constants.
        self._hooks = [m.register_forward_pre_hook(self._look, with_kwargs=True) for m in models]

    def __reduce__(self) -> tuple[type[_Sighting], tuple[object, ...]]:
        return _Sighting, ((), None, None)  # As when a model is copied with its hooks.

    def take(self) -> bool:
        """Whether it went in since the last call."""
        is_seen, self._is_seen = self._is_seen, False
        return is_seen

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @not_compiled
    def _look(self, _model: nn.Module, *inputs: object) -> None:
        if torch.is_grad_enabled():
            self._is_seen |= not self._addresses.isdisjoint(_addresses(inputs))


def _addresses(value: object) -> Iterator[int]:
    if type(value) is Tensor and value.layout is torch.strided and value.numel() > 0:
        yield value.data_ptr()
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _addresses(each)


class Followed:
    """A loader that yields no repeated rows in training, and is accelerate's own otherwise."""

    source: Source

    def __iter__(self: _Theirs) -> Iterator[_Theirs]:
        source, before = self.source, None
        # Such workers keep the stream as it was in their first pass.
        is_fixed = self.persistent_workers and isinstance(self.dataset, IterableDatasetShard)
        source.begin(trains=(trains := is_fixed or source.loaders.will_train(source)))
        (drop_repeats if trains else _keep_repeats)(self)
        try:
            for batch in super().__iter__():  # type: ignore[misc]
                counts = True
                if trains:
                    batch, counts, source.is_uneven = real_part(self, batch)
                source.is_open = True
                source.note(batch, before, is_filler=not counts)
                yield (before := batch)
        finally:
            source.is_open = False


class _Shard(Followed, DataLoaderShard):  # type: ignore[misc]
    pass


class _Dispatcher(Followed, DataLoaderDispatcher):  # type: ignore[misc]
    pass


def _keep_repeats(loader: _Theirs) -> None:
    """Undoes `drop_repeats`."""
    if isinstance(loader.dataset, IterableDatasetShard):
        loader.dataset.__class__ = IterableDatasetShard
    for sampler in (loader.batch_sampler, loader.sampler):
        if isinstance(sampler, BatchSamplerShard):
            sampler.__class__ = BatchSamplerShard
