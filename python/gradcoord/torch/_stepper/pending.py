"""A step that its device may not have reached yet."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from gradcoord import Error, StepResult
from gradcoord.torch._ranks import waits
from gradcoord.torch._scalars import Scalars


class PendingStep:
    """What `Stepper.finish_async` returns. Dropping it leaves the step queued.

    Its tensors have no dimensions. They are on the gradients' device, and are right for all later
    work on the stream that was current.
    """

    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._outcome: StepResult | Error | None = None
        self._queued: tuple[waits.Queued, Callable[[], StepResult]] | None = None
        self._recover: Callable[[], None] | None = None  # Before its error is first raised.
        self._is_taken = False

    @property
    def norm(self) -> Tensor:
        """As `StepResult.norm`, in float64. NaN after an error."""
        return self._scalars.norm

    @property
    def loss(self) -> Tensor:
        """As `StepResult.loss`, in float64. NaN after an error."""
        return self._scalars.loss

    @property
    def ok(self) -> Tensor:
        """Whether the step is finite, not skipped, and had no error. If not, it has left zeros."""
        return self._scalars.ok

    def ready(self) -> bool:
        """Whether `result` would return at once. It does not block."""
        return self._queued is None or self._queued[0].step.ready()

    def result(self) -> StepResult:
        """Waits for the round, and returns or raises what `finish` would have."""
        self._collect()
        self._is_taken = True
        if isinstance(self._outcome, Error):
            recover, self._recover = self._recover, None
            if recover is not None:
                recover()
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def _collect(self) -> None:
        """Waits for the round, and keeps any error for later."""
        if self._queued is not None:
            try:
                self._outcome = self._queued[1]()
            except Error as error:
                self._outcome = error
            self._queued = None
        if not isinstance(self._outcome, Error):
            self._recover = None

    def _untaken_error(self) -> Error | None:
        self._collect()
        return self._outcome if isinstance(self._outcome, Error) and not self._is_taken else None

    def _complete(self, outcome: StepResult | Error) -> bool:
        """For a step that was never queued. Returns whether it is ok."""
        self._outcome = outcome
        if isinstance(outcome, Error):
            self._scalars.set(math.nan, math.nan, ok=False)
            return False
        self._scalars.set(outcome.norm, outcome.loss, ok=outcome.ok, has_weight=outcome.weight > 0)
        return outcome.ok
