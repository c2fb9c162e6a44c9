"""The training step of a PyTorch model, under any parallel layout."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeAlias

from torch import Tensor, nn

from gradcoord import (
    AccumulatorStats,
    ArgumentError,
    BackwardResult,
    Error,
    Group,
    Job,
    Layout,
    StepResult,
)
from gradcoord._checks import wrong
from gradcoord._native import Phase
from gradcoord._settings import MaxNorm, Norms, SkipSpikes
from gradcoord._totals import as_given, term_weights
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._internals.pipelines import is_schedule
from gradcoord.torch._ranks import reporting, waits
from gradcoord.torch._ranks.guards import checked_group
from gradcoord.torch._stepper import queued, saving, step
from gradcoord.torch._stepper.engines import pipeline
from gradcoord.torch._stepper.gradients import Gradients, failing_together
from gradcoord.torch._stepper.loop import Batch, Loop, Weights
from gradcoord.torch._stepper.microbatches.microbatch import PendingBackward
from gradcoord.torch._stepper.microbatches.reading import loss_of
from gradcoord.torch._stepper.parameters import PatternList, Patterns, Ties, roots_of
from gradcoord.torch._stepper.pending import PendingStep
from gradcoord.torch._stepper.progress import Progress
from gradcoord.torch._stepper.scaling import Scaling
from gradcoord.torch._stepper.window import Window

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler
    from torch.optim import Optimizer

    from gradcoord.torch._internals.pipelines import AnySchedule
    from gradcoord.torch.losses import Terms

Scalar: TypeAlias = Tensor | float
Amount: TypeAlias = Scalar | Mapping[str, Scalar]
LossSum: TypeAlias = "Scalar | Terms | Mapping[str, Scalar | Terms]"


class Stepper:
    """Trains a model as one process would on the whole batch.

        stepper = Stepper(model, max_norm=1.0)
        for batch in stepper.window(batches):
            stepper.backward(loss_sum, weight)
        if stepper.finish().ok:
            optimizer.step()

    Every rank makes one, after wrapping its model. It derives the layout, has it checked, and
    makes DDP, FSDP2 and a pipeline schedule sum gradients instead of averaging, until it is closed
    or gone.

    **Names.** A partition is named after its parameter, without the prefixes of DDP,
    `torch.compile` and checkpoint wrappers. Patterns are shell-style, match whole names, are the
    same on all ranks, and must each match on some rank. `requires_grad` may change between steps,
    under DDP on all ranks together. After adding or removing a parameter, or after a `rejoin`, make
    a new Stepper.

    **Engines.** DDP gets a hook that sums, and keeps torch's float16 or bfloat16 compression. FSDP2
    sums, and reduces zeros for what a rank did not use. `Partial` gradients are reduced. A schedule
    gets `scale_grads=False`, its `losses` are the scaled sums, and its `eval` counts for nothing.
    These are refused: FSDP1; the wrappers of DeepSpeed, Megatron, FairScale and Colossal-AI; the
    `replicate` that is built on DDP; DDP with another hook, `mixed_precision`, a delayed
    all-reduce, an optimizer in backward, tensor parallelism or `join()`; and a module whose
    averaging wrapper or schedule it was not given. An unknown engine fails the balance check unless
    it sums.

    **Types.** bfloat16 and float16 microbatches add up in a float32 copy of the gradients. DDP
    still sums across ranks in the gradients' own type, and FSDP2 in its `reduce_dtype`. float16
    gradients can have a loss scale only with `fused`. A complex parameter counts as its real and
    imaginary parts.

    **Copies.** The first step compares the parameters themselves, except an embedding with
    `max_norm`, which each rank's forward changes. `summed` and `tied` parameters must start equal
    and be placed alike. You may instead sum such a `.grad` yourself, once, before `finish`. Copies
    that were never summed can be close, so those must then be equal. If the layout also has copies
    that ranks compute apart, as under tensor parallelism, the tolerance stays 1e-2, and a round in
    each of the first three steps holds the unsummed ones to 1e-5.

    **Other backward passes.** A gradient that another model's backward leaves between steps counts
    in the next step, unless `zero_grad` clears it. Those of the last step, and those from before
    the Stepper was made, never count. A backward between `finish` and the optimizer's step adds to
    that update, and only `zero_grad(set_to_none=True)` discards it. A `zero_grad` between
    `backward` and `finish` is an error.

    **Failures.** An exception in `backward` frees ranks that are blocked in the engine by breaking
    their process groups; see `engine_intact`. For one in your own code, use `guard` or `abort`. The
    sum of a collective that was aborted is never applied: `finish` raises.

    Args:
        model: A module, a list of modules, a dictionary whose keys go before their names, or a
            pipeline schedule, whose stages are named `stage0`, `stage1` and so on.
        max_norm: The limit of the norm, or None. Or `{pattern: limit or None}`, to clip each
            pattern's parameters together by their own norm. No parameter may match two patterns,
            but "*" takes the rest, which without it is not clipped. There may be 4,096 patterns.
            The attribute may be changed between steps, as may `norms` and `skip`.
        norms: What the result's `norms` has: `{name: pattern or list of patterns}`, which may
            overlap, or "parameters" for each parameter of any rank, where a `distinct` one has "@"
            and a rank after its name. There may be 32,768. A pattern is in the shell's style, and
            must match a whole name on some rank.
        skip: A `SkipSpikes`, to skip a step whose norm is far above those before it. A GradScaler
            and a fused optimizer leave out its update, and the loss scale is not lowered.
        distinct: Patterns of parameters that are different on each rank. In a dictionary, a
            pattern has the process group or mesh dimension within which they are.
        tied: Tuples of names that are one parameter, as on two pipeline stages. Their gradients
            are summed and counted once.
        summed: Patterns of copies that no engine sums, for the Stepper to sum. In a dictionary,
            a pattern has the process group or mesh dimension over which to do so.
        edited: Patterns of parameters whose gradients the caller changes between backward and
            `finish`. The balance check leaves them out.
        loss_replicas: How many ranks report each loss. By default, those of a tensor-parallel mesh.
        epsilon: What is added to the norm in the clip's coefficient, as in torch.
        normalize: Divide by the total weight, by a rank's number of microbatches, or by nothing.
        loss_scale: A number, or a GradScaler, which needs `optimizer`.
        optimizer: One or more, for a GradScaler or `fused`.
        fused: Leave the gradients as they are, and hand their factor to the fused `optimizer`,
            as its `grad_scale` and `found_inf`. With limits by group no one factor serves, so the
            step writes them after all.
        sync_on_last: Whether a window sums across ranks only in its last microbatch.
        lockstep: Whether each microbatch holds collectives, so that windows must be compared.
            By default, whether the engine's do.
        replica_check: What to do if the ranks' copies of a gradient differ.
        replica_tolerance: How far copies may lie apart, as a share of the larger norm. By default
            1e-2, but copies that only the caller can have summed must be equal.
        balance_check: What to do if the gradients are not those that backward produced.
        balance_period: After the first steps, each parameter's balance is checked in one step of
            so many. By default from 1 for a small model on CPUs to 8.
        job: The ranks that train the model. By default, `default_job()`.
        group: In place of `job`, if only some of its ranks do.
    """

    _undo: contextlib.ExitStack | None = None

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module] | AnySchedule,
        max_norm: MaxNorm = 1.0,
        *,
        norms: Norms = None,
        skip: SkipSpikes | None = None,
        distinct: PatternList = (),
        tied: Iterable[Sequence[str]] = (),
        summed: PatternList = (),
        edited: Iterable[str] = (),
        loss_replicas: int | None = None,
        epsilon: float = 1e-6,
        normalize: Literal["weight", "steps", "none"] = "weight",
        loss_scale: float | GradScaler = 1.0,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        fused: bool = False,
        sync_on_last: bool = True,
        lockstep: bool | None = None,
        replica_check: Literal["error", "warn", "off"] = "error",
        replica_tolerance: float | None = None,
        balance_check: Literal["error", "warn", "off"] = "error",
        balance_period: int | None = None,
        job: Job | None = None,
        group: Group | None = None,
    ) -> None:
        group = checked_group(job if group is None else group)
        self.max_norm, self.norms, self.skip = max_norm, norms, skip
        self._has_schedule = is_schedule(model)
        # A schedule turns sync on and off itself.
        self._sync_on_last = bool(sync_on_last) and not self._has_schedule
        self._loop: Loop | None = None
        self._queued: PendingStep | None = None  # The last step, if it was `finish_async`'s.
        with failing_together(group):
            if job is not None and group.job is not job:
                raise ArgumentError("`group` is not a group of `job`; give only one of them")
            if normalize not in ("weight", "steps", "none"):
                raise wrong("normalize", normalize, '"weight", "steps" or "none"')
            roots = pipeline.stage_roots(model) if self._has_schedule else roots_of(model)
            rules = (
                Patterns("distinct", distinct),
                Ties(tied),
                Patterns("summed", summed),
                Patterns("edited", edited),
            )
            scaling = Scaling(loss_scale, optimizer, fused)
        with contextlib.ExitStack() as undo:
            gradients = Gradients(group, roots, rules, loss_replicas, undo)
            self._normalize = normalize
            self._settings: dict[str, Any] = {
                "epsilon": epsilon,
                "loss_replicas": 1 if loss_replicas is None else loss_replicas,
                "replica_check": replica_check,
                "replica_tolerance": gradients.replicas.tolerance(replica_tolerance, replica_check),
            }
            if lockstep is None:
                lockstep = gradients.is_rigid or not self._sync_on_last
            lockstep = bool(lockstep) and group.world_size > 1
            # Settings that are wrong, or differ between ranks, fail now and not after a window.
            group.barrier(
                f"normalize={normalize} lockstep={lockstep} sync_on_last={self._sync_on_last} "
                f"balance_check={balance_check!s:.20} balance_period={balance_period!s:.20}"
            )
            gradients.layout._native.rehearse_next_step()
            gradients.layout.finish_step(
                {}, 0, 0, loss_scale=scaling.scale(), **self._step_settings()
            )
            gradients.watch_backward(balance_check, balance_period, has_schedule=self._has_schedule)
            undo.callback(gradients.production.detach)
            self._window = window = Window(
                gradients,
                scaling,
                Progress(gradients.layout, [root for _, root in roots]),
                lockstep=lockstep,
                weighted=normalize == "weight",
                checks_seeds=balance_check == "error" and normalize != "none",
            )
            if self._has_schedule:
                undo.callback(
                    pipeline.attach(model, window.scheduled, window.record, window.progress)
                )
            self._undo = undo.pop_all()
        if skip is not None and group.job._judged is not None:
            group.job._judged.append((gradients.layout, self.state_dict()))

    def close(self) -> None:
        """Gives the wrappers back to torch, so that they average again. Dropping it does too.

        It discards a window that is open, for which every rank must call it. It raises the error of
        a last queued step that nobody has asked for.
        """
        error = self._untaken_error()
        if self._window.is_open or error is not None:
            self.reset()
        self._window.is_retired = True
        self.__del__()
        if error is not None:
            raise error

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the globals of modules may be gone, both torch's and this one's.
        if self._undo is not None and not is_exiting():
            self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._forget_queued()
        self.close()

    @property
    def layout(self) -> Layout:
        """What was derived. Its `shards` are this rank's."""
        return self._window.gradients.layout

    @property
    def microbatches(self) -> int:
        """This rank's in the present window."""
        return self._window.totals.microbatches

    @property
    def stats(self) -> AccumulatorStats:
        """Updates, this rank's microbatches, clips, and the mean and maximum of the norms."""
        self._untaken_error()
        return AccumulatorStats(*self._window.totals.stats())

    @not_compiled
    def window(
        self, batches: Iterable[Batch], *, weights: Weights[Batch] | None = None
    ) -> Iterator[Batch]:
        """Yields the microbatches, with gradient sync off until the last. It reads one ahead.

        `weights` gives a batch's weight. All batches are then read first, and one round totals
        their weights, so that each loss is divided before its backward, which needs no weight.
        For a loss of several terms it gives a dict, with a weight for each of up to 64. A term that
        it leaves out has the weight 0 in that batch, but some rank must name them all.

        All ranks give `weights`, or none. If a rank's weights do not add up to what it announced,
        as after a `break`, the step is an ArgumentError. Backward begins with 1 over the total in
        the loss's own type, which bfloat16 rounds by up to 0.4%. A float16 loss is refused if the
        total is over 131,072 times the loss scale. A gradient from a backward of your own is not
        divided.

        Ranks are in lockstep under FSDP2, DTensors, a schedule, `SyncBatchNorm`, DDP's
        `static_graph`, or `sync_on_last=False`. They must then have equally many microbatches, each
        with a `backward` or `record`. To check that takes one round for a list, and one a
        microbatch for an iterator. A `break` is then allowed only on an iterator, and on all ranks
        after the same backward. Otherwise ranks may differ in all of these, and `finish` uses the
        microbatches so far.

        DDP broadcasts its buffers as the window begins, and again only after a sum, so a microbatch
        may run any number of forwards. Several wrappers must run in the order in which the model
        lists them. With no window, the engine syncs as the caller has set it, and ranks must make
        equally many backward passes.
        """
        self._window.refuse_pending()
        if self._loop is not None and self._loop.close():
            if not self._loop.has_failed:
                self.abort(
                    "the last window was left early and not finished. Call finish() to use its "
                    "microbatches, or reset() on every rank to discard them"
                )
            self.reset()
        if weights is not None and not (callable(weights) and self._normalize == "weight"):
            self.abort('`weights` must be a function of a batch, and needs normalize="weight"')
        if self._queued is not None and (weights is not None or self._window.lockstep):
            self._queued._collect()  # As the window's round would, but this is seen as a wait.
        self._loop = Loop(self._window, self._sync_on_last, self._settings["loss_replicas"])
        return self._loop.iterate(batches, weights)

    @not_compiled
    def announce(self, weights: Amount) -> float | dict[str, float]:
        """What `window(weights=)` does first, for a loop that does not use it. It is one round.

        `weights` is this rank's weight in the whole step, or a dict of them by term. Call it before
        the step's first backward, and give each microbatch its own weights. It returns the totals.
        """
        window = self._window
        window.refuse_pending()
        if self._loop is not None and self._loop.has_failed and self._loop.close():
            self.reset()  # As `window` does, which would take the new weights with it.
        if self._normalize != "weight":
            self.abort('announce() needs normalize="weight"')
        if self._queued is not None:
            self._queued._collect()
        with window.guarded():
            window.open(by_caller=False)
            own = [term_weights("`weights`", weights)]
            return as_given(dict(window.announce(own, self._settings["loss_replicas"])))

    @not_compiled
    def backward(
        self, loss_sum: LossSum, weight: Amount | None = None, count: Amount | None = None
    ) -> None:
        """Backpropagates a microbatch's unscaled sum of losses, and notes its weight and count.

        `weight` is what the mean would divide by, and `count` is only totalled for the result. Each
        is a number or a tensor of one element. A `Terms` of `losses` stands for all three.

        A loss of several terms is a dict of sums, whose weights `window` or `announce` must know.
        Each is divided by its own global weight. A term may be left out where it has no weight. If
        `weight` is given it is a dict too, and `count` may be.

        With several ranks, a bad argument is raised by `finish`, on all of them. A lone process
        raises it at once, and keeps its window.

        A mean with a weight above 1 is refused if the graph shows it: one of torch's losses with
        `reduction="mean"`, or in the first microbatch a `mean()` or a final division that matches
        the weight. One inside compiled code, one that also counts padding, and one to which a sum
        is added are not seen.

        A microbatch of weight 0 is counted, and its loss is left out. A lone process skips its
        backward. With several ranks it runs on a zero, so in lockstep the loss must come from the
        model's output. That loss may be NaN. A NaN still gets into the gradients in three places: a
        reentrant checkpoint; one operation that also exchanges gradients with other ranks; and
        before the loss's last scalar operations, if the weight is still on a device and you do not
        use `backward_sum`. There, mask the inputs, or divide by `count.clamp(min=1)`.
        """
        self._window.backward(self._window.begin(loss_of(loss_sum, weight, count)), wait=False)

    @not_compiled
    def backward_sum(
        self, loss_sum: LossSum, weight: Amount | None = None, count: Amount | None = None
    ) -> BackwardResult:
        """As `backward`, but first waits for the numbers, and reports them."""
        return self._window.run(self._window.begin(loss_of(loss_sum, weight, count)))

    @not_compiled
    def backward_sum_async(
        self, loss_sum: LossSum, weight: Amount | None = None, count: Amount | None = None
    ) -> PendingBackward:
        """Starts to read the numbers. The handle's `finish` does the rest of `backward_sum`."""
        return self._window.put_off(self._window.begin(loss_of(loss_sum, weight, count)))

    @not_compiled
    def record(
        self, loss_sum: LossSum, weight: Amount | None = None, count: Amount | None = None
    ) -> Tensor:
        """Notes a microbatch whose backward the caller runs, on the scaled loss that it returns.

        Backpropagate just that. A multiple of it is an ArgumentError, so put any factor inside
        `loss_sum`.
        """
        if self._has_schedule:
            raise ArgumentError("the Stepper records what the schedule's `loss_fn` returns")
        return self._window.record(loss_of(loss_sum, weight, count), microbatches=1)

    @not_compiled
    def finish(self) -> StepResult:
        """Normalises and clips the gradients, in one round, and ends the window.

        Unless the result is `ok`, no rank should update: the gradients are left unscaled if it is
        not `finite`, and zero if it is `skipped`. An error reaches every rank, and ends the window.
        """
        self._before_step()
        return step.finish(self._window, self._normalize, self._step_settings())

    @not_compiled
    def finish_async(self) -> PendingStep:
        """Queues `finish` on the GPU's stream, and waits only for the step before it.

        A step that is not `ok` leaves zero gradients, and with `fused` the optimizer skips it. Its
        error is raised by `result`, or if nobody asks, by the next step. On a CPU it completes.

        That next window is then discarded too, and so is one that has begun when `result` raises.
        `reset` drops the error.

        The host also waits for the last step's round before any other round, and before `stats`,
        `save` and `restore`. It waits for this step's if its backward left out a parameter that an
        engine has filled with zeros, to learn whether that `.grad` must become None. With gradients
        that are sparse or on several devices, and in an elastic job, it waits for the whole step.
        So it does on a card that drives a display, whose driver would kill a stream that waits.
        """
        self._before_step()
        self._queued = queued.finish_async(self._window, self._normalize, self._step_settings())
        return self._queued

    @not_compiled
    def reset(self) -> None:
        """Discards the window and its gradients, also after an exception. Every rank calls it."""
        self._forget_queued()
        if self._loop is not None:
            self._loop.close()
        self._window.discard()

    def abort(self, reason: object = "") -> NoReturn:
        """Fails the step on every rank, also one that is blocked in the engine, and resets."""
        try:
            self._window.group.abort(reason)
        finally:
            self.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes this rank's window, statistics and history of spikes.

        Every rank calls it between the same two microbatches, with a path of its own. The engine
        first sums what it holds. After `restore`, at the same rank and layout, go on with the
        microbatches from `microbatches` on, and the step has the same bits. Load a GradScaler's
        state first. The restored step's balance is not checked. docs/reference/formats.md describes
        the files.
        """
        self._untaken_error()  # The statistics count the last step.
        if self._window.announced is not None:
            self._window.group.abort("a window that was given `weights` cannot be saved")
        with reporting.in_phase(Phase.checkpoint):
            saving.save(self._window, self._normalize, path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces what `save` writes with the newest save that all ranks have."""
        totals, scale, spikes, held = saving.load(self._window, self._normalize, path)
        self.reset()
        self._window.gradients.held.update(held)
        self._window.restore(totals, scale)
        self.layout._native.set_spike_history(spikes)

    def state_dict(self) -> dict[str, Any]:
        """The history that `skip` judges by, for a checkpoint that is made without `save`.

        It is plain numbers, equal on all ranks. In an elastic loop it is part of the state by
        itself, if the Stepper is made for the whole job, with `skip`, before `Epoch.steps`.
        """
        return self.layout.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Not a round. If ranks differ, the next step takes the history with the most steps."""
        self.layout.load_state_dict(state)

    def _step_settings(self) -> dict[str, Any]:
        return self._settings | {"max_norm": self.max_norm, "norms": self.norms, "skip": self.skip}

    def _before_step(self) -> None:
        self._window.refuse_pending()
        if (error := self._untaken_error()) is not None:
            # Ranks that did ask for it have gone on to this step.
            with contextlib.suppress(Error):
                self.abort(f"its last step had failed: {error}")
            if self._window.group.world_size > 1:
                waits.settle()
            raise error
        self._queued = None
        self._window.scaling.follow(self.max_norm)
        if self._loop is not None and self._loop.close():
            self._loop.leave()

    def _untaken_error(self) -> Error | None:
        """Waits for the round of a step that is queued."""
        return None if self._queued is None else self._queued._untaken_error()

    def _forget_queued(self) -> None:
        if self._queued is not None:
            self._queued._collect()
            self._queued._recover = None
            self._queued = None
