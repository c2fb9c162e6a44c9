"""The step that ends a window, queued on a GPU's stream."""

from __future__ import annotations

import functools
from typing import Any

from gradcoord import Error, StepResult, _arrays
from gradcoord._settings import settings as native_settings
from gradcoord.torch._ranks import reporting, waits
from gradcoord.torch._scalars import Scalars
from gradcoord.torch._stepper import step
from gradcoord.torch._stepper.gradients import failing_together
from gradcoord.torch._stepper.microbatches.late import LateLoss
from gradcoord.torch._stepper.pending import PendingStep
from gradcoord.torch._stepper.window import Window

_wait = reporting.waiting(waits.Queued.wait)


def finish_async(window: Window, normalize: str, settings: dict[str, Any]) -> PendingStep:
    """Closes the window, whatever comes of it. The step before has been collected."""
    device, *others = window.gradients.devices()
    # An elastic loop must know that a step stands before it keeps the update.
    is_elastic = window.group.job._close.is_elastic
    is_queued = Scalars.is_queued(device) and not others and not is_elastic
    pending = PendingStep(Scalars(device))
    pending._recover = functools.partial(_recover, window, was_queued=is_queued)
    outcome: StepResult | Error
    try:
        if is_queued:
            _queue(window, normalize, settings, pending)
            return pending
        outcome = step.finish(window, normalize, settings, all_wait=False)
    except Error as error:
        if is_elastic:
            raise
        outcome = error
    if not pending._complete(outcome):
        window.gradients.zero()
    if isinstance(outcome, Error):
        window.scaling.deliver_failure(window.gradients.names)
    return pending


def _queue(window: Window, normalize: str, settings: dict[str, Any], pending: PendingStep) -> None:
    gradients, scaling, scalars = window.gradients, window.scaling, pending._scalars
    buffers = step.complete_sums(window)
    layout, late = gradients.layout, LateLoss(scalars.words.device)
    try:
        with failing_together(window.group):
            step.check(window, buffers, late)
            waits.refuse_cut_short()
        with step.explaining():
            own, unused = step.prepare_round(window, buffers, normalize, settings)
        with failing_together(window.group):
            given = native_settings(**own)
            bound = layout._bind(buffers, None, write=True)
            # A break may have ended the first steps' waits. A later one cancels the step.
            waits.refuse_cut_short()
        late.native.totals = window.totals.loss
        arguments = bound, late.native, given, scalars.words, scaling.defers
        queued = waits.Queued(
            window.group.job, window.group._round(layout._native.finish_async, *arguments)
        )
        pending._queued = queued, functools.partial(_collect, window, normalize, queued, late)
        _arrays.tell_autograd([] if scaling.defers else list(buffers.values()))
        scaling.deliver_queued(scalars, skips_spikes=settings["skip"] is not None)
    finally:
        step.close(window)
    if any(name in buffers for name in unused):
        pending._collect()  # Only the round can tell whether those have a gradient.
        gradients.drop(layout._native.unused())


def _collect(window: Window, normalize: str, queued: waits.Queued, _: LateLoss) -> StepResult:
    """The loss's tensors are kept until here, as they may be another stream's to reuse."""
    with step.explaining():
        fields = window.group._round(_wait, queued)
    result = window.gradients.layout._finished(fields)
    step.count(window, normalize, result)
    return result


def _recover(window: Window, *, was_queued: bool) -> None:
    """As after an error of `finish`. Not sooner, since all ranks must do so at the same place."""
    if was_queued and window.group.world_size > 1:
        waits.settle()
    if window.is_open:
        window.discard()
    elif was_queued:
        window.gradients.engine.reset_ddp()
