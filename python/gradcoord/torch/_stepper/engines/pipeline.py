"""Puts a pipeline schedule, which runs backward itself, under a Stepper."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch import Tensor, nn

from gradcoord import ArgumentError
from gradcoord.torch._internals.pipelines import Schedule
from gradcoord.torch._stepper.microbatches.reading import Loss, loss_of
from gradcoord.torch._stepper.progress import Progress


def stage_roots(schedule: object) -> list[tuple[str, nn.Module]]:
    """The stages' modules. Their own names collide, as `0.weight` does, so each gets a prefix."""
    parts = Schedule(schedule)
    if parts.loss_fn is None:
        raise ArgumentError("the schedule has no `loss_fn`, so it runs no backward")
    return [(f"stage{index}.", module) for index, module in parts.modules.items()]


def attach(
    schedule: Any,  # noqa: ANN401
    running: Callable[[int], AbstractContextManager[object]],
    record: Callable[[Loss], Tensor],
    progress: Progress,
) -> Callable[[], None]:
    """Runs each training `step` inside `running(microbatches)`, and records its losses.

    Returns what gives the schedule back to torch, unless another Stepper has taken it over.
    """
    parts = Schedule(schedule)
    own = parts.loss_fn, schedule.scale_grads
    original, scale_grads = own = getattr(parts.loss_fn, "_gradcoord_original", own)
    latest: Loss | None = None

    # The schedule also calls this once to learn shapes, so it must not record.
    def loss_fn(*arguments: object, **keywords: object) -> object:
        nonlocal latest
        result = original(*arguments, **keywords)
        if isinstance(result, Tensor):
            raise ArgumentError(
                "the schedule's `loss_fn` returned one tensor. Under a Stepper it returns "
                "(loss_sum, weight), (loss_sum, weight, count) or Terms"
            )
        latest = loss_of(*result) if isinstance(result, tuple) else loss_of(result)
        if isinstance(latest.loss_sum, Mapping):  # The schedule needs one tensor.
            return sum(cast(Tensor, loss_of(each).loss_sum) for each in latest.loss_sum.values())
        return latest.loss_sum

    def record_latest(loss_sum: object) -> object:
        nonlocal latest
        loss, latest = latest, None
        return record(loss) if loss is not None and parts.is_training else loss_sum

    def step(*arguments: object, **keywords: object) -> object:
        with running(parts.microbatches) if parts.is_training else nullcontext():
            return type(schedule).step(schedule, *arguments, **keywords)

    def detach() -> None:
        if vars(schedule).get("step") is step:
            del schedule.step
            schedule.scale_grads = scale_grads
            parts.restore_loss(original)

    loss_fn._gradcoord_original = own  # type: ignore[attr-defined]
    parts.set_loss(loss_fn, record_latest)
    progress.follow_pipeline(parts)
    schedule.scale_grads, schedule.step = False, step
    return detach
