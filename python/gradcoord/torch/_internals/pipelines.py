"""Pipeline schedules."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from gradcoord.torch._internals.names import require

if TYPE_CHECKING:
    from torch.distributed.pipelining.schedules import _PipelineSchedule

    AnySchedule = _PipelineSchedule


def is_schedule(value: object) -> bool:
    # Before their module is imported, which is slow, none exists.
    module = sys.modules.get("torch.distributed.pipelining.schedules")
    if module is None:
        return False
    require(module, "_PipelineSchedule")
    return isinstance(value, module._PipelineSchedule)


class Schedule:
    """A schedule's private parts. `modules` are this rank's, by the index of their stage."""

    def __init__(self, schedule: Any) -> None:  # noqa: ANN401
        require(schedule, "_compute_loss _has_backward _loss_fn _n_microbatches scale_grads")
        is_single = hasattr(schedule, "_stage")
        require(schedule, "_stage" if is_single else "_stages")
        stages = [schedule._stage] if is_single else schedule._stages
        self.modules: dict[int, nn.Module] = {stage.stage_index: stage.submod for stage in stages}
        self.microbatches: int = schedule._n_microbatches
        self.loss_fn = schedule._loss_fn
        self._schedule = schedule

    @property
    def is_training(self) -> bool:
        return bool(self._schedule._has_backward)

    def set_loss(self, loss_fn: Callable[..., object], then: Callable[[object], object]) -> None:
        """`then` maps each microbatch's loss. The schedule also calls `loss_fn` to learn shapes."""
        schedule = self._schedule

        def compute_loss(*arguments: object, **keywords: object) -> object:
            return then(type(schedule)._compute_loss(schedule, *arguments, **keywords))

        schedule._loss_fn, schedule._compute_loss = loss_fn, compute_loss

    def restore_loss(self, loss_fn: Callable[..., object]) -> None:
        self._schedule._loss_fn = loss_fn
        del self._schedule._compute_loss
