"""Which gradients in `.grad` still count: inside a window, and between two."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradcoord.torch._internals.fsdp import Fsdp
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._internals.tensors import local_tensor, stored_values, version
from gradcoord.torch._stepper.held import Held, set_gradient
from gradcoord.torch._stepper.optimizers import parameters_of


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


class _Versions(NamedTuple):
    gradient: int | None  # None once it is known not to have been changed by the caller.
    parameter: int


# Both are the process's, since a parameter may have several Steppers.
# The first is by a gradient's identity, and its weak reference takes the entry away with it.
_finished: dict[int, tuple[weakref.ref[Tensor], int | None, int]] = {}
_leftovers: weakref.WeakSet[Leftovers] = weakref.WeakSet()


def _note(gradient: Tensor, own_version: int | None, parameters_version: int) -> None:
    key = id(gradient)
    gone = weakref.ref(gradient, functools.partial(_finished.pop, key))
    _finished[key] = gone, own_version, parameters_version


class Leftovers:
    """What a model's gradients hold between windows.

    A step's finished gradients are for the optimizer, and never count in the next step. What a
    backward adds to them counts in whichever comes first. So they are set aside before such a
    backward, and added back by an optimizer's step. `zero_grad` clears both.
    """

    def __init__(self, fsdp: Fsdp) -> None:
        self.parameters: Collection[Tensor] = ()
        self.renormed: Collection[Tensor] = ()  # Their forward writes to them.
        self.in_window = False
        self._fsdp = fsdp
        self._aside = Held()
        self._hook: RemovableHandle | None = None
        self._has_seen_backward = False  # Since gradients were last finished.
        self._sums_seen: set[Tensor] = set()  # The first parameter of each.
        # FSDP keeps an unsynced gradient where `zero_grad` does not reach. A `.grad` stands for it.
        self._unsynced: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        _leftovers.add(self)

    def note_finished(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                _note(gradient, version(gradient), version(parameter))
        for each in list(_leftovers):
            each._has_seen_backward = False
            each._sums_seen.clear()

    def drop_finished(self, *, unless_changed: bool) -> None:
        """As a window opens."""
        for parameter in [each for each in self.parameters if each.grad is not None]:
            if self._pop_finished(parameter, unless_changed=unless_changed):
                parameter.grad = None
        for each in list(_leftovers):
            each._forget([p for p in each._aside if p in self.parameters])
            if not each._aside:
                each._unhook()

    def before_backward(self, parameter: Tensor, summed_with: list[Tensor]) -> None:
        """An engine's sum also writes the gradients that this rank's backward does not reach."""
        if not self._has_seen_backward:
            self._has_seen_backward = True
            # Views of one buffer share a version, so from here on it says nothing of the caller.
            for each in self.parameters:
                noted = self._pop_finished(each, unless_changed=True)
                if noted and each.grad is not None:
                    _note(each.grad, None, noted.parameter)
        self._follow_zero_grad([parameter])
        if parameter in self._aside and parameter.grad is None:
            self._forget([p for p in self._aside if p.grad is None])
        is_new = bool(summed_with) and summed_with[0] not in self._sums_seen
        self._sums_seen.update(summed_with[:1])
        for each in [parameter, *summed_with] if is_new else [parameter]:
            self._set_aside(each)
        if self._fsdp.puts_off(parameter) and not any(
            each.in_window and parameter in each.parameters for each in list(_leftovers)
        ):
            if parameter.grad is None:
                set_gradient(parameter, torch.zeros_like(local_tensor(parameter)))
            assert parameter.grad is not None
            self._unsynced[parameter] = weakref.ref(parameter.grad), version(parameter.grad)

    def before_counting(self) -> None:
        """What is left after this counts in the window."""
        for each in list(_leftovers):
            each._follow_zero_grad([p for p in each._unsynced if p in self.parameters])

    def close(self) -> None:
        self.in_window = False
        self._give_back(self._aside)
        self._unhook()

    def _give_back(self, parameters: Iterable[Tensor]) -> None:
        aside = [p for p in parameters if p in self._aside]
        self._aside.release(p for p in aside if p.grad is not None)
        self._forget(aside)
        self.note_finished(aside)

    def _pop_finished(self, parameter: Tensor, *, unless_changed: bool) -> _Versions | None:
        """A gradient that was changed in place, as by `zero_grad`, may be the caller's own."""
        if (gradient := parameter.grad) is None:
            return None
        entry = _finished.pop(id(gradient), None)
        noted = None if entry is None else _Versions(*entry[1:])
        if noted and unless_changed and parameter.requires_grad:
            return noted if noted.gradient in (None, version(gradient)) else None
        return noted

    def _set_aside(self, parameter: Tensor) -> None:
        noted = self._pop_finished(parameter, unless_changed=True)
        if noted is None or parameter.grad is None:
            return
        if version(parameter) != noted.parameter and parameter not in self.renormed:
            parameter.grad = None  # It has been applied.
            return
        self._aside.add(parameter, local := local_tensor(parameter.grad))
        local.zero_()  # Not None, which shows a `zero_grad`.
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)

    @not_compiled
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._give_back(parameters_of(optimizer))

    def _forget(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            self._aside.pop(parameter, None)

    def _unhook(self) -> None:
        """Not from inside the hook, while torch goes through its hooks."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _follow_zero_grad(self, parameters: list[Tensor]) -> None:
        for parameter in (p for p in parameters if p in self._unsynced):
            left, noted = self._unsynced.pop(parameter)
            gradient = parameter.grad
            if gradient is None or gradient is not left() or version(gradient) != noted:
                self._fsdp.discard(parameter)
