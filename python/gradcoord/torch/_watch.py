"""Notices a `zero_grad` inside a window."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from gradcoord.torch._placements import is_dtensor, local_tensor


def version(gradient: Tensor) -> int:
    # FSDP adds to the local tensor, and an optimizer zeroes the DTensor.
    if type(gradient) is not Tensor and is_dtensor(gradient):
        return gradient._version + gradient._local_tensor._version
    return gradient._version


class Watch:
    """Compares `.grad` with how the Stepper left it. It reads elements only if all changed."""

    def __init__(self) -> None:
        self.stop()

    def stop(self) -> None:
        self._parameters: Iterable[Tensor] = ()
        self._left: list[tuple[Tensor, int, int]] = []
        self._has_loss = self._was_cleared = False

    def start(self, parameters: Iterable[Tensor], *, has_loss: bool) -> None:
        """With no loss so far, gradients may well be zeros."""
        self._parameters, self._has_loss = parameters, has_loss
        self._left = [(p, id(g), version(g)) for p in parameters if (g := p.grad) is not None]

    def was_cleared(self) -> bool:
        self._was_cleared = self._was_cleared or self._is_cleared()
        return self._was_cleared

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Surrounds the Stepper's own changes to `.grad` between two backwards."""
        self.was_cleared()
        yield
        self.start(self._parameters, has_loss=self._has_loss)

    def _is_cleared(self) -> bool:
        changed = []
        for parameter, *left in self._left:
            if (gradient := parameter.grad) is not None:
                if not self._has_loss or [id(gradient), version(gradient)] == left:
                    return False
                changed.append(local_tensor(gradient))
        values = (each._values() if each.is_sparse else each for each in changed)
        return bool(self._left) and not any(each.any() for each in values)
