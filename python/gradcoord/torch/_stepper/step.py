"""The step that ends a window: the last sums, the checks, and one round."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor

from gradcoord import BalanceError, LossTotals, ReplicaError, StepResult, _native
from gradcoord.torch._ranks import breaking, reporting, waits
from gradcoord.torch._stepper.gradients import Gradients, failing_together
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
_reduce = reporting.waiting(Gradients.reduce)


def finish(window: Window, normalize: str, settings: dict[str, Any]) -> StepResult:
    """Closes the window, whatever comes of it. `settings` go to `finish_step`."""
    gradients, scaling = window.gradients, window.scaling
    window.open(by_caller=True)
    with window.guarded():
        window.check_cleared()
        window.follow_model()
        buffers = _reduce(gradients, keep_wide=not scaling.fused)
    window.progress.end_step()
    try:
        with failing_together(window.group):
            _check(window, buffers)
        try:
            result = _run_round(window, buffers, normalize, settings)
        except (BalanceError, ReplicaError):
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
        window.close()
        gradients.deliver()
        window.progress.after_step()
    gradients.drop(gradients.layout._native.unused())
    window.totals.add_update(result.norm, result.clipped)
    if result.weight == 0 and result.maximum > 0 and normalize == "weight":
        warnings.warn(
            "the step has gradients but no weight, so they are now zero. Give each loss to "
            "the Stepper's backward() or record()",
            stacklevel=3,
        )
    return result


def _check(window: Window, buffers: dict[str, Tensor]) -> None:
    try:
        window.settle()
        window.gradients.check(buffers, unscaling=window.scale != 1 and not window.scaling.fused)
        window.scaling.check(window.gradients.names, window.scale)
    except Exception:
        breaking.wait_for_stream()  # Or a sum that is still queued would be taken for stuck.
        raise


def _run_round(
    window: Window, buffers: dict[str, Tensor], normalize: str, settings: dict[str, Any]
) -> StepResult:
    gradients, totals = window.gradients, LossTotals()
    layout, totals._native = gradients.layout, window.totals.loss
    gradients.replicas.check_parameters(
        layout,
        gradients.copied_parameters,
        settings["replica_check"],
        settings["replica_tolerance"],
    )
    try:
        gradients.replicas.check(layout, buffers)
        layout._native.note_unused(gradients.unused())
        return layout.finish_step(
            buffers,
            totals=totals,
            loss_scale=window.scale,
            divisor=window.totals.divisor(_native.Normalize[normalize]),
            write=not window.scaling.fused,
            step=window.totals.updates + 1,
            **settings,
        )
    except ReplicaError as error:
        error.args = (f"{error}{_REPLICA_HINT}",)
        raise
    except BalanceError as error:
        error.args = (f"{error}{_BALANCE_HINT}",)
        raise
