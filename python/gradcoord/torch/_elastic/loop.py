"""A training loop that goes on, in the same processes, while workers come and go."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
import torch.distributed as dist

import gradcoord
from gradcoord import ArgumentError, Error, Job, JobFinished, _checks, _native
from gradcoord._errors import causes
from gradcoord.torch import _internals
from gradcoord.torch._elastic import sigterm
from gradcoord.torch._elastic.engine import EpochEngine
from gradcoord.torch._elastic.epoch import Epoch, EpochEnded, Worker
from gradcoord.torch._elastic.refusals import Refused
from gradcoord.torch._ranks import reporting
from gradcoord.torch._ranks.guards import guarded
from gradcoord.torch._ranks.jobs import as_default

if TYPE_CHECKING:
    from gradcoord.torch._elastic.checkpoints import Checkpoints
    from gradcoord.torch._elastic.snapshot import Snapshot

_log = logging.getLogger("gradcoord")
_Result = TypeVar("_Result")
# A worker's state is in its memory, so it outwaits a slow replacement of the coordinator.
_TIMEOUT_S = 600.0


def run_elastic(
    train: Callable[[Epoch], _Result],
    *,
    min_workers: int,
    max_workers: int,
    checkpoint: _checks.Path | None = None,
    checkpoint_every: int = 100,
    keep: int = 2,
    backend: str | None = None,
    device_id: torch.device | int | None = None,
    **connection: Any,  # noqa: ANN401
) -> _Result | None:
    """Joins an elastic job, and calls `train` in each of its epochs until that returns.

        def train(epoch):
            model = DistributedDataParallel(Net())
            optimizer = AdamW(model.parameters())
            stepper = Stepper(model)
            for step in epoch.steps(1000, model=model, optimizer=optimizer):
                ...

    Each call has a new default process group. Returns what `train` did, or None if this worker
    was a spare when the job finished, or left on SIGTERM. In the last case `was_preempted()` is
    true, the program's own handler has run, and an exit status of 0 becomes 143.

    An exception in `train` is raised here as the cause of an ArgumentError, and is a death to the
    others. So is a newcomer's error if its settings or model differ from rank 0's. A worker that
    comes after the job has finished goes on from the checkpoint, or with none trains nothing.
    Whatever outlives `train` keeps the old process group's sockets open.

    Gloo can lose a send to a peer that has just gone, and nothing can interrupt that wait. After 2
    s such a worker exits with status 75. For NCCL this sets TORCH_NCCL_ASYNC_ERROR_HANDLING=0, and
    TORCH_NCCL_USE_COMM_NONBLOCKING=1 unless that is set. Ranks find each other through the epoch's
    keys, so none hosts a TCPStore.

    A thread writes each checkpoint, and rank 0's renames it into place once all parts are on the
    disk. The highest step counts, so a frozen worker that wakes cannot replace a newer one. One
    that falls due during a write is put off, and one whose epoch fails is given up. A save that the
    job's end depends on is tried for `timeout`. The state at a `break` is written when `train`
    returns. If the last step or a tensor is not finite, the checkpoint holds a file named
    `doubtful`, displaces no sound one, and loads with a warning. A folder that cannot be written,
    or that another live run has, is an error before the first step.

    Args:
        train: Builds the model and trains it. It is given the `Epoch`.
        min_workers: With fewer workers, the job waits.
        max_workers: Workers beyond this number wait as spares.
        checkpoint: A folder that all workers share. Sharded state needs one.
        checkpoint_every: The steps between checkpoints.
        keep: How many of them to keep.
        backend: For `init_process_group`.
        device_id: This worker's GPU, which becomes the current one. By default it is the
            current GPU if you have set one other than 0, and otherwise that of the launcher's
            local rank.
        connection: For `gradcoord.connect`, such as `address`, `job` and `multiple_of`. Here it is
            `patient` by default, with a `timeout` of 600.
    """
    if not callable(train):
        raise _checks.wrong("`train`", train, "a function of the epoch")
    _internals.check()
    if dist.is_initialized():
        raise ArgumentError(
            "run_elastic makes the default process group in each epoch. Do not call "
            "init_process_group before it"
        )
    every, keep = _positive("checkpoint_every", checkpoint_every), _positive("keep", keep)
    pool = {"min_workers": min_workers, "max_workers": max_workers}
    defaults = {"timeout": _TIMEOUT_S, "patient": True, "resumable": checkpoint is not None}
    connection = defaults | pool | connection
    worker = Worker(None)
    if checkpoint is not None:
        from gradcoord.torch._elastic.checkpoints import Checkpoints  # Slow to import.

        folder = _checks.file_name(checkpoint)
        if not folder or "://" in folder:
            raise _checks.wrong("checkpoint", folder, "a folder on a shared file system")
        patience = _checks.milliseconds("timeout", connection["timeout"] or _TIMEOUT_S)
        worker.checkpoints = Checkpoints(Path(folder).absolute(), every, keep, patience)
    return _Loop(train, worker, backend, device_id).run(connection)


def _positive(name: str, value: int) -> int:
    if (number := _checks.whole(name, value)) < 1:
        raise _checks.wrong(name, value, "at least 1")
    return number


class _Left(BaseException):
    """Ends a wait for an epoch."""


@dataclasses.dataclass
class _Loop(Generic[_Result]):
    _train: Callable[[Epoch], _Result]
    _worker: Worker
    _backend: str | None
    _device_id: torch.device | int | None
    _epoch: Epoch | None = None
    _is_waiting: bool = False
    _was_evicted: bool = False
    _survival: _native.Survival = dataclasses.field(default_factory=_native.Survival)

    def run(self, connection: dict[str, Any]) -> _Result | None:
        sigterm.note_outcome(preempted=False)
        with sigterm.deferring(self._on_sigterm), contextlib.ExitStack() as undo:
            if self._worker.checkpoints is not None:
                undo.callback(self._worker.checkpoints.close)
            try:
                with self._waiting():
                    job = gradcoord.connect(**connection)
                with job, as_default(job):
                    while not (results := self._run_epoch(job)):
                        held = self._worker.held
                        with self._waiting():
                            job.rejoin(None if held is None else held.step)
                    return results[0]
            except JobFinished as finished:
                _log.info("%s", finished)
            except Refused as refusal:
                raise ArgumentError(str(refusal)) from None
            except _Left:
                self._leave()
        return None

    def _leave(self) -> None:
        """After a failure no epoch may form in time, and this may be the state's last copy."""
        sigterm.note_outcome(preempted=True)
        held, checkpoints = self._worker.held, self._worker.checkpoints
        where = "" if held is None else f", after {held.step} steps"
        saved = "There is no checkpoint folder, so only workers that stay have the state"
        if checkpoints is not None:
            try:
                if held is not None and not self._was_evicted:
                    checkpoints.save_alone(held)
                saved = f"The newest checkpoint has {checkpoints.newest()} steps"
            except ArgumentError as error:
                saved = str(error)
        _log.warning("this worker left on SIGTERM%s; training has not finished. %s", where, saved)

    def _run_epoch(self, job: Job) -> list[_Result]:
        """The result of `train`, or nothing if the job goes on in another epoch."""
        engine = EpochEngine(job)
        epoch = self._epoch = Epoch(job, self._worker)
        if job.rank not in job.holders:
            self._worker.held = None
        results: list[_Result] = []
        self._was_evicted = may_save = False
        try:
            with guarded(job):
                epoch._begin()
                with engine.running(self._backend, self._device_id):
                    reporting.attach(job)
                    result = self._train(epoch)
                    epoch._finish()
                    results.append(result)
        except EpochEnded:
            pass
        except Error as error:
            may_save = self._outlive(job, error)
            self._was_evicted = job.rank in error.ranks and not isinstance(error, ArgumentError)
        finally:
            self._epoch = None
            engine.stop(abort=not results)
        if not results:
            if had_state := epoch._state is not None:
                self._survival.note_restored()
            epoch._hand_over()
            result = epoch = None  # type: ignore[assignment]
            engine.release()
            if (checkpoints := self._worker.checkpoints) is not None:
                if may_save:
                    self._save_together(job, checkpoints, self._worker.held if had_state else None)
                checkpoints.cancel()
        return results

    def _outlive(self, job: Job, failure: Error) -> bool:
        """Raises `failure` unless this worker goes on. One whose own code failed does not.

        Returns whether all are alive and one has SIGTERM, which often ends a loader's processes.
        """
        named = [e for e in causes(failure, implicit=True) if isinstance(e, Error) and e.ranks]
        verdict = self._survival.judge(
            job._membership,
            type(failure).__name__,
            failure.ranks,
            named[-1].ranks if named else [],
            self._worker.held is not None,
            lambda: self._worker.told_to_leave,
        )
        cause = failure
        if verdict.cause is not None:
            job._notices.round_failed(cause := verdict.cause.exception())
        if not verdict.goes_on:
            raise failure
        if verdict.reports:
            _log.warning("%s", cause)
        return verdict.someone_leaves

    def _save_together(self, job: Job, checkpoints: Checkpoints, held: Snapshot | None) -> None:
        """Rounds and files need no engine, so shards and a rank's own state can still be saved."""
        with contextlib.suppress(Error):
            step = -1 if held is None else held.step
            highest, lowest = job.all_reduce([step, -step], "max", tag="held")
            if held is not None and highest == -lowest:
                checkpoints.save_now(job, step, lambda: held, insist=False)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            if self._worker.told_to_leave:
                raise _Left
            yield
        finally:
            self._is_waiting = False

    def _on_sigterm(self) -> None:
        self._worker.told_to_leave = True
        if self._is_waiting:
            self._is_waiting = False
            raise _Left
        if self._epoch is not None:
            self._epoch._follow_request()
