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
from gradcoord.torch._internals.modules import Scaler
from gradcoord.torch._internals.tensors import local_tensor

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
        self._scaler: Scaler | None = None
        self._fixed = 1.0
        if isinstance(loss_scale, GradScaler):
            self._scaler = Scaler(loss_scale) if loss_scale.is_enabled() else None
        elif isinstance(loss_scale, numbers.Real) and 0 < loss_scale < math.inf:
            self._fixed = float(loss_scale)
        else:
            raise ArgumentError(
                f"`loss_scale` is {loss_scale!r}; it must be finite and positive, or a GradScaler"
            )
        if (fused or self._scaler is not None) and not self._optimizers:
            feature = "`fused`" if fused else "a GradScaler"
            raise ArgumentError(f"{feature} needs `optimizer`, to tell it what the step has done")
        for each in self._optimizers if fused else ():
            if not all(group.get("fused") for group in each.param_groups):
                raise ArgumentError(
                    f"`fused` is set, but the {type(each).__name__} was not made with fused=True"
                )
        for each in self._optimizers if fused else ():
            each.register_step_post_hook(_forget_factor)

    def scale(self) -> float:
        return self._fixed if self._scaler is None else self._scaler.scaler.get_scale()

    def check(self, names: Mapping[Tensor, str], scale: float) -> None:
        """Raises unless each gradient that an optimizer will see is unscaled exactly once."""
        if self._scaler is None and not self.fused:
            return
        stepped = {p for each in self._optimizers for g in each.param_groups for p in g["params"]}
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
        if self._scaler is None:
            return
        if any(map(self._scaler.has_seen, self._optimizers)) or self.scale() != scale:
            raise ArgumentError(
                "the GradScaler is out of step. Call scaler.step(optimizer) and scaler.update() "
                "once after each finish(), and never scaler.unscale_(): finish() unscales"
            )

    def deliver(self, result: StepResult, buffers: Iterable[Tensor]) -> None:
        """Passes on a result that all ranks share, so that they all update or all skip."""
        divisor = _divisor(result, buffers) if self.fused else 1.0
        for optimizer in self._optimizers if self.fused or self._scaler is not None else ():
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            device = next((local_tensor(p).device for p in parameters), torch.device("cpu"))
            skip = torch.full((), float(not result.finite), dtype=torch.float32, device=device)
            if self.fused:
                _hand_over(optimizer, divisor, not result.finite, device)
            if self._scaler is not None:
                self._scaler.set_unscaled(optimizer, skip)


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


def _hand_over(optimizer: Optimizer, divisor: float, skip: bool, device: torch.device) -> None:
    # torch copies both to each parameter's device without waiting, which is unsafe towards the CPU.
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if any(local_tensor(p).is_cpu for p in parameters):
        device = torch.device("cpu")
    for name, value in (("grad_scale", divisor), ("found_inf", float(skip))):
        setattr(optimizer, name, torch.full((), value, dtype=torch.float32, device=device))


def _forget_factor(optimizer: Optimizer, *_: object) -> None:
    # They would apply to every later step. A GradScaler deletes them next, so they must exist.
    vars(optimizer).update(grad_scale=None, found_inf=None)
