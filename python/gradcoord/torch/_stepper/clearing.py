"""Notices a `zero_grad` inside a window."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from gradcoord.torch._internals.tensors import local_tensor, stored_values, version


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
        return bool(self._left) and not any(stored_values(each).any() for each in changed)
