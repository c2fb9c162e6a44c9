"""Pipeline schedules."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from gradcoord.torch._internals.names import require

if TYPE_CHECKING:
    from torch.distributed.pipelining.schedules import _PipelineSchedule

    AnySchedule = _PipelineSchedule

_CHUNKS = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")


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
        self.stages: int = stages[0].num_stages
        self._stages = stages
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

    def follow_stages(
        self,
        before: Callable[[bool, int, int], object],
        after_forward: Callable[[int, int, object], object],
    ) -> None:
        """Calls `before(is_forward, microbatch, stage)`, and `after_forward` with an output."""

        def run(stage: Any, name: str, *arguments: Any, **keywords: Any) -> object:  # noqa: ANN401
            is_forward = name == _CHUNKS[0]
            chunk = arguments[0] if arguments else keywords[f"{name[0]}wd_chunk_id"]
            before(is_forward, chunk, stage.stage_index)
            output = getattr(type(stage), name)(stage, *arguments, **keywords)
            if is_forward:
                after_forward(chunk, stage.stage_index, output)
            return output

        for stage in self._stages:
            require(stage, " ".join(_CHUNKS))
            vars(stage).update({name: functools.partial(run, stage, name) for name in _CHUNKS})

    def restore_loss(self, loss_fn: Callable[..., object]) -> None:
        self._schedule._loss_fn = loss_fn
        del self._schedule._compute_loss
        for stage, name in itertools.product(self._stages, _CHUNKS):
            vars(stage).pop(name, None)
