"""The loss scale, and what a GradScaler and a fused optimizer must be told after a step."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradcoord import ArgumentError, StepResult
from gradcoord.torch._internals.modules import (
    has_unscaled,
    replace_found_inf,
    set_unscaled,
    takes_grad_scale,
    unscalers,
)
from gradcoord.torch._scalars import Scalars
from gradcoord.torch._stepper.optimizers import (
    FirstMomentum,
    device_of,
    innermost,
    is_fused,
    nested,
    optimizers_of,
    parameters_of,
    scalar,
    scalars_for,
)

_FLOAT32 = torch.finfo(torch.float32)
_OUT_OF_STEP = (
    "the GradScaler is out of step. Call scaler.step(optimizer) and scaler.update() once after "
    "each finish(), and never scaler.unscale_(): finish() unscales"
)


class Scaling:
    def __init__(
        self,
        loss_scale: float | GradScaler,
        optimizer: Optimizer | Iterable[Optimizer] | None,
        fused: bool,
    ) -> None:
        self.fused = fused
        self.defers = fused  # Whether the step leaves its factor to the optimizer.
        self._optimizers = optimizers_of(optimizer)
        self._scaler: GradScaler | None = None
        self._fixed = 1.0
        if isinstance(loss_scale, GradScaler):
            self._scaler = loss_scale if loss_scale.is_enabled() else None
        elif isinstance(loss_scale, numbers.Real) and 0 < loss_scale < math.inf:
            self._fixed = float(loss_scale)
        else:
            raise ArgumentError(
                f"`loss_scale` is {loss_scale!r}; it must be finite and positive, or a GradScaler"
            )
        if not fused and self._scaler is None:
            self._optimizers = []  # They need to be told nothing.
        elif not self._optimizers:
            feature = "`fused`" if fused else "a GradScaler"
            raise ArgumentError(f"{feature} needs `optimizer`, to tell it what the step has done")
        self._fused = [inner for each in self._optimizers if fused for inner in innermost(each)]
        for each in self._fused:
            if not is_fused(each):
                raise ArgumentError(
                    f"`fused` is set, but the {type(each).__name__} was not made with fused=True"
                )
            each.register_step_post_hook(_forget_factor)
        # A scaler knows an optimizer by its identity, and may be given a wrapper or what it holds.
        self._told = [inner for each in self._optimizers for inner in nested(each)]
        for each in self._told:
            if isinstance(each, torch.optim.SGD) and takes_grad_scale(each):
                FirstMomentum(each)
        self._names: Mapping[Tensor, str] = {}
        self._found_inf: Tensor | bool = False  # Whether to skip the update,
        self._overflowed: Tensor | bool = False  # and whether a lower scale might have saved it.
        if self._scaler is not None:
            vars(self._scaler)["step"] = functools.partial(_step, self._scaler)
            vars(self._scaler)["update"] = functools.partial(_update, self._scaler)

    def follow(self, max_norm: object) -> None:
        """Before a step. An optimizer takes one factor, and limits by group have several."""
        self.defers = self.fused and not isinstance(max_norm, Mapping)

    def scale(self) -> float:
        return self._fixed if self._scaler is None else self._scaler.get_scale()

    def check(self, names: Mapping[Tensor, str], scale: float) -> None:
        """Raises unless each gradient that an optimizer will see is unscaled exactly once."""
        if not self._optimizers:
            return
        self._names = names
        stepped = {p for each in self._optimizers for p in parameters_of(each)}
        for parameter in stepped - names.keys():
            if parameter.grad is not None:
                raise ArgumentError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that the "
                    "model lacks, so its gradient would not be scaled like the others"
                )
        for parameter in names.keys() - stepped if self.fused else ():
            if parameter.grad is not None:
                raise ArgumentError(
                    f'parameter "{names[parameter]}" is in no fused optimizer, so nothing would '
                    "apply the step's factor to its gradient"
                )
        is_stale = self._scaler and any(has_unscaled(self._scaler, o) for o in self._told)
        if is_stale or self.scale() != scale:
            raise ArgumentError(_OUT_OF_STEP)

    def deliver(self, result: StepResult, buffers: Iterable[Tensor]) -> None:
        """Passes on a result that all ranks share, so that they all update or all skip."""
        divisor = _divisor(result, buffers) if self.defers else 1.0
        self._deliver(divisor, not result.ok, not result.finite)

    def deliver_queued(self, scalars: Scalars, *, skips_spikes: bool) -> None:
        overflowed = scalars.found_inf
        if skips_spikes and self._scaler is not None:  # Only a spike is not ok with a finite norm.
            overflowed = overflowed * ~scalars.norm.isfinite()
        if self._optimizers:
            self._deliver(scalars.divisor, scalars.found_inf, overflowed)

    def deliver_failure(self, names: Mapping[Tensor, str]) -> None:
        """Of a step whose error is not raised yet."""
        self._names = names
        self._deliver(1.0, True, True)

    def _deliver(
        self, divisor: Tensor | float, found_inf: Tensor | bool, overflowed: Tensor | bool
    ) -> None:
        self._found_inf, self._overflowed = found_inf, overflowed
        for optimizer in self._told:
            self._tell_scaler(optimizer)
        for optimizer in self._fused:
            vars(optimizer).update(scalars_for(optimizer, grad_scale=divisor, found_inf=found_inf))

    def before_step(self, optimizer: Optimizer) -> None:
        """From `deliver` to the scaler's update, it must unscale nothing again."""
        scaler = self._scaler
        if scaler is None or optimizer in self._told:
            return
        parameters = parameters_of(optimizer)
        if not any(p in self._names for p in parameters):
            return
        if any(p.grad is not None and p not in self._names for p in parameters):
            raise ArgumentError(
                f"this {type(optimizer).__name__} has gradients that finish() has unscaled, and "
                "others that it has not. Give the Stepper all of its parameters"
            )
        if has_unscaled(scaler, optimizer):
            raise ArgumentError(_OUT_OF_STEP)
        self._tell_scaler(optimizer)

    def before_update(self, scaler: GradScaler) -> None:
        """A spike must not lower the scale. Each would halve it, until gradients underflow."""
        if self._overflowed is not self._found_inf:
            replace_found_inf(scaler, functools.partial(scalar, self._overflowed), by=self)

    def _tell_scaler(self, optimizer: Optimizer) -> None:
        if self._scaler is not None:
            found_inf = scalar(self._found_inf, device_of(optimizer))
            set_unscaled(self._scaler, optimizer, found_inf, by=self)


def _step(scaler: GradScaler, optimizer: Optimizer, *more: object, **keywords: object) -> object:
    for scaling in unscalers(scaler):
        scaling.before_step(optimizer)
    return type(scaler).step(scaler, optimizer, *more, **keywords)


def _update(scaler: GradScaler, *more: Any, **keywords: Any) -> None:  # noqa: ANN401
    for scaling in unscalers(scaler):
        scaling.before_update(scaler)
    type(scaler).update(scaler, *more, **keywords)


def _divisor(result: StepResult, buffers: Iterable[Tensor]) -> float:
    """A fused optimizer divides by a float32. A factor beyond its range is applied here."""
    if not result.finite:
        return 1.0
    if _FLOAT32.tiny <= result.factor <= 1 / _FLOAT32.tiny:
        return 1 / result.factor
    for buffer in buffers:
        buffer.copy_(buffer.double() * result.factor)
    return 1.0


def _forget_factor(optimizer: Optimizer, *_: object) -> None:
    # They would apply to every later step. A GradScaler deletes them next, so they must exist.
    vars(optimizer).update(grad_scale=None, found_inf=None)
