"""When an elastic loop's checkpoints are written, and the rounds that go with that.

The native `CheckpointFolder` has the rules by which files become a checkpoint.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from gradcoord import ArgumentError, Job, _native
from gradcoord.torch._elastic.drafts import Draft
from gradcoord.torch._elastic.files import Checkpoint, check_loadable
from gradcoord.torch._elastic.refusals import Refused, refuse_together
from gradcoord.torch._elastic.snapshot import Snapshot, is_complete

_log = logging.getLogger("gradcoord")
# While the disk is behind, further copies of a small state queue. Other saves are put off.
_QUEUED_DRAFTS, _QUEUED_BYTES = 8, 32 << 20
_RETRY_S = 0.5
# For other ranks' files to show: once a round has said that they are written, and at an exit.
_VISIBLE_S, _PARTING_S = 60.0, 2.0


class Checkpoints:
    """A process's use of the folder. Every rank makes the calls that take a job."""

    def __init__(self, folder: Path, every: int, keep: int, patience: float) -> None:
        self.folder = folder
        self.every = every
        self._keep = keep
        self._patience = patience
        self._rules = _native.CheckpointFolder(os.fsencode(folder))
        self._rules.make()
        self._claimant: _native.Claimant | None = None  # This process's.
        self._claim: Path | None = None  # Rank 0's, in which all write.
        self._drafts: list[Draft] = []
        self._count = 0  # Of the epoch's drafts.
        self._saved = 0  # Rank 0 knows it.

    check_loadable = staticmethod(check_loadable)

    def open(self, job: Job) -> int | None:
        """Takes the folder from earlier epochs, and returns its newest step."""
        self._drafts, self._count = [], 0
        problem = self._take(job)
        if not job.holders:
            refuse_together(job, "checkpoints", problem)
        newest = self._rules.newest_step() if job.rank == 0 else -1
        step = int(job.all_reduce([newest], "max", tag="newest checkpoint")[0])
        self._saved = max(step, 0)
        return None if step < 0 else step

    def load(self, job: Job, step: int) -> Checkpoint:
        path = self.folder / self._rules.step_name(step)
        if job.rank == 0 and (path / "doubtful").exists():
            _log.warning(
                'training had NaN or infinity at "%s". To go further back, remove it', path
            )
        return Checkpoint(job, path, step)

    def save_soon(self, job: Job, step: int, take: Callable[[], Snapshot]) -> bool:
        """Waits only for a copy in memory. Returns False if the disk is too far behind."""
        queued = [draft for draft in self._drafts if not draft.is_over]
        is_full = len(queued) >= _QUEUED_DRAFTS or sum(d.nbytes for d in queued) > _QUEUED_BYTES
        has_failed = any(draft.problem for draft in self._drafts)
        flags = job.all_reduce([is_full, has_failed], "max", tag=f"save {step}")
        if flags[1]:
            self.cancel()
        elif flags[0]:
            return False
        self._start(job, take())
        return True

    def save_now(self, job: Job, step: int, take: Callable[[], Snapshot], *, insist: bool) -> None:
        """Returns when it is published. With `insist`, waits out a disk that fails for a while."""
        deadline = time.monotonic() + self._patience
        if self._settle(job, step):
            return
        snapshot = take()
        while True:
            self._start(job, snapshot)
            mine = next((draft for draft in self._drafts if draft.step == step), None)
            if self._settle(job, step) or not insist:
                return
            if job.all_reduce([time.monotonic() > deadline], "max", tag="retry")[0]:
                refuse_together(job, "unsaved", mine.problem if mine else None)
                raise Refused(f'cannot write to "{self.folder}", so step {step} is not saved')
            time.sleep(_RETRY_S)

    def save_alone(self, snapshot: Snapshot) -> None:
        """Between epochs, unless there is one as new. Other workers may be doing the same."""
        if self._claimant is None or not is_complete([snapshot.part], snapshot.world_size):
            return
        if max(self._rules.newest_step(), 0) < snapshot.step:
            self._rules.claim(self._claimant)
            path = self.folder / self._claimant.name() / "alone"
            Draft(path, snapshot, [snapshot.part.rank], self._keep, None).wait(0)

    def newest(self) -> int:
        return max(self._rules.newest_step(), 0)

    def cancel(self) -> None:
        """Gives up what is being written, without waiting."""
        for draft in self._drafts:
            draft.cancel()
        self._drafts = []

    def close(self) -> None:
        """Lets what is being written finish, and frees the folder."""
        for draft in self._drafts:
            draft.wait(_PARTING_S)
        self._rules.release()

    def _take(self, job: Job) -> str | None:
        """Each rank has a claim, so that the folder is the job's while any of them lives."""
        problem = None

        def attempt(*calls: Callable[[], object]) -> None:
            nonlocal problem
            try:
                for call in () if problem else calls:
                    call()
            except (ArgumentError, OSError) as error:
                problem = (
                    f'cannot write to "{self.folder}": {error}'
                    if isinstance(error, OSError)
                    else str(error)
                )

        def claimant(number: int) -> _native.Claimant:
            return _native.Claimant(job._membership, job.name, job.address, number)

        rules, number = self._rules, _native.Claimant.new_attempt()
        mine = self._claimant = claimant(number)
        claim = (lambda: rules.claim(mine), lambda: _try_writing(self.folder / mine.name()))
        if job.rank == 0:
            attempt(*claim, lambda: rules.begin_fence(mine))
        job.barrier("fence")
        if job.rank == 0:
            attempt(rules.complete_fence)
        first = job.all_reduce(
            [number if job.rank == 0 and not problem else -1], "max", tag="claim"
        )
        self._claim = None if first[0] < 0 else self.folder / claimant(int(first[0])).name()
        if job.rank != 0 and self._claim is not None:
            if not self._claim.is_dir():
                raise ArgumentError(
                    f'the checkpoint folder "{self.folder}" is not the one that rank 0 has. Every '
                    "worker needs the same, on a shared file system"
                )
            attempt(*claim)
        if problem and job.holders:
            _log.warning("%s. The state is still in memory", problem)
        return problem

    def _start(self, job: Job, snapshot: Snapshot) -> None:
        if self._claim is None and (problem := self._take(job)) and not job.holders:
            _log.warning("%s", problem)
        if self._claim is None:
            return
        self._count += 1
        earlier = self._drafts[-1] if self._drafts else None
        draft = Draft(self._claim / str(self._count), snapshot, job.ranks, self._keep, earlier)
        # One that failed stays until a round has told the others.
        self._note_published()
        self._drafts = [each for each in self._drafts if not each.is_over or each.problem] + [draft]

    def _settle(self, job: Job, step: int) -> bool:
        """Sees the drafts to their end, and returns whether `step` is saved."""
        for draft in self._drafts:
            draft.written.wait()
        if job.all_reduce([any(d.problem for d in self._drafts)], "max", tag=f"wrote {step}")[0]:
            self.cancel()
        for draft in self._drafts:
            draft.wait(_VISIBLE_S)
        self._note_published()
        self._drafts = [draft for draft in self._drafts[-1:] if not draft.problem]
        return job.all_reduce([self._saved], "max", tag="published")[0] >= step

    def _note_published(self) -> None:
        self._saved = max([self._saved, *(d.step for d in self._drafts if d.is_published)])


def _try_writing(claim: Path) -> None:
    """A full disk may still take a folder."""
    (claim / "trial").write_bytes(bytes(4096))
    (claim / "trial").unlink()
