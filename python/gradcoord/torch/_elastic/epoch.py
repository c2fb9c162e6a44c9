"""One epoch of an elastic loop, as the caller's function sees it."""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, TypeVar

from torch import nn

from gradcoord import ArgumentError, Job, _checks
from gradcoord.torch._elastic.state import Snapshot, State, Stateful, broadcast
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._ranks import breaking
from gradcoord.torch._ranks.guards import confirm_collectives

if TYPE_CHECKING:
    from gradcoord.torch._elastic.checkpoints import Checkpoints

_log = logging.getLogger("gradcoord")
_SETTINGS_KEY = "elastic/settings"  # The caller has keys in the same store.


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
        self.number = job.epoch
        self.rank = job.rank
        self.world_size = job.world_size
        self.step = 0
        """The steps that the state has had, once `steps` has restored it."""
        self._worker = worker
        self._state: State | None = None
        self._saved = 0
        self._in_step = False
        self._has_updated = False
        self._job_steps = job._steps
        self._has_stepper = False

    def steps(self, total: int, /, **state: Stateful) -> Iterator[int]:
        """Restores `state`, and yields the numbers of the steps that are left, from 0 to `total`.

        `state` is all that training changes: models, optimizers, schedulers, and anything else
        with `state_dict` and `load_state_dict`. Ranks hold the same, or split it as DTensors.
        """
        total = _checks.whole("the number of steps", total)
        if self._state is not None:
            raise ArgumentError("steps() was called twice in an epoch. Count all steps in one loop")
        held, checkpoints = State(state), self._worker.checkpoints
        if held.is_sharded and checkpoints is None:
            raise ArgumentError(
                "the state is sharded, so a worker that goes takes a part with it. Give "
                "run_elastic a `checkpoint` folder"
            )
        every = checkpoints and checkpoints.every
        self._agree(f"{total} steps, checkpoint_every={every} and the state {sorted(state)}")
        self._has_stepper = self.job._steps != self._job_steps  # Making one is a step.
        self._restore(held)
        confirm_collectives(self.job, "restored")
        held.mark()
        self._state, self._worker.held = held, None
        self._worker.used.update(held.modules)
        for optimizer in held.optimizers.values():
            optimizer.register_step_pre_hook(self._before_update)
        self._follow_request()
        return self._iterate(total)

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
            self._state.mark()
            self.step += 1
            self._in_step = False
            breaking.note_committed()

    def __repr__(self) -> str:
        return f"<gradcoord.torch.Epoch {self.number}: rank {self.rank} of {self.world_size}>"

    def _begin(self) -> None:
        # Once a layout is declared only steps are boundaries, and no round that restores state.
        self._boundary = self.job.declare([])

    def _agree(self, settings: str) -> None:
        """Rank 0 has been here longest, so a newcomer that differs from it goes alone."""
        if self.rank == 0:
            self.job.set_key(_SETTINGS_KEY, settings)
        self.job.barrier("steps")
        if (wanted := self.job.get_key(_SETTINGS_KEY).decode()) != settings:
            raise ArgumentError(f"this worker has {settings}, but rank 0 has {wanted}")
        self.job.barrier("settings")

    def _restore(self, state: State) -> None:
        job, worker = self.job, self._worker
        holders, checkpoints = job.holders, worker.checkpoints
        newest = None if checkpoints is None else checkpoints.open(job)
        self._saved = newest or 0
        if holders and job.progress >= self._saved:
            snapshot = worker.held if self.rank in holders else None
            if snapshot is None or len(holders) < self.world_size:
                snapshot = broadcast(snapshot, holders[0])
            source = f"rank {holders[0]}"
        elif checkpoints is not None and newest is not None:
            snapshot, source = checkpoints.load(state, newest), "a checkpoint"
        else:
            if any(module in worker.used for module in state.modules):
                raise ArgumentError(
                    "no worker or checkpoint has the state, so training starts again, but the "
                    "model is an earlier epoch's. Build it inside the function given to run_elastic"
                )
            if self.rank == 0 and self.number > 1:
                _log.warning("no worker or checkpoint has the state; training starts at step 0")
            return
        state.load(snapshot)
        self.step = snapshot.step
        _log.info("%r goes on at step %d, from %s", self, self.step, source)

    def _iterate(self, total: int) -> Iterator[int]:
        job, checkpoints = self.job, self._worker.checkpoints
        while self.step < total:
            if job.ending:
                self._end()
            if checkpoints is not None and self.step % checkpoints.every == 0:
                self._save()
            self._in_step, self._has_updated, self._job_steps = True, False, job._steps
            yield self.step
            self.commit()
            if job._steps == self._job_steps and not job.ending:
                # The body made no round that can end an epoch.
                self._boundary.finish_step({}, 0, 0)
        self._save()

    def _end(self) -> NoReturn:
        confirm_collectives(self.job, "ended")  # Stopping the engine would abort what is queued.
        (leaving,) = self.job.all_reduce([self._worker.told_to_leave], "max", tag="ending")
        # Where one worker is told to leave, the rest may be next.
        if leaving or (self._state is not None and self._state.is_sharded):
            self._save()
        raise EpochEnded

    def _finish(self) -> None:
        """After the caller's function has returned, perhaps from inside the loop."""
        if self._is_torn():
            self.commit()
        confirm_collectives(self.job, "finished")
        self._in_step = False

    def _save(self) -> None:
        checkpoints = self._worker.checkpoints
        if checkpoints is not None and self._state is not None and self.step > self._saved:
            checkpoints.save(self.job, self._state, self.step)
            self._saved = self.step

    def _follow_request(self) -> None:
        # Not before the state is restored: newcomers may need it from this worker.
        if self._worker.told_to_leave and self._state is not None:
            self.job.request_leave()

    @not_compiled
    def _before_update(self, *_: Any) -> None:  # noqa: ANN401
        """An aborted sum may raise nothing, so a round must come between it and the update."""
        state = self._state
        is_first = self._in_step and not self._has_updated
        # Sharded state never outlives a failure, and a Stepper has made the round already.
        if is_first and state and not state.is_sharded and self.job._steps == self._job_steps:
            confirm_collectives(self.job, "update")
        self._has_updated = True

    def _is_torn(self) -> bool:
        """Whether the step in progress may have changed parameters."""
        if not self._in_step or self._state is None:
            return False
        if self._state.optimizers:
            return self._has_updated
        if self.job._steps != self._job_steps or self._state.was_updated_by_hand():
            return True
        # A write to `.data` leaves no trace, and only a Stepper stops one after an aborted sum.
        return not self._has_stepper and any(each.is_silent for each in breaking.cut_short())

    def _hand_over(self) -> None:
        """Leaves the worker with the state between two steps, if it has that whole."""
        if self._state is not None and not self._state.is_sharded:
            # A step may have been committed while a collective of it was only queued.
            is_spoilt = breaking.spoilt_a_commit()
            if is_spoilt or self._is_torn():
                _log.warning(
                    "step %d failed after its update began, so this worker's state is lost. Call "
                    "epoch.commit() before collectives that follow the update",
                    self.step - is_spoilt,
                )
            else:
                self._worker.held = self._state.as_marked(self.step)
        self._state = None
