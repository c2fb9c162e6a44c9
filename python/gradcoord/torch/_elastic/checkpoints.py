"""An elastic loop's checkpoints, in a folder that every rank sees.

A checkpoint is written under a name of its own, and gets its step's name by one rename, after a
round has shown that every rank's part is there. Nothing is ever written over.
"""

import contextlib
import os
import pickle
import re
import secrets
import shutil
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from gradcoord import ArgumentError, Job
from gradcoord._errors import kind_and_text
from gradcoord.torch._elastic.state import Entry, Snapshot, State

_PUBLISHED = re.compile(r"step-([0-9]{9,})")
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{16}")
_INDEX = "state.pickle"
_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path, every: int, keep: int) -> None:
        self.folder = folder
        self.every = every
        self._keep = keep
        with self._failing("use", folder):
            folder.mkdir(parents=True, exist_ok=True)

    def open(self, job: Job) -> int | None:
        """Clears what earlier epochs left half done, and returns the newest step. All call it."""
        newest = -1
        if job.rank == 0:
            # Listed before the round: if that succeeds, none of them is a later epoch's.
            with self._failing("use", self.folder):
                left = [path for path in self.folder.iterdir() if _PARTIAL.fullmatch(path.name)]
            job.barrier("checkpoints")
            for path in left:
                self._remove(path)
            newest = max(self._steps(), default=-1)
        else:
            job.barrier("checkpoints")
        step = int(job.all_reduce([newest], "max", tag="newest checkpoint")[0])
        return None if step < 0 else step

    def save(self, job: Job, state: State, step: int) -> None:
        """Every rank calls it. It returns once the checkpoint is published."""
        number = 0
        if job.rank == 0:
            number = secrets.randbits(52)
            with self._failing("write", self._path(step)):
                self._partial(number).mkdir()
        partial = self._partial(int(job.all_reduce([number], "max", tag=f"save {step}")[0]))
        if not partial.is_dir():
            raise ArgumentError(
                f'the checkpoint folder "{self.folder}" is not the one that rank 0 has. Every '
                "worker needs the same, on a shared file system"
            )
        if job.rank == 0 or state.is_sharded:
            snapshot = state.view(step)
            with self._failing("write", self._path(step)):
                planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
                alone = not state.is_sharded
                save(snapshot.tensors, checkpoint_id=partial, planner=planner, no_dist=alone)
                if job.rank == 0:
                    _write_index(partial, snapshot)
        job.barrier(f"wrote {step}")
        if job.rank == 0:
            with self._failing("publish", self._path(step)):
                self._publish(partial, step)
        job.barrier(f"published {step}")

    def save_alone(self, snapshot: Snapshot) -> None:
        """Between epochs, unless there is one as new. Other workers may be doing the same."""
        step, partial = snapshot.step, self._partial(secrets.randbits(64))
        with self._failing("write", self._path(step)):
            try:
                if max(self._steps(), default=0) < step:
                    save(snapshot.tensors, checkpoint_id=partial, no_dist=True)
                    _write_index(partial, snapshot)
                    self._publish(partial, step)
            except OSError:
                if max(self._steps(), default=0) < step:
                    raise
            finally:
                self._remove(partial)

    def load(self, state: State, step: int) -> Snapshot:
        """Each rank reads its own part, whatever the number of ranks that wrote it."""
        path = self._path(step)
        with self._failing("read", path, ". Remove it to go on from an earlier one"):
            index = pickle.loads((path / _INDEX).read_bytes())
            if index["version"] != _VERSION:
                raise ValueError(f"its version is {index['version']}, and not {_VERSION}")
            tensors = state.blanks([Entry(*entry) for entry in index["entries"]])
            load(tensors, checkpoint_id=path, no_dist=True)
            return Snapshot(step, index["skeleton"], tensors)

    def _publish(self, partial: Path, step: int) -> None:
        if any(other >= step for other in self._steps()):
            return self._remove(partial)
        partial.rename(self._path(step))  # It cannot replace a folder that has files.
        _sync(self.folder)
        for old in sorted(self._steps())[: -self._keep]:
            self._remove(self._path(old))

    def _remove(self, path: Path) -> None:
        # By another name, so that half of it is never taken for a checkpoint, or published.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path.rename(self._partial(secrets.randbits(64))), ignore_errors=True)

    def _steps(self) -> list[int]:
        matches = map(_PUBLISHED.fullmatch, os.listdir(self.folder))
        return [int(match[1]) for match in matches if match]

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"

    def _partial(self, number: int) -> Path:
        return self.folder / f".partial-{number:016x}"

    @contextlib.contextmanager
    def _failing(self, verb: str, path: Path, advice: str = "") -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")  # By no_dist.
                yield
        except (Exception, CheckpointException) as error:
            cause: BaseException = error
            if isinstance(error, CheckpointException):
                cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):
                raise cause from None
            message = (
                f'cannot {verb} "{path}" ({textwrap.shorten(kind_and_text(cause), 160)}){advice}'
            )
            raise ArgumentError(message) from error


def _write_index(folder: Path, snapshot: Snapshot) -> None:
    entries = [tuple(entry) for entry in snapshot.entries()]
    index = {"version": _VERSION, "skeleton": snapshot.skeleton, "entries": entries}
    (folder / _INDEX).write_bytes(pickle.dumps(index))
    _sync(folder / _INDEX)
    _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
