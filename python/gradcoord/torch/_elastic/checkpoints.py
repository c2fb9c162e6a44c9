"""An elastic loop's checkpoints. The native `Saver` times them, and makes their rounds."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from gradcoord import Job, _native
from gradcoord.torch._elastic.drafts import Draft
from gradcoord.torch._elastic.files import Checkpoint, check_loadable
from gradcoord.torch._elastic.snapshot import Snapshot, is_complete

_log = logging.getLogger("gradcoord")


class Checkpoints:
    """A process's use of the folder. Every rank makes the calls that take a job."""

    def __init__(self, folder: Path, every: int, keep: int, patience_ms: int) -> None:
        self.folder = folder
        self.every = every
        self._saver = _native.Saver(folder, every, keep, patience_ms, _log.warning)
        self._last: Draft | None = None  # The next one uses its memory again.
        self.is_due = self._saver.is_due
        self.close = self._saver.close

    check_loadable = staticmethod(check_loadable)

    def open(self, job: Job) -> int | None:
        """Takes the folder from earlier epochs, and returns its newest step."""
        return job._round(self._saver.open, job._membership)

    def load(self, job: Job, step: int) -> Checkpoint:
        path = self.folder / self._saver.step_name(step)
        if job.rank == 0 and self._saver.is_doubtful(step):
            _log.warning(
                'training had NaN or infinity at "%s". To go further back, remove it', path
            )
        return Checkpoint(job, path, step)

    def save_soon(self, job: Job, step: int, take: Callable[[], Snapshot]) -> None:
        """Waits only for a copy in memory. It stays due if the disk is too far behind."""
        if job._round(self._saver.has_room, job._membership, step):
            begin = functools.partial(self._begin, take(), job.ranks)
            job._round(self._saver.save_soon, job._membership, step, begin)

    def save_now(self, job: Job, step: int, take: Callable[[], Snapshot], *, insist: bool) -> None:
        """Returns when it is published. With `insist`, waits out a disk that fails for a while."""
        if not job._round(self._saver.settle, job._membership, step):
            begin = functools.partial(self._begin, take(), job.ranks)
            job._round(self._saver.save_now, job._membership, step, insist, begin)

    def save_alone(self, snapshot: Snapshot) -> None:
        if is_complete([snapshot.part], snapshot.world_size):
            begin = functools.partial(self._begin, snapshot, [snapshot.part.rank])
            self._saver.save_alone(snapshot.step, begin)

    def newest(self) -> int:
        return max(self._saver.newest_step(), 0)

    def cancel(self) -> None:
        """Gives up what is being written, without waiting."""
        self._saver.cancel()
        self._last = None

    def _begin(self, snapshot: Snapshot, ranks: Sequence[int], native: _native.Draft) -> int:
        self._last = Draft(native, snapshot, ranks, self._last)
        return self._last.nbytes
