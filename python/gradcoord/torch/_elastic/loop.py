"""A training loop that goes on, in the same processes, while workers come and go."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

import gradcoord
from gradcoord import ArgumentError, Error, Job, JobFinished, MembershipChanged, StallError, _checks
from gradcoord.torch import _internals
from gradcoord.torch._elastic.engine import EpochEngine
from gradcoord.torch._elastic.epoch import Epoch, EpochEnded, Worker
from gradcoord.torch._ranks.guards import causes, guarded
from gradcoord.torch._ranks.jobs import as_default

_log = logging.getLogger("gradcoord")
_Result = TypeVar("_Result")
# A worker's state is in its memory, so it outwaits a slow replacement of the coordinator.
_TIMEOUT_S = 600.0
# How often in a row a holder may fail to start beside newcomers, and take it for their fault.
_DOUBTS = 3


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
    left on SIGTERM or was a spare when the job finished.

    Args:
        checkpoint: A folder that all workers share. Sharded state needs one.
        checkpoint_every, keep: The steps between checkpoints, and how many to keep.
        backend: For `init_process_group`.
        device_id: This worker's GPU, which becomes the current one. By default the one that was
            set, unless that is the first, or else that of the launcher's local rank.
        connection: For `gradcoord.connect`, such as `address` and `job`.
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
    worker = Worker(None)
    if checkpoint is not None:
        from gradcoord.torch._elastic.checkpoints import Checkpoints  # Slow to import.

        folder = _checks.file_name(checkpoint)
        if not folder or "://" in folder:
            raise _checks.wrong("checkpoint", folder, "a folder on a shared file system")
        worker.checkpoints = Checkpoints(Path(folder).absolute(), every, keep)
    pool = {"min_workers": min_workers, "max_workers": max_workers}
    connection = {"timeout": _TIMEOUT_S, "patient": True} | pool | connection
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
    _doubts: int = 0
    _process: int = dataclasses.field(default_factory=os.getpid)

    def run(self, connection: dict[str, Any]) -> _Result | None:
        job = None
        try:
            with self._handling_sigterm():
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
        except _Left:
            _log.info("this worker has left the job, on SIGTERM")
            if job is not None:
                job.close()
            self._save_held()
        return None

    def _save_held(self) -> None:
        """After a failure no epoch may form in time, and this may be the state's last copy."""
        held, checkpoints = self._worker.held, self._worker.checkpoints
        if held is None or checkpoints is None or self._was_evicted:
            return
        try:
            checkpoints.save_alone(held)
        except ArgumentError as error:
            _log.warning("%s", error)

    def _run_epoch(self, job: Job) -> list[_Result]:
        """The result of `train`, or nothing if the job goes on in another epoch."""
        engine = EpochEngine(job)
        epoch = self._epoch = Epoch(job, self._worker)
        if job.rank not in job.holders:
            self._worker.held = None
        results: list[_Result] = []
        self._was_evicted = False
        try:
            with guarded(job):
                epoch._begin()
                with engine.running(self._backend, self._device_id):
                    result = self._train(epoch)
                    epoch._finish()
                    results.append(result)
        except EpochEnded:
            pass
        except Error as error:
            if not _can_go_on(job, error, self._is_to_blame(job, error)):
                raise
            self._was_evicted = job.rank in error.ranks and not isinstance(error, ArgumentError)
        finally:
            self._epoch = None
            engine.stop(abort=not results)
        if not results:
            if epoch._state is not None:
                self._doubts = 0
            epoch._hand_over()
            result = epoch = None  # type: ignore[assignment]
            engine.release()
        return results

    def _is_to_blame(self, job: Job, error: Error) -> bool:
        """A newcomer with another model makes DDP raise on all, which must not cost the state."""
        # The first failure counts: cleaning up may fail too, on ranks that did not cause it.
        named = [e for e in causes(error, implicit=True) if isinstance(e, Error) and e.ranks]
        ranks = named[-1].ranks if named else []
        if self._worker.held is None or len(job.holders) == job.world_size:
            return job.rank in ranks
        if job.rank not in ranks or not set(job.holders).issuperset(ranks):
            return False
        self._doubts += 1
        return self._doubts > _DOUBTS

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            if self._worker.told_to_leave:
                raise _Left
            yield
        finally:
            self._is_waiting = False

    def _handling_sigterm(self) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, self._on_sigterm)
            undo.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
        return undo

    def _on_sigterm(self, *_: object) -> None:
        if os.getpid() != self._process:  # A forked child has no step to finish.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        self._worker.told_to_leave = True
        if self._is_waiting:
            self._is_waiting = False
            raise _Left
        if self._epoch is not None:
            self._epoch._follow_request()


def _can_go_on(job: Job, error: Error, at_fault: bool) -> bool:
    """Whether this worker should rejoin. One whose own code failed raises, and the rest go on."""
    # The engine may notice a death before the coordinator does. A round shows if all are alive.
    while isinstance(error, ArgumentError):
        try:
            job.barrier("alive")
        except Error as later:
            error = later
        else:
            if at_fault:
                return False
            break
    if not isinstance(error, ArgumentError | MembershipChanged | StallError):
        return False
    if job.rank == min(set(job.ranks) - set(error.ranks), default=job.rank) or at_fault:
        _log.warning("%s", error)
    return True
