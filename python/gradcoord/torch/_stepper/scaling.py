"""The loss scale, and what a GradScaler and a fused optimizer must be told after a step."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradcoord import ArgumentError, StepResult
from gradcoord.torch._internals.modules import has_unscaled, set_unscaled
from gradcoord.torch._internals.tensors import local_tensor

_CPU = torch.device("cpu")
_FLOAT32 = torch.finfo(torch.float32)


class Scaling:
    def __init__(
        self,
        loss_scale: float | GradScaler,
        optimizer: Optimizer | Iterable[Optimizer] | None,
        fused: bool,
    ) -> None:
        self.fused = fused
        self._optimizers = _optimizers_of(optimizer)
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
        for each in self._optimizers if fused else ():
            if not all(group.get("fused") for group in each.param_groups):
                raise ArgumentError(
                    f"`fused` is set, but the {type(each).__name__} was not made with fused=True"
                )
            each.register_step_post_hook(_forget_factor)

    def scale(self) -> float:
        return self._fixed if self._scaler is None else self._scaler.get_scale()

    def check(self, names: Mapping[Tensor, str], scale: float) -> None:
        """Raises unless each gradient that an optimizer will see is unscaled exactly once."""
        if not self._optimizers:
            return
        stepped = {p for each in self._optimizers for p in _parameters(each)}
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
        is_stale = self._scaler and any(has_unscaled(self._scaler, o) for o in self._optimizers)
        if is_stale or self.scale() != scale:
            raise ArgumentError(
                "the GradScaler is out of step. Call scaler.step(optimizer) and scaler.update() "
                "once after each finish(), and never scaler.unscale_(): finish() unscales"
            )

    def deliver(self, result: StepResult, buffers: Iterable[Tensor]) -> None:
        """Passes on a result that all ranks share, so that they all update or all skip."""
        divisor = _divisor(result, buffers) if self.fused else 1.0
        for optimizer in self._optimizers:
            parameters = _parameters(optimizer)
            device = local_tensor(parameters[0]).device if parameters else _CPU
            if self._scaler is not None:
                set_unscaled(self._scaler, optimizer, _scalar(not result.finite, device))
            if self.fused:
                # torch copies both to each parameter's device without waiting, which is unsafe
                # towards the CPU.
                device = _CPU if any(local_tensor(p).is_cpu for p in parameters) else device
                found_inf = _scalar(not result.finite, device)
                vars(optimizer).update(grad_scale=_scalar(divisor, device), found_inf=found_inf)


def _optimizers_of(optimizer: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise ArgumentError(f"`optimizer` has a {type(each).__name__}, which is no Optimizer")
    return optimizers


def _divisor(result: StepResult, buffers: Iterable[Tensor]) -> float:
    """A fused optimizer divides by a float32. A factor beyond its range is applied here."""
    if not result.finite:
        return 1.0
    if _FLOAT32.tiny <= result.factor <= 1 / _FLOAT32.tiny:
        return 1 / result.factor
    for buffer in buffers:
        buffer.copy_(buffer.double() * result.factor)
    return 1.0


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), float(value), dtype=torch.float32, device=device)


def _forget_factor(optimizer: Optimizer, *_: object) -> None:
    # They would apply to every later step. A GradScaler deletes them next, so they must exist.
    vars(optimizer).update(grad_scale=None, found_inf=None)
