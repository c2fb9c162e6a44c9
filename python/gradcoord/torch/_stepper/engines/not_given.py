"""Finds a DDP wrapper or a pipeline schedule around the model that the Stepper was not given.

Either would leave equal copies that are too small, which no check of the gradients could notice.
A module does not know what holds it, so this asks the garbage collector.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradcoord import ArgumentError
from gradcoord.torch._internals import ddp
from gradcoord.torch._internals.pipelines import averaged_stages, schedule_class


def refuse_unseen_averaging(outside_ddp: Mapping[Tensor, str], names: Mapping[Tensor, str]) -> None:
    if _find(outside_ddp, names) is not None:
        gc.collect()  # It may be one that nothing uses any more.
        if (problem := _find(outside_ddp, names)) is not None:
            raise ArgumentError(problem)


def _find(outside_ddp: Mapping[Tensor, str], names: Mapping[Tensor, str]) -> str | None:
    for wrapper in _instances(DistributedDataParallel) if outside_ddp else ():
        # With a hook of its own it may well sum.
        averages = ddp.is_built(wrapper) and not ddp.hooks(wrapper)
        if averages and (name := _first(ddp.parameters(wrapper), outside_ddp)):
            return (
                f'parameter "{name}" is averaged by a DistributedDataParallel that the Stepper '
                "was not given. Pass it the wrapper, not the module inside"
            )
    base = schedule_class()
    for found in _instances(base) if base else ():
        parameters = (p for each in averaged_stages(found) for p in each.parameters())
        if name := _first(parameters, names):
            return (
                f'parameter "{name}" is averaged by a pipeline schedule that the Stepper was not '
                "given. Pass it the schedule, or make that with scale_grads=False"
            )
    return None


def _first(parameters: Iterable[Tensor], names: Mapping[Tensor, str]) -> str | None:
    return next((names[parameter] for parameter in parameters if parameter in names), None)


def _instances(base: type) -> list[Any]:
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]
