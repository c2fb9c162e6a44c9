"""The step that ends a window: the last sums, the checks, and one round."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradcoord import BalanceError, LossTotals, ReplicaError, StepResult, _native
from gradcoord.torch._ranks import breaking, reporting, waits
from gradcoord.torch._stepper.gradients import Gradients, failing_together
from gradcoord.torch._stepper.microbatches.late import LateLoss
from gradcoord.torch._stepper.replicas import PARAMETERS_DIFFER
from gradcoord.torch._stepper.window import Window

_REPLICA_HINT = (
    " With a Stepper: if each rank has its own, as with experts, name it in `distinct`; if they "
    "are copies that no engine sums, wrap the model in DDP or name it in `summed`. Unless "
    "`replica_tolerance` is given, copies that you sum yourself must be equal."
)
_BALANCE_HINT = (
    ' With a Stepper that is `edited=["pattern"]`; and give it the DDP wrapper or the schedule, '
    "not the module inside."
)
_CALLERS_LEVEL = 6  # Above `count`, `finish`, the method, and two frames of `not_compiled`.
_reduce = reporting.waiting(Gradients.reduce)


def finish(
    window: Window, normalize: str, settings: dict[str, Any], *, all_wait: bool = True
) -> StepResult:
    """Closes the window, whatever comes of it. `settings` go to `finish_step`.

    Unless `all_wait`, other ranks may have queued the step, and gone on.
    """
    gradients, scaling = window.gradients, window.scaling
    buffers = complete_sums(window)
    try:
        with failing_together(window.group):
            check(window, buffers)
        try:
            with explaining():
                own, unused = prepare_round(window, buffers, normalize, settings)
                totals = LossTotals()
                totals._native = window.totals.loss
                result = gradients.layout.finish_step(
                    buffers, totals=totals, write=not scaling.defers, **own
                )
        except (BalanceError, ReplicaError):
            if all_wait:
                # Every rank is here. A sum that was aborted on any of them is the cause to report.
                with failing_together(window.group):
                    waits.refuse_cut_short(has_failed=True)
                window.group.barrier()
            raise
        with failing_together(window.group):
            # A failure of this group fails the round. One of another group does not.
            waits.refuse_cut_short()
        if buffers and not result.vetoed_by:  # The read pass has waited for the stream.
            breaking.note_confirmed()
        scaling.deliver(result, buffers.values())
    except Exception:
        if window.group.world_size > 1:
            waits.settle()
        # As the ranks do that failed earlier, and discarded their window.
        gradients.engine.reset_ddp()
        raise
    finally:
        close(window)
    if unused:
        gradients.drop(gradients.layout._native.unused())
    count(window, normalize, result)
    return result


def complete_sums(window: Window) -> dict[str, Tensor]:
    """Returns the step's buffers."""
    window.open(by_caller=True, for_backward=False)
    with window.guarded():
        window.check_cleared()
        window.follow_model()
        buffers = _reduce(window.gradients, keep_wide=not window.scaling.defers)
    window.progress.end_step()
    return buffers


def check(window: Window, buffers: dict[str, Tensor], late: LateLoss | None = None) -> None:
    """What is on a device is left to `late`, if that is given."""
    try:
        window.settle(late)
        window.gradients.check(buffers, unscaling=window.scale != 1 and not window.scaling.defers)
        window.scaling.check(window.gradients.names, window.scale)
    except Exception:
        breaking.wait_for_stream()  # Or a sum that is still queued would be taken for stuck.
        raise


def prepare_round(
    window: Window, buffers: dict[str, Tensor], normalize: str, settings: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Makes the first steps' rounds. Returns this step's settings, and what it may find unused."""
    gradients, layout = window.gradients, window.gradients.layout
    gradients.replicas.check_parameters(
        layout,
        gradients.copied_parameters,
        settings["replica_check"],
        settings["replica_tolerance"],
    )
    gradients.replicas.check(layout, buffers)
    layout._native.note_unused(unused := gradients.unused())
    divisor = window.totals.divisor(_native.Normalize[normalize])
    own = {"loss_scale": window.scale, "divisor": divisor, "step": window.totals.updates + 1}
    return settings | own, unused


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except ReplicaError as error:
        if not str(error).startswith(PARAMETERS_DIFFER):
            error.args = (f"{error}{_REPLICA_HINT}",)
        raise
    except BalanceError as error:
        error.args = (f"{error}{_BALANCE_HINT}",)
        raise


def close(window: Window) -> None:
    window.close()
    window.gradients.deliver()
    window.progress.after_step()


def count(window: Window, normalize: str, result: StepResult) -> None:
    window.totals.add_update(result.norm, result.clipped)
    if result.weight == 0 and result.maximum > 0 and normalize == "weight":
        warnings.warn(
            "the step has gradients but no weight, so they are now zero. Give each loss to "
            "the Stepper's backward() or record()",
            stacklevel=_CALLERS_LEVEL,
        )
