"""The caller's loop over a window's microbatches, however it ends."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from gradcoord import ArgumentError
from gradcoord._native import Lockstep, Phase
from gradcoord._totals import ByTerm, term_weights
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._ranks import reporting
from gradcoord.torch._stepper.engines.engine import Engine
from gradcoord.torch._stepper.window import Window

Batch = TypeVar("Batch")
Weights: TypeAlias = Callable[[Batch], ByTerm]

_END: Any = object()  # Follows the last batch.
_sync = reporting.waiting(Engine.sync)


@not_compiled
def _advance(generator: Iterator[Batch]) -> Batch:
    batch: Batch = next(generator, _END)
    return batch


class Loop:
    """To a generator, a `break` and an exception look alike: it is only closed.

    So closing does no collective. What the caller does next, `finish` or `reset`, decides.
    """

    def __init__(self, window: Window, sync_on_last: bool, loss_replicas: int) -> None:
        self._window = window
        self._sync_on_last = sync_on_last
        self._loss_replicas = loss_replicas
        self._earlier_failure = window.group._last_failure
        self._generator: weakref.ref[Generator[Any, None, None]] | None = None
        self._lockstep: Lockstep | None = None
        self._number: int | None = None  # The window's, while the caller has a microbatch.
        self._microbatches = 0  # The window's, before that one.
        self._is_last = False

    def iterate(self, batches: Iterable[Batch], weights: Weights[Batch] | None) -> Iterator[Batch]:
        generator = self._run(batches, weights)
        # Weakly, so that leaving the loop closes it, which turns sync back on.
        self._generator = weakref.ref(generator)
        return self._refusing_to_resume(generator)

    def close(self) -> bool:
        """Returns whether the caller left the loop early, in a window that is still open."""
        if self._generator is not None and (generator := self._generator()) is not None:
            generator.close()
        return self._number == self._window.number

    @property
    def has_failed(self) -> bool:
        """Whether a round has failed since the loop began, which every rank has then seen."""
        return self._window.group._last_failure is not self._earlier_failure

    def leave(self) -> None:
        """Before a step on a window that was left early: no rank may have gone further."""
        if self._lockstep is None:
            return
        with self._window.guarded():
            self._refuse_skipped()
            if not self._is_last:
                self._window.group._round(self._lockstep.leave)

    def _refusing_to_resume(self, generator: Generator[Batch, None, None]) -> Iterator[Batch]:
        with contextlib.closing(generator):
            while (batch := _advance(generator)) is not _END:
                yield batch
        if self._number is not None and not self._is_last:
            raise ArgumentError(
                "the window was finished or discarded inside its loop, which has microbatches "
                "left. Call finish() after the loop, and leave the loop after an error"
            )

    def _run(
        self, batches: Iterable[Batch], weights: Weights[Batch] | None
    ) -> Generator[Batch, None, None]:
        window, engine = self._window, self._window.gradients.engine
        try:
            with window.guarded():
                window.open(by_caller=False)
                number = window.number
                with window.gradients.watch.moving():
                    engine.enter_window()
                announced: list[dict[str, float]] = []
                if weights is not None:
                    reporting.phase(Phase.data)
                    batches = list(batches)
                    announced = [term_weights("a result of `weights`", weights(b)) for b in batches]
                    window.announce(announced, self._loss_replicas)
                usual_weights = iter(announced)
                lockstep = self._lockstep = self._new_lockstep(batches) if window.lockstep else None
                reporting.phase(Phase.data)
                for batch, following in itertools.pairwise(itertools.chain(batches, [_END])):
                    self._is_last = following is _END
                    if lockstep is not None:
                        window.group._round(lockstep.enter, self._is_last)
                    self._number, self._microbatches = number, window.totals.microbatches
                    window.usual_weights = next(usual_weights, None)
                    engine.set_sync(self._is_last or not self._sync_on_last)
                    reporting.phase(Phase.forward)
                    yield batch
                    reporting.phase(Phase.data)
                    if window.number != number:
                        return
                    self._refuse_skipped()
                if lockstep is not None and self._number is None:
                    window.group._round(lockstep.leave)
                self._number = None
                window.gradients.production.begin()
                with window.gradients.watch.moving():
                    reporting.phase(Phase.other)
                    _sync(engine)
        finally:
            window.usual_weights = None
            engine.leave_window()

    def _new_lockstep(self, batches: Iterable[object]) -> Lockstep:
        group, length = self._window.group, len(batches) if isinstance(batches, Sequence) else None
        return Lockstep(group._native, group.ranks, length)

    def _refuse_skipped(self) -> None:
        if self._lockstep and self._window.totals.microbatches == self._microbatches:
            raise ArgumentError(
                "a microbatch of the window had no backward() or record(), and other ranks may be "
                "waiting in its collectives. Run it with the weight 0"
            )
