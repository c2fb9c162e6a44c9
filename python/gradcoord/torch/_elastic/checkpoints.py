"""An elastic loop's checkpoints, in a folder that every rank sees.

torch writes and reads the contents. The native `CheckpointFolder` has the rules by which they
become a checkpoint, and says where the rounds go.
"""

import contextlib
import os
import pickle
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from gradcoord import ArgumentError, Job, _native
from gradcoord._errors import kind_and_text
from gradcoord.torch._elastic.state import Entry, Snapshot, State

_INDEX = "state.pickle"
_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path, every: int, keep: int) -> None:
        self.folder = folder
        self.every = every
        self._keep = keep
        self._rules = _native.CheckpointFolder(os.fsencode(folder))

    def open(self, job: Job) -> int | None:
        """Clears what earlier epochs left half done, and returns the newest step. All call it."""
        self._rules.release()
        if job.rank == 0:
            self._rules.begin_fence()
        job.barrier("checkpoints")
        newest = -1
        if job.rank == 0:
            self._rules.complete_fence()
            newest = self._rules.newest_step()
        step = int(job.all_reduce([newest], "max", tag="newest checkpoint")[0])
        return None if step < 0 else step

    def save(self, job: Job, state: State, step: int) -> None:
        """Every rank calls it. It returns once the checkpoint is published."""
        attempt = self._rules.claim() if job.rank == 0 else 0
        attempt = int(job.all_reduce([attempt], "max", tag=f"save {step}")[0])
        if not (self.folder / self._rules.claim_name(attempt)).is_dir():
            raise ArgumentError(
                f'the checkpoint folder "{self.folder}" is not the one that rank 0 has. Every '
                "worker needs the same, on a shared file system"
            )
        if job.rank == 0 or state.is_sharded:
            self._write(attempt, state.view(step), alone=not state.is_sharded, index=job.rank == 0)
        job.barrier(f"wrote {step}")
        if job.rank == 0:
            self._rules.publish_step(step, self._keep)
        job.barrier(f"published {step}")

    def save_alone(self, snapshot: Snapshot) -> None:
        """Between epochs, unless there is one as new. Other workers may be doing the same."""
        try:
            if max(self._rules.newest_step(), 0) < snapshot.step:
                self._write(self._rules.claim(), snapshot, alone=True, index=True)
                self._rules.publish_step(snapshot.step, self._keep)
        except ArgumentError:
            if self._rules.newest_step() < snapshot.step:
                raise
        finally:
            self._rules.release()

    def load(self, state: State, step: int) -> Snapshot:
        """Each rank reads its own part, whatever the number of ranks that wrote it."""
        path = self.folder / self._rules.step_name(step)
        with _failing("read", path, ". Remove it to go on from an earlier one"):
            index = pickle.loads((path / _INDEX).read_bytes())
            if index["version"] != _VERSION:
                raise ValueError(f"its version is {index['version']}, and not {_VERSION}")
            tensors = state.blanks([Entry(*entry) for entry in index["entries"]])
            load(tensors, checkpoint_id=path, no_dist=True)
            return Snapshot(step, index["skeleton"], tensors)

    def _write(self, attempt: int, snapshot: Snapshot, *, alone: bool, index: bool) -> None:
        claim = self.folder / self._rules.claim_name(attempt)
        with _failing("write", self.folder / self._rules.step_name(snapshot.step)):
            planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            save(snapshot.tensors, checkpoint_id=claim, planner=planner, no_dist=alone)
            if index:
                entries = [tuple(entry) for entry in snapshot.entries()]
                contents = {"version": _VERSION, "skeleton": snapshot.skeleton, "entries": entries}
                (claim / _INDEX).write_bytes(pickle.dumps(contents))


@contextlib.contextmanager
def _failing(verb: str, path: Path, advice: str = "") -> Iterator[None]:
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
        message = f'cannot {verb} "{path}" ({textwrap.shorten(kind_and_text(cause), 160)}){advice}'
        raise ArgumentError(message) from error
