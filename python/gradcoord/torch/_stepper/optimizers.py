"""Optimizers, and how a fused one is made to skip an update with no word from the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcoord import ArgumentError
from gradcoord.torch._internals.modules import not_compiled, takes_grad_scale
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor

_CPU = torch.device("cpu")


def optimizers_of(optimizer: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise ArgumentError(f"`optimizer` has a {type(each).__name__}, which is no Optimizer")
    return optimizers


def nested(optimizer: Optimizer) -> list[Optimizer]:
    """It and those that it wraps, as accelerate's, Lightning's and ZeroRedundancyOptimizer do."""
    found = [optimizer]
    for each in found:
        found += [inner for inner in _wrapped(each) if inner not in found]
    return found


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    return [each for each in nested(optimizer) if not _wrapped(each)]


def _wrapped(optimizer: Optimizer) -> list[Optimizer]:
    values = [v if isinstance(v, list | tuple) else [v] for v in vars(optimizer).values()]
    return [each for value in values for each in value if isinstance(each, Optimizer)]


def is_fused(optimizer: Optimizer) -> bool:
    """Loading a state can change the answer, since that replaces the groups' settings."""
    return takes_grad_scale(optimizer) and all(g.get("fused") for g in optimizer.param_groups)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def device_of(optimizer: Optimizer) -> torch.device:
    parameters = parameters_of(optimizer)
    return local_tensor(parameters[0]).device if parameters else _CPU


def scalar(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device)
    return torch.full((), float(value), dtype=torch.float32, device=device)


def scalars_for(optimizer: Optimizer, **values: Tensor | float) -> dict[str, Tensor]:
    """torch copies them to each parameter's device without waiting, which is unsafe to a CPU."""
    on_cpu = any((local_tensor(p) if is_dtensor(p) else p).is_cpu for p in parameters_of(optimizer))
    device = _CPU if on_cpu else device_of(optimizer)
    return {name: scalar(value, device) for name, value in values.items()}


def can_skip(optimizer: Optimizer) -> bool:
    """Whether `skipping` makes its next update leave no trace. A wrapper would not pass that on."""
    return is_fused(optimizer) and not _wrapped(optimizer) and not _without_momentum(optimizer)


@contextlib.contextmanager
def skipping(optimizer: Optimizer, flag: Tensor) -> Iterator[None]:
    """An update within the block is skipped if `flag` is 1 when the device gets there."""
    _set_found_inf(optimizer, flag)
    try:
        yield
    finally:
        _set_found_inf(optimizer, None)


@not_compiled  # The compiler would lose the removal.
def _set_found_inf(optimizer: Optimizer, flag: Tensor | None) -> None:
    vars(optimizer).pop("found_inf", None)
    if flag is not None:
        vars(optimizer).update(scalars_for(optimizer, found_inf=flag))


def _without_momentum(optimizer: Optimizer) -> list[Tensor]:
    """The parameters for which an SGD is about to make a momentum buffer."""
    return [
        parameter
        for group in (optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ())
        for parameter in (group["params"] if group["momentum"] != 0 else ())
        if parameter.grad is not None
        and optimizer.state.get(parameter, {}).get("momentum_buffer") is None
    ]


class FirstMomentum:
    """A fused SGD that skips its first step would keep momentum buffers that it never wrote."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._unwritten: list[Tensor] = []
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        new = _without_momentum(optimizer)
        # Only such a step waits for the device.
        self._unwritten = new if new and vars(optimizer).get("found_inf") else []

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        for parameter in self._unwritten:
            optimizer.state.get(parameter, {}).pop("momentum_buffer", None)
