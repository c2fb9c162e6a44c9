"""A Stepper's state from one microbatch to the next, and from one step to the next."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradcoord import (
    ArgumentError,
    BackwardResult,
    Group,
    LayoutError,
    LossTotals,
    ReplicaError,
    StepResult,
    _native,
)
from gradcoord.torch._ranks import breaking, waits
from gradcoord.torch._ranks.guards import guarded
from gradcoord.torch._stepper.gradients import Gradients, failing_together
from gradcoord.torch._stepper.loss_graph import may_reach
from gradcoord.torch._stepper.microbatch import Microbatch, PendingBackward
from gradcoord.torch._stepper.reading import Loss
from gradcoord.torch._stepper.scaling import Scaling
from gradcoord.torch._stepper.window import Window

_REPLICA_HINT = (
    " With a Stepper: if each rank has its own, as with experts, name it in `distinct`; if they "
    "are copies that no engine sums, wrap the model in DDP or name it in `summed`. Unless "
    "`replica_tolerance` is given, copies that you sum yourself must be equal."
)


class Steps:
    """`settings` go to `finish_step`. In `lockstep`, every backward holds collectives."""

    def __init__(
        self,
        gradients: Gradients,
        scaling: Scaling,
        normalize: str,
        lockstep: bool,
        settings: dict[str, Any],
    ) -> None:
        self.gradients = gradients
        self.scaling = scaling
        self.normalize = normalize
        self.group: Group = gradients.layout.group
        self._alone = self.group.world_size == 1
        self.lockstep = lockstep and not self._alone
        self._settings = settings
        self.statistics = _native.Tally()
        self.window: Window | None = None
        self._watch: contextlib.ExitStack | None = None
        self._pending: weakref.ref[PendingBackward] | None = None

    def open(self, *, by_caller: bool) -> Window:
        """`by_caller`: whether the caller may have run a backward since the last step."""
        self._start_watching()
        if self.window is None:
            self.gradients.drop_finished(unless_changed=by_caller)
            self.window = Window(self.scaling.scale())
        return self.window

    def begin(self, loss: Loss) -> Microbatch:
        self.refuse_pending()
        return Microbatch.of(loss, self.gradients.loss_ranks)

    def put_off(self, microbatch: Microbatch) -> PendingBackward:
        pending = PendingBackward(microbatch, self.run)
        self._pending = weakref.ref(pending)
        return pending

    def refuse_pending(self) -> None:
        pending = None if self._pending is None else self._pending()
        if pending is not None and pending._microbatch is not None:
            raise ArgumentError("a backward_sum_async is pending. Call its finish(), or drop it")

    def run(self, microbatch: Microbatch, *, wait: bool = True) -> BackwardResult:
        gradients = self.gradients
        window, has_weight = self._add(microbatch, wait=wait, by_caller=False)
        skips = self._alone and has_weight is False and not gradients.engine.has_fsdp
        runs = microbatch.has_graph and not skips
        with self.guarded():
            if self.lockstep:
                self._require_graph(microbatch)
            self.check_cleared()
            if runs:
                gradients.widen()
            gradients.engine.backward(microbatch.scaled(window.scale, has_weight) if runs else None)
            self.left_gradients()
        self.count(window, 1)
        return microbatch.result(ran=runs)

    def record(self, loss: Loss) -> Tensor:
        """Adds the numbers of a loss whose backward the caller runs, and returns it scaled."""
        microbatch = self.begin(loss)
        window, has_weight = self._add(microbatch, wait=False, by_caller=True)
        # A stage that has no loss records a constant, and runs another backward.
        if self.lockstep and microbatch.has_graph and self.gradients.engine.has_fsdp:
            with self.guarded():
                self._require_graph(microbatch)
        return microbatch.scaled(window.scale, has_weight)

    def _require_graph(self, microbatch: Microbatch) -> None:
        loss, names = microbatch.loss_sum, self.gradients.names
        if isinstance(loss, Tensor) and loss.requires_grad:
            if may_reach(loss, names, self.gradients.present_parameters):
                return
            if not any(parameter.requires_grad for parameter in names):
                return
        raise ArgumentError(
            microbatch.problem
            or "`loss_sum` has no graph that reaches the model, but backward holds collectives. "
            "Also at weight 0, run the model and pass a loss that depends on its output"
        )

    def left_gradients(self) -> None:
        """After the Stepper has changed a window's gradients, before the caller sees them."""
        gradients, window = self.gradients, self.window
        if window is not None:
            gradients.show()
            window.has_gradients = gradients.any()
            has_loss = window.totals.loss_sum != 0 or bool(window.unread)
            gradients.watch.start(gradients.names, has_loss=has_loss)

    @contextlib.contextmanager
    def scheduled(self, microbatches: int) -> Iterator[None]:
        """Surrounds a pipeline schedule's step."""
        window = self.open(by_caller=False)
        with self.guarded():
            self.check_cleared()
            self.gradients.widen()
            self.gradients.watch.stop()
            # Otherwise the forward in which it learns shapes makes DDP sum the first microbatch.
            self.gradients.engine.set_sync(False)
            yield
            self.gradients.engine.set_sync(True)
            self.left_gradients()
        self.count(window, microbatches)

    def count(self, window: Window, microbatches: int) -> None:
        window.microbatches += microbatches
        self.statistics.microbatches += microbatches

    def finish(self, max_norm: float | None) -> StepResult:
        window = self.open(by_caller=True)
        gradients, scaling = self.gradients, self.scaling
        with self.guarded():
            self.check_cleared()
            try:
                gradients.follow_model()
            except LayoutError as error:
                window.problem = window.problem or error
            buffers = gradients.reduce(keep_wide=not scaling.fused)
        self.window = None
        try:
            with failing_together(self.group), _after_the_sums():
                window.settle()
                gradients.check(buffers, unscaling=window.scale != 1 and not scaling.fused)
                scaling.check(gradients.names, window.scale)
            result = self._step(window, buffers, max_norm)
            with failing_together(self.group):
                # A failure of this group fails the round. One of another group does not.
                waits.refuse_cut_short()
            if buffers:  # The read pass has waited for the stream.
                breaking.note_confirmed()
            scaling.deliver(result, buffers.values())
        except Exception:
            if not self._alone:
                waits.settle()
            # As the ranks do that failed earlier, and discarded their window.
            gradients.engine.reset_ddp()
            raise
        finally:
            self._stop_watching()
            gradients.deliver()
        self.statistics.add_update(result.norm, result.clipped)
        if result.weight == 0 and result.maximum > 0 and self.normalize == "weight":
            warnings.warn(
                "the step has gradients but no weight, so they are now zero. Give each loss to "
                "the Stepper's backward() or record()",
                stacklevel=3,
            )
        return result

    def check_cleared(self) -> None:
        window = self.window
        if window is None:
            return
        is_gone = window.has_gradients and not self.gradients.any()
        if is_gone or self.gradients.watch.was_cleared():
            window.problem = window.problem or ArgumentError(
                "the gradients were cleared inside a window whose weight still counts. Call "
                "zero_grad() only between steps, and reset() to discard a window"
            )

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An exception fails the step on every rank, and discards what it left half done."""
        try:
            with contextlib.nullcontext() if self._alone else guarded(self.group):
                yield
        except (Exception, KeyboardInterrupt):
            self.discard()
            raise

    def discard(self) -> None:
        self.window = None
        self._stop_watching()
        if self._pending is not None and (pending := self._pending()) is not None:
            pending._microbatch = None
        self.gradients.clear()

    def _start_watching(self) -> None:
        """With NCCL the host leaves a collective at once, and may wait anywhere up to the round."""
        if self._watch is None and not self._alone:
            self._watch = contextlib.ExitStack()
            self._watch.enter_context(waits.watching(self.group.job))

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()

    def _add(
        self, microbatch: Microbatch, *, wait: bool, by_caller: bool
    ) -> tuple[Window, bool | Tensor]:
        self._start_watching()
        # A window opens only once the microbatch is accepted, so that a refusal changes nothing.
        added = self.window or Window(1.0)
        has_weight = microbatch.add_to(added, wait=wait, needs_graph=not by_caller)
        if microbatch.problem is not None and self._alone:
            raise ArgumentError(microbatch.problem)
        window = self.open(by_caller=by_caller)
        window.totals, window.unread = added.totals, added.unread
        if microbatch.problem is not None:
            window.problem = window.problem or ArgumentError(microbatch.problem)
        return window, has_weight

    def _step(
        self, window: Window, buffers: dict[str, Tensor], max_norm: float | None
    ) -> StepResult:
        totals = LossTotals()
        totals._native.add_microbatches(window.microbatches)
        totals.merge(self.gradients.loss_copies.contribution(window.totals))
        divisors = {"weight": None, "steps": max(window.microbatches, 1), "none": 1}
        try:
            self.gradients.replicas.check(self.gradients.layout, buffers)
            return self.gradients.layout.finish_step(
                buffers,
                totals=totals,
                max_norm=max_norm,
                loss_scale=window.scale,
                divisor=divisors[self.normalize],
                write=not self.scaling.fused,
                step=self.statistics.updates + 1,
                **self._settings,
            )
        except ReplicaError as error:
            error.args = (f"{error}{_REPLICA_HINT}",)
            raise


@contextlib.contextmanager
def _after_the_sums() -> Iterator[None]:
    """Holds an exception back until the queued sums are over, so that none is taken for stuck."""
    try:
        yield
    except Exception:
        breaking.wait_for_stream()
        raise
