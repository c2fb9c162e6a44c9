"""The training step of a PyTorch model, under any parallel layout."""

from __future__ import annotations

import contextlib
import os
import secrets
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from torch import Tensor, nn

from gradcoord import (
    AccumulatorStats,
    ArgumentError,
    BackwardResult,
    Group,
    Job,
    Layout,
    LossTotals,
    ReplicaError,
    StepResult,
    _checks,
)
from gradcoord.torch import _pipeline, _window_file
from gradcoord.torch._abort import checked_group, guard
from gradcoord.torch._engine import is_schedule
from gradcoord.torch._gradients import Gradients, failing_together
from gradcoord.torch._microbatch import Microbatch, PendingBackward
from gradcoord.torch._parameters import PatternList, Patterns, Ties, roots_of
from gradcoord.torch._reading import Loss, counted, loss_of
from gradcoord.torch._scaling import Scaling
from gradcoord.torch._window import Batch, Lockstep, Statistics, Window, look_ahead

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler
    from torch.distributed.pipelining.schedules import _PipelineSchedule
    from torch.optim import Optimizer

    from gradcoord.torch.losses import Terms

Scalar: TypeAlias = Tensor | float

_REPLICA_HINT = (
    " With a Stepper: if each rank has its own, as with experts, name it in `distinct`; if they "
    "are copies that no engine sums, wrap the model in DDP or name it in `summed`."
)


