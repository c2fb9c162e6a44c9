"""Pipeline schedules."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from gradcoord.torch._internals.names import require

if TYPE_CHECKING:
    from torch.distributed.pipelining.schedules import _PipelineSchedule

    AnySchedule = _PipelineSchedule


def schedule_class() -> type | None:
    """The base of them all. Before their module is imported, which is slow, none exists."""
    module = sys.modules.get("torch.distributed.pipelining.schedules")
    if module is None:
        return None
    require(module, "_PipelineSchedule")
    base: type = module._PipelineSchedule
    return base


def is_schedule(value: object) -> bool:
    return (base := schedule_class()) is not None and isinstance(value, base)


def averaged_stages(schedule: Any) -> list[nn.Module]:  # noqa: ANN401
    """The modules whose gradients it divides. It has none if its constructor raised."""
    if not vars(schedule).keys() & {"_stage", "_stages"}:
        return []
    parts = Schedule(schedule)
    return list(parts.modules.values()) if schedule.scale_grads and parts.microbatches > 1 else []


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
