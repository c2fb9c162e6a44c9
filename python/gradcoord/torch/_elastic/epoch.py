"""One epoch of an elastic loop, as the caller's function sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, TypeVar

from torch import nn

from gradcoord import ArgumentError, Job, _checks, _native
from gradcoord._native import Phase
from gradcoord.torch._elastic import generators
from gradcoord.torch._elastic.comparing import Comparison
from gradcoord.torch._elastic.histories import HISTORIES, Histories
from gradcoord.torch._elastic.refusals import Refused
from gradcoord.torch._elastic.restoring import Source, Survivors, restore
from gradcoord.torch._elastic.snapshot import Snapshot
from gradcoord.torch._elastic.state import State
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._ranks import breaking, reporting
from gradcoord.torch._ranks.guards import confirm_collectives

if TYPE_CHECKING:
    from gradcoord.torch._elastic.checkpoints import Checkpoints

_log = logging.getLogger("gradcoord")


class _Sliceable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: slice, /) -> Self: ...


_Batch = TypeVar("_Batch", bound=_Sliceable)


class EpochEnded(BaseException):
    """Leaves the caller's function at a boundary, past `except Exception` and its last lines."""


@dataclasses.dataclass
class Worker:
    """What a process keeps across epochs."""

    checkpoints: Checkpoints | None
    held: Snapshot | None = None
    """The state that it has brought to this epoch, until that is in the caller's objects."""
    told_to_leave: bool = False
    used: weakref.WeakSet[nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)


