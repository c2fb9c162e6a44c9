"""Puts a pipeline schedule, which runs backward itself, under a Stepper."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from gradcoord import ArgumentError
from gradcoord.torch._engine import stages_of
from gradcoord.torch._reading import Loss, loss_of


def stage_roots(schedule: object) -> list[tuple[str, nn.Module]]:
    """The stages' modules. Their own names collide, as `0.weight` does, so each gets a prefix."""
    if getattr(schedule, "_loss_fn", None) is None:
        raise ArgumentError("the schedule has no `loss_fn`, so it runs no backward")
    return [(f"stage{stage.stage_index}.", stage.submod) for stage in stages_of(schedule)]


def attach(
    schedule: Any,  # noqa: ANN401
    running: Callable[[int], AbstractContextManager[object]],
    record: Callable[[Loss], Tensor],
) -> None:
    """Runs each training `step` inside `running(microbatches)`, and records its losses."""
    original = getattr(schedule._loss_fn, "_gradcoord_original", schedule._loss_fn)
    latest: Loss | None = None

    def compute(*arguments: object, **keywords: object) -> Loss:
        result = original(*arguments, **keywords)
        if isinstance(result, Tensor):
            raise ArgumentError(
                "the schedule's `loss_fn` returned one tensor. Under a Stepper it returns "
                "(loss_sum, weight), (loss_sum, weight, count) or Terms"
            )
        return loss_of(*result) if isinstance(result, tuple) else loss_of(result)

    # The schedule also calls this once to learn shapes, so it must not record.
    def loss_fn(*arguments: object, **keywords: object) -> object:
        nonlocal latest
        latest = compute(*arguments, **keywords)
        return latest.loss_sum

    def compute_loss(*arguments: object, **keywords: object) -> object:
        nonlocal latest
        loss_sum = type(schedule)._compute_loss(schedule, *arguments, **keywords)
        loss, latest = latest, None
        return record(loss) if loss is not None and schedule._has_backward else loss_sum

    def step(*arguments: object, **keywords: object) -> object:
        if not schedule._has_backward:
            return type(schedule).step(schedule, *arguments, **keywords)
        with running(schedule._n_microbatches):
            return type(schedule).step(schedule, *arguments, **keywords)

    loss_fn._gradcoord_original = original  # type: ignore[attr-defined]
    schedule.scale_grads = False
    schedule._loss_fn, schedule._compute_loss, schedule.step = loss_fn, compute_loss, step