class Stepper:
    """Trains a model as one process would on the whole batch.

        stepper = Stepper(model, max_norm=1.0)
        for batch in stepper.window(batches):
            stepper.backward(loss_sum, weight)
        if stepper.finish().finite:
            optimizer.step()

    Every rank makes one, after wrapping its model. It derives the layout, has it checked, and
    from then on makes DDP, FSDP2 and a pipeline schedule sum gradients instead of averaging.

    Args:
        model: A module, a list of modules, a dictionary whose keys go before their names, or a
            pipeline schedule, whose stages are named `stage0`, `stage1` and so on.
        max_norm: The limit of the norm, or None. The attribute may be changed between steps.
        distinct: Patterns of parameters that are different on each rank. In a dictionary, a
            pattern has the process group or mesh dimension within which they are.
        tied: Tuples of names that are one parameter, as on two pipeline stages. Their gradients
            are summed and counted once.
        summed: Patterns of copies that no engine sums, for the Stepper to sum. In a dictionary,
            a pattern has the process group or mesh dimension over which to do so.
        loss_replicas: How many ranks report each loss. By default, those of a tensor-parallel mesh.
        normalize: Divide by the total weight, by a rank's number of microbatches, or by nothing.
        loss_scale: A number, or a GradScaler, which needs `optimizer`.
        optimizer: One or more, for a GradScaler or `fused`.
        fused: Leave the gradients as they are, and hand their factor to the fused `optimizer`.
        sync_on_last: Whether a window sums across ranks only in its last microbatch.
        lockstep: Whether each microbatch holds collectives, so that windows must be compared.
            By default, whether the engine's do.
        job, group: Either; the ranks that train the model. By default, `default_job()`.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module] | _PipelineSchedule,
        max_norm: float | None = 1.0,
        *,
        distinct: PatternList = (),
        tied: Iterable[Sequence[str]] = (),
        summed: PatternList = (),
        loss_replicas: int | None = None,
        epsilon: float = 1e-6,
        normalize: Literal["weight", "steps", "none"] = "weight",
        loss_scale: float | GradScaler = 1.0,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        fused: bool = False,
        sync_on_last: bool = True,
        lockstep: bool | None = None,
        replica_check: Literal["error", "warn", "off"] = "error",
        replica_tolerance: float = 1e-2,
        job: Job | None = None,
        group: Group | None = None,
    ) -> None:
        self._group = group = checked_group(job if group is None else group)
        self._has_schedule = is_schedule(model)
        with failing_together(group):
            if job is not None and group.job is not job:
                raise ArgumentError("`group` is not a group of `job`; give only one of them")
            if normalize not in ("weight", "steps", "none"):
                raise _checks.wrong("normalize", normalize, '"weight", "steps" or "none"')
            roots = _pipeline.stage_roots(model) if self._has_schedule else roots_of(model)
            rules = (Patterns("distinct", distinct), Ties(tied), Patterns("summed", summed))
            self._scaling = Scaling(loss_scale, optimizer, fused)
        self.max_norm = max_norm
        self._normalize = normalize
        self._settings: dict[str, Any] = {
            "epsilon": epsilon,
            "loss_replicas": 1 if loss_replicas is None else loss_replicas,
            "replica_check": replica_check,
            "replica_tolerance": replica_tolerance,
        }
        self._gradients = Gradients(group, roots, rules, loss_replicas)
        self._engine = self._gradients.engine
        self._loss_ranks = self._gradients.loss_ranks if loss_replicas is None else None
        self._alone = group.world_size == 1
        # A schedule turns sync on and off itself.
        self._sync_on_last = sync_on_last and not self._has_schedule
        if lockstep is None:
            lockstep = self._gradients.is_rigid or not self._sync_on_last
        self._lockstep = lockstep and not self._alone
        self._statistics = Statistics()
        self._window: Window | None = None
        self._loop: _Loop | None = None
        self._pending: weakref.ref[PendingBackward] | None = None
        if self._has_schedule:
            with failing_together(group):
                _pipeline.attach(model, self._scheduled, self._record)
        # Settings that are wrong, or differ between ranks, fail now and not after a whole step.
        tag = f"stepper normalize={normalize} lockstep={lockstep} sync_on_last={sync_on_last}"
        group.barrier(tag)
        scale = self._scaling.scale()
        self.layout.finish_step({}, 0, 0, max_norm=max_norm, loss_scale=scale, **self._settings)

    @property
    def layout(self) -> Layout:
        """What was derived. Its `shards` are this rank's."""
        return self._gradients.layout

    @property
    def microbatches(self) -> int:
        """This rank's in the present window."""
        return 0 if self._window is None else self._window.microbatches

    @property
    def stats(self) -> AccumulatorStats:
        """Updates, this rank's microbatches, clips, and the mean and maximum of the norms."""
        return self._statistics.public()

    def window(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the microbatches, with gradient sync off until the last. It reads one ahead."""
        self._refuse_pending()
        if (earlier := self._close_loop()) is not None:
            if earlier.failure is self._group._last_failure:
                self.abort(
                    "the last window was left early and not finished. Call finish() to use its "
                    "microbatches, or reset() on every rank to discard them"
                )
            self.reset()
        loop = self._loop = _Loop(self._group._last_failure)
        generator = self._run_loop(loop, batches)
        loop.generator = weakref.ref(generator)
        return generator

    def backward(
        self, loss_sum: Scalar | Terms, weight: Scalar | None = None, count: Scalar | None = None
    ) -> None:
        """Backpropagates a microbatch's unscaled sum of losses, and notes its weight and count.

        With several ranks, a bad argument is raised by `finish`, on all of them.
        """
        self._run(self._begin(loss_of(loss_sum, weight, count)), wait=False)

    def backward_sum(
        self, loss_sum: Scalar | Terms, weight: Scalar | None = None, count: Scalar | None = None
    ) -> BackwardResult:
        """As `backward`, but first waits for the numbers, and reports them."""
        return self._run(self._begin(loss_of(loss_sum, weight, count)))

    def backward_sum_async(
        self, loss_sum: Scalar | Terms, weight: Scalar | None = None, count: Scalar | None = None
    ) -> PendingBackward:
        """Starts to read the numbers. The handle's `finish` does the rest of `backward_sum`."""
        pending = PendingBackward(self._begin(loss_of(loss_sum, weight, count)), self._run)
        self._pending = weakref.ref(pending)
        return pending

    def record(
        self, loss_sum: Scalar | Terms, weight: Scalar | None = None, count: Scalar | None = None
    ) -> Tensor:
        """Notes a microbatch whose backward the caller runs, on the scaled loss that it returns."""
        if self._has_schedule:
            raise ArgumentError("the Stepper records what the schedule's `loss_fn` returns")
        microbatch = self._begin(loss_of(loss_sum, weight, count))
        window, has_weight = self._add(microbatch, wait=False, by_caller=True)
        self._count(window, 1)
        return microbatch.scaled(window.scale, has_weight)

    def finish(self) -> StepResult:
        """Normalises and clips the gradients, in one round, and ends the window.

        If the result is not `finite` they are left unscaled, and no rank should update. An error
        reaches every rank, and ends the window too.
        """
        self._refuse_pending()
        window = self._open(by_caller=True)
        gradients, scaling = self._gradients, self._scaling
        with self._guarded():
            self._end_loop()
            self._check_cleared(window)
            gradients.follow_model()
            buffers = gradients.reduce(keep_wide=not scaling.fused)
        self._window = None
        try:
            with failing_together(self._group):
                window.settle()
                gradients.check(buffers, unscaling=window.scale != 1 and not scaling.fused)
                scaling.check(gradients.names, window.scale)
            result = self._step(window, buffers)
            scaling.deliver(result, buffers.values())
        except BaseException:
            self._engine.reset_ddp()
            raise
        finally:
            gradients.deliver()
        self._statistics.add(result)
        if result.weight == 0 and result.maximum > 0 and self._normalize == "weight":
            warnings.warn(
                "the step has gradients but no weight, so they are now zero. Give each loss to "
                "the Stepper's backward() or record()",
                stacklevel=2,
            )
        return result

    def reset(self) -> None:
        """Discards the window and its gradients, also after an exception. Every rank calls it."""
        self._close_loop()
        self._discard()

    def abort(self, reason: object = "") -> NoReturn:
        """Fails the step on every rank, also one that is blocked in the engine."""
        try:
            self._group.abort(reason)
        finally:
            self.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes this rank's window and statistics. Every rank calls it, with a path of its own.

        The engine first sums what it holds, so call it between microbatches.
        """
        group, gradients = self._group, self._gradients
        with failing_together(group):
            self._refuse_pending()
            if self._window is not None:
                self._window.settle()
        mine = [secrets.randbits(48), self._window is not None]
        moment, any_window = group.all_reduce(mine, "max", tag="save")
        if any_window:
            self._check_cleared(self._open(by_caller=True))
            with self._guarded():
                gradients.gather()
        saved = _window_file.Saved(int(moment), self._window, self._statistics, gradients.held)
        with failing_together(group):
            _window_file.save(Path(path), saved, self._owner(), gradients.names)
        group.barrier(tag="saved")

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the window and statistics, if every rank has a good file from one `save`."""
        group, gradients = self._group, self._gradients
        with failing_together(group):
            gradients.follow_model()
            saved = _window_file.load(Path(path), self._owner(), gradients.names)
            if saved.window is not None and saved.window.scale != self._scaling.scale():
                raise ArgumentError(
                    f'cannot load "{path}": its loss scale is {saved.window.scale}, not '
                    f"{self._scaling.scale()}. A GradScaler's state must be loaded first"
                )
        moments = [row[0] for row in group.all_gather([saved.moment], tag="restore")]
        if len(set(moments)) > 1:
            counts = {moment: moments.count(moment) for moment in set(moments)}
            commonest = [m for m, count in counts.items() if count == max(counts.values())]
            if commonest != [saved.moment]:
                group.abort(f'cannot load "{path}": other ranks\' files are from another save')
            group.barrier()  # The round that the odd ranks fail.
        self.reset()
        self._window, self._statistics = saved.window, saved.statistics
        gradients.held.update(saved.held)

    def _run_loop(self, loop: _Loop, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        try:
            with self._guarded():
                window = self._open(by_caller=False)
                self._engine.hold()
                loop.lockstep = Lockstep(self._group, batches) if self._lockstep else None
                last = False
                for batch, last in look_ahead(batches):
                    if loop.lockstep is not None:
                        loop.lockstep.enter(last=last)
                    loop.is_last, loop.is_waiting = last, True
                    self._engine.set_sync(last or not self._sync_on_last)
                    yield batch
                    if self._window is not window:
                        return
                    if loop.lockstep is not None and loop.is_waiting:
                        raise ArgumentError(_SKIPPED)
                if loop.lockstep is not None and not last:
                    loop.lockstep.leave()
                self._engine.sync()
                self._loop = None
        finally:
            self._engine.set_sync(True)

    def _close_loop(self) -> _Loop | None:
        """Ends a loop that did not run to its end, and returns it."""
        loop, self._loop = self._loop, None
        if loop is None or loop.generator is None:
            return None
        if (generator := loop.generator()) is not None:
            generator.close()
        return loop if loop.is_last is not None else None

    def _end_loop(self) -> None:
        loop = self._close_loop()
        if loop is None or loop.lockstep is None:
            return
        if loop.is_waiting:
            raise ArgumentError(_SKIPPED)
        if not loop.is_last:
            if loop.lockstep.is_agreed:
                raise ArgumentError(
                    "the window was left before its last microbatch, in whose collectives other "
                    "ranks may be waiting. To leave a window early, give it an iterator"
                )
            loop.lockstep.leave()

    def _open(self, *, by_caller: bool) -> Window:
        """`by_caller`: whether the caller may have run a backward since the last step."""
        if self._window is None:
            self._gradients.drop_finished(unless_changed=by_caller)
            self._window = Window(self._scaling.scale())
        return self._window

    def _begin(self, loss: Loss) -> Microbatch:
        self._refuse_pending()
        return Microbatch.of(loss, self._loss_ranks)

    def _add(
        self, microbatch: Microbatch, *, wait: bool, by_caller: bool
    ) -> tuple[Window, bool | Tensor]:
        # Opened only once the microbatch is accepted, so that a refusal changes nothing.
        fresh = self._window or Window(1.0)
        has_weight = microbatch.add_to(fresh, wait=wait, needs_graph=not by_caller)
        if microbatch.problem is not None and self._alone:
            raise ArgumentError(microbatch.problem)
        window = self._open(by_caller=by_caller)
        window.totals, window.unread = fresh.totals, fresh.unread
        window.problem = window.problem or microbatch.problem
        return window, has_weight

    def _run(self, microbatch: Microbatch, *, wait: bool = True) -> BackwardResult:
        window, has_weight = self._add(microbatch, wait=wait, by_caller=False)
        runs = microbatch.has_graph and not (self._alone and has_weight is False)
        with self._guarded():
            if self._lockstep and not runs:
                raise ArgumentError(microbatch.problem or _DISCONNECTED)
            self._check_cleared(window)
            if runs:
                self._gradients.widen()
            self._engine.backward(microbatch.scaled(window.scale, has_weight) if runs else None)
        window.has_gradients = self._gradients.any()
        self._count(window, 1)
        return microbatch.result(ran=runs)

    def _count(self, window: Window, microbatches: int) -> None:
        window.microbatches += microbatches
        self._statistics.microbatches += microbatches
        if self._loop is not None:
            self._loop.is_waiting = False

    @contextlib.contextmanager
    def _scheduled(self, microbatches: int) -> Iterator[None]:
        window = self._open(by_caller=False)
        with self._guarded():
            self._check_cleared(window)
            self._gradients.widen()
            yield
        window.has_gradients = self._gradients.any()
        self._count(window, microbatches)

    def _record(self, loss: Loss) -> Tensor:
        microbatch = self._begin(loss)
        window, has_weight = self._add(microbatch, wait=False, by_caller=True)
        return microbatch.scaled(window.scale, has_weight)

    def _step(self, window: Window, buffers: dict[str, Tensor]) -> StepResult:
        totals: LossTotals = counted(window.microbatches)
        totals.merge(self._gradients.loss_copies.contribution(window.totals))
        divisors = {"weight": None, "steps": max(window.microbatches, 1), "none": 1}
        try:
            return self.layout.finish_step(
                buffers,
                totals=totals,
                max_norm=self.max_norm,
                loss_scale=window.scale,
                divisor=divisors[self._normalize],
                write=not self._scaling.fused,
                step=self._statistics.updates + 1,
                **self._settings,
            )
        except ReplicaError as error:
            error.args = (f"{error}{_REPLICA_HINT}",)
            raise

    def _check_cleared(self, window: Window) -> None:
        if window.has_gradients and not self._gradients.any():
            window.problem = window.problem or (
                "the gradients were cleared inside a window whose weight still counts. Call "
                "zero_grad() only between steps, and reset() to discard a window"
            )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """An exception fails the step on every rank, and discards what it left half done."""
        try:
            with contextlib.nullcontext() if self._alone else guard(self._group):
                yield
        except Exception:
            self._loop = None
            self._discard()
            raise

    def _discard(self) -> None:
        self._window = None
        if self._pending is not None and (pending := self._pending()) is not None:
            pending._microbatch = None
        self._gradients.clear()

    def _refuse_pending(self) -> None:
        pending = self._pending and self._pending()
        if pending is not None and pending._microbatch is not None:
            raise ArgumentError("a backward_sum_async is pending. Call its finish(), or drop it")

    def _owner(self) -> dict[str, Any]:
        """What a saved window's Stepper must have in common with this one."""
        owner = {
            "the rank": self._group.rank,
            "the number of ranks": self._group.world_size,
            "normalize": self._normalize,
        }
        for shard in self.layout.shards:
            owner[f'parameter "{shard.name}"'] = (
                f"shard {shard.shard_rank} of {shard.shard_world} of {list(shard.shape)}"
            )
        return owner


_SKIPPED = (
    "a microbatch of the window had no backward(), in whose collectives other ranks may be "
    "waiting. Run it with the weight 0"
)
_DISCONNECTED = (
    "`loss_sum` has no graph, but backward holds collectives. Also at weight 0, run the model and "
    "pass a loss that depends on its output"
)


class _Loop:
    """How far the caller has gone through `window`."""

    def __init__(self, failure: object) -> None:
        self.failure = failure  # Identifies the group's last failure before the loop.
        self.generator: weakref.ref[Generator[Any, None, None]] | None = None
        self.lockstep: Lockstep | None = None
        self.is_last: bool | None = None  # None before the first microbatch.
        self.is_waiting = False  # For the present microbatch's backward.