class Epoch:
    """The time between two changes of membership. torch's default process group spans it."""

    def __init__(self, job: Job, worker: Worker) -> None:
        self.job = job
        """The elastic job, which is also `default_job()`."""
        self.number = job.epoch
        """From 1. It rises with each change of workers."""
        self.rank = job.rank
        """This worker's rank in the epoch. It may have had another before."""
        self.world_size = job.world_size
        """The number of ranks in the epoch."""
        self.step = 0
        """The steps that the state has had, once `steps` has restored it."""
        self._worker = worker
        self._state: State | None = None
        self._kept = 0  # The step at which the state was marked, and would go on from.
        self._at_break: tuple[Snapshot, list[int]] | None = None  # With the parameters' versions.
        self._comparison = Comparison(job)
        self._was_finite: bool | None = None
        self._in_step = False
        self._has_updated = False
        self._job_steps = job._steps
        self._has_stepper = False
        job._judged = []

    def steps(self, total: int, /, **state: object) -> Iterator[int]:
        """Restores `state`, and yields the numbers of the steps that are left, from 0 to `total`.

        `state` is all that training changes: anything with `state_dict` and `load_state_dict`,
        tensors, generators, and dictionaries of numbers. What differs between ranks must be a
        DTensor, an expert or stage that a Stepper knows, or marked `PerRank`.

        Lists and dataclasses will do too, and objects may be in containers. Experts and stages need
        `PerRank` with a `divide` if the number of ranks changes. Each rank gets back its own
        buffers and default generators. A rank that had none gets another's buffers, and a new
        random stream unless `train` seeds all ranks alike.

        All else is compared between ranks after an epoch's first step, and whenever it is saved or
        handed over. Floating tensors may differ by 0.1% of their norm, or 2% in 16 bits, and
        Python's fractions from the seventh digit.

        A step that fails before an optimizer's `step` is undone. For that, each step begins by
        copying persistent buffers, and the state of what is neither a module nor an optimizer.
        Gradients are not state, so a step that updated nothing is repeated unless a later update
        has used it. A body with no `Stepper.finish` costs two rounds, and every rank must then step
        an optimizer in the same steps.
        """
        total = _checks.whole("the number of steps", total)
        if self._state is not None:
            raise ArgumentError("steps() was called twice in an epoch. Count all steps in one loop")
        histories, checkpoints = Histories(self.job), self._worker.checkpoints
        held = State(self.job, state | ({HISTORIES: histories} if histories.common else {}))
        if held.is_sharded and checkpoints is None:
            raise ArgumentError(
                "the state is sharded, so a worker that goes takes a part with it. Give "
                "run_elastic a `checkpoint` folder"
            )
        every = checkpoints and checkpoints.every
        settings = f"{total} steps, checkpoint_every={every} and the state {sorted(state)}"
        self.job._round(_native.match_rank_zero, self.job._membership, settings)
        self._has_stepper = self.job._steps != self._job_steps  # Making one is a step.
        with reporting.in_phase(Phase.checkpoint):
            is_restored = self._restore(held, histories)
        confirm_collectives(self.job, "restored")
        held.mark()
        self._kept = self.step
        if checkpoints is not None:
            checkpoints.check_loadable(held.snapshot(self.step, held.views()).part)
        self._state, self._worker.held = held, None
        self._worker.used.update(held.modules)
        for optimizer in held.optimizers.values():
            optimizer.register_step_pre_hook(self._before_update)
        self._follow_request()
        return self._iterate(held, total, is_restored=is_restored)

    def share(self, batch: _Batch) -> _Batch:
        """This rank's rows of a batch that is the same on all. There may be none."""
        size, ranks = len(batch), self.world_size
        return batch[size * self.rank // ranks : size * (self.rank + 1) // ranks]

    def commit(self) -> None:
        """Says that the step is applied in full, as the end of the loop's body does.

        Call it if collectives follow the update, such as an evaluation's. A failure in them would
        otherwise cost this worker its state, which might be half updated.
        """
        if self._in_step and self._state is not None:
            self._was_finite = self.job._was_finite if self.job._steps != self._job_steps else None
            self.step += 1
            self._in_step = False
            self._keep(self._state)

    def __repr__(self) -> str:
        return f"<gradcoord.torch.Epoch {self.number}: rank {self.rank} of {self.world_size}>"

    def _keep(self, state: State) -> None:
        state.mark()
        self._kept = self.step
        breaking.note_committed()

    def _begin(self) -> None:
        # Once a layout is declared only steps are boundaries, and no round that restores state.
        self._boundary = self.job.declare([])

    def _restore(self, state: State, histories: Histories) -> bool:
        """Returns whether there was a state to restore."""
        job, worker = self.job, self._worker
        checkpoints = worker.checkpoints
        newest = None if checkpoints is None else checkpoints.open(job)
        has_holders = job.holders and job.progress >= (newest or 0)
        survivors = Survivors(job, worker.held) if has_holders else None
        source: Source
        if survivors is not None and survivors.is_complete:
            source, name = survivors, f"rank {job.holders[0]}"
        elif checkpoints is not None and newest is not None:
            histories.forget()
            source, name = checkpoints.load(job, newest), "a checkpoint"
        else:
            histories.forget()
            self._start_afresh(state, survivors)
            return False
        restore(job, state, source)
        self.step = source.step
        _log.info("%r goes on at step %d, from %s", self, self.step, name)
        return True

    def _start_afresh(self, state: State, survivors: Survivors | None) -> None:
        worker = self._worker
        self.job._check_fresh_start()
        if survivors is not None and survivors.step > 0 and worker.checkpoints is None:
            own = sorted({name for part in survivors.parts.values() for name in part.own})
            self.job.barrier("lost")
            raise Refused(
                f"a worker that went took its own {own} with it, so training cannot go on from "
                f"step {survivors.step}. Give run_elastic a `checkpoint` folder"
            )
        if any(module in worker.used for module in state.modules):
            raise ArgumentError(
                "no worker or checkpoint has the state, so training starts again, but the "
                "model is an earlier epoch's. Build it inside the function given to run_elastic"
            )
        if self.rank == 0 and self.number > 1:
            _log.warning("no worker or checkpoint has the state; training starts at step 0")

    def _iterate(self, state: State, total: int, *, is_restored: bool) -> Iterator[int]:
        job, first = self.job, self.step
        if is_restored:  # What the caller has drawn since, it drew before step 0 the first time.
            generators.put(state.marked_generators)
        state.mark()
        while self.step < total:
            if self.step == first + 1:
                self._check(state)
            if job.ending:
                self._end(state)
            self._save_if_due(state, is_first=self.step == first)
            self._in_step, self._has_updated, self._job_steps = True, False, job._steps
            job._reporter.set_step(self.step + 1)
            reporting.phase(Phase.data)
            try:
                yield self.step
            except GeneratorExit:
                self._note_break(state)
                raise
            reporting.phase(Phase.other)
            if not self._in_step:  # What followed a commit belongs to the step too.
                self._keep(state)
            elif self._only_accumulated(state):
                self.step, self._in_step = self.step + 1, False
            else:
                self.commit()
            if job._steps == self._job_steps and not job.ending:
                # The body made no round that can end an epoch.
                self._boundary.finish_step({}, 0, 0)
        self._save(state, insist=True)

    def _only_accumulated(self, state: State) -> bool:
        """Gradients are not saved, so such a step is repeated until an update has used them."""
        is_applied = self._has_updated or self.job._steps != self._job_steps
        return bool(state.optimizers) and not is_applied and not state.was_written()

    def _note_break(self, state: State) -> None:
        """The lines after the loop may change the model, as for export. An error comes here too."""
        is_sound = self.job._notices.alarm is None and not breaking.is_broken()
        if self._state is not state or self._worker.checkpoints is None or not is_sound:
            return
        is_applied = not self._in_step or self._is_torn()
        with contextlib.suppress(Exception):  # The state is then taken when `train` returns.
            step = self.step + self._in_step if is_applied else self._kept
            snapshot = state.snapshot(step, state.views(marked=not is_applied)).on_host()
            if is_applied:
                drawn = generators.encode(generators.current())
                snapshot.part = snapshot.part._replace(generators=drawn)
            self._at_break = snapshot, state.versions()

    def _check(self, state: State) -> None:
        """After an epoch's first step, when what differs between ranks has begun to."""
        views = state.views()
        self._comparison.check(views)
        if (checkpoints := self._worker.checkpoints) is not None:
            checkpoints.check_loadable(state.snapshot(self.step, views).part)

    def _end(self, state: State) -> NoReturn:
        confirm_collectives(self.job, "ended")  # Stopping the engine would abort what is queued.
        told = self._worker.told_to_leave or self.job.drained
        has_own = any(view.is_own for view in state.views().values())
        leaving, staying, own = self.job.all_reduce([told, not told, has_own], "max", tag="ending")
        # Where one worker is told to leave, the rest may be next. Own state may fit no other size.
        if (leaving or own) and self._worker.checkpoints is not None:
            self._save(state, insist=bool(own) or state.is_sharded or not staying)
        else:
            self._comparison.check(state.views(marked=True))
        raise EpochEnded

    def _finish(self) -> None:
        """After the caller's function has returned, perhaps from inside the loop."""
        if self._is_torn() and (self._at_break is None or self._at_break[0].step > self.step):
            self.commit()
        confirm_collectives(self.job, "finished")
        self._in_step = False
        state, checkpoints = self._state, self._worker.checkpoints
        if state is None or checkpoints is None:
            return
        if self._at_break is None:
            self._save(state, insist=True)
            return
        snapshot, versions = self._at_break
        snapshot.was_finite = self._was_finite
        if not self.job.all_reduce([versions != state.versions()], "max", tag="changed")[0]:
            self._comparison.check(state.views(marked=True))
        with reporting.in_phase(Phase.checkpoint):
            checkpoints.save_now(self.job, snapshot.step, lambda: snapshot, insist=True)

    def _snapshot(self, state: State, *, compare: bool = True) -> Snapshot:
        views = state.views(marked=True)
        if compare:
            self._comparison.check(views)
        snapshot = state.snapshot(self._kept, views)
        snapshot.was_finite = self._was_finite
        return snapshot

    def _save_if_due(self, state: State, *, is_first: bool) -> None:
        checkpoints = self._worker.checkpoints
        # Shards that came from memory would go with the next worker that dies.
        is_urgent = is_first and state.is_sharded
        if checkpoints is not None and checkpoints.is_due(self._kept, is_urgent):
            with reporting.in_phase(Phase.checkpoint):
                checkpoints.save_soon(self.job, self._kept, lambda: self._snapshot(state))

    def _save(self, state: State, *, insist: bool) -> None:
        if (checkpoints := self._worker.checkpoints) is not None:
            with reporting.in_phase(Phase.checkpoint):
                checkpoints.save_now(
                    self.job, self._kept, lambda: self._snapshot(state), insist=insist
                )

    def _follow_request(self) -> None:
        # Not before the state is restored: newcomers may need it from this worker.
        if self._worker.told_to_leave and self._state is not None:
            self.job.request_leave()

    @not_compiled
    def _before_update(self, *_: Any) -> None:  # noqa: ANN401
        """An aborted sum may raise nothing, so a round must come between it and the update."""
        is_first = self._in_step and not self._has_updated
        # A Stepper has made the round already.
        if is_first and self._state and self.job._steps == self._job_steps:
            confirm_collectives(self.job, "update")
        self._has_updated = True

    def _is_torn(self) -> bool:
        """Whether the step in progress may have changed parameters."""
        if not self._in_step or self._state is None:
            return False
        if self._state.optimizers:
            return self._has_updated
        if self.job._steps != self._job_steps or self._state.was_written():
            return True
        # A write to `.data` leaves no trace, and only a Stepper stops one after an aborted sum.
        return not self._has_stepper and any(each.is_silent for each in breaking.cut_short())

    def _hand_over(self) -> None:
        """Leaves the worker with the state between two steps, if it has that whole."""
        self._at_break = None
        if self._state is not None:
            # A step may have been committed while a collective of it was only queued.
            is_spoilt = breaking.spoilt_a_commit()
            if is_spoilt or self._is_torn():
                _log.warning(
                    "step %d failed after its update began, so this worker's state is lost. Call "
                    "epoch.commit() before collectives that follow the update",
                    self.step - is_spoilt,
                )
            else:
                # So that the objects can be freed.
                self._worker.held = self._snapshot(self._state, compare=False).on_host()
        self._state = None
