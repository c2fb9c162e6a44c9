"""A checkpoint on its way to the disk, behind the training."""

from __future__ import annotations

import heapq
import logging
import math
import os
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gradcoord import ArgumentError, _native
from gradcoord._errors import describe
from gradcoord.torch._elastic import files
from gradcoord.torch._elastic.snapshot import Snapshot

_log = logging.getLogger("gradcoord")
_POLL_S = 0.005


class _GivenUp(Exception):
    pass


class Draft:
    """Copies this rank's share of a state, and writes it on a thread that makes no round.

    The first of `ranks` also waits for the others' files, and publishes.
    """

    def __init__(
        self,
        path: Path,
        snapshot: Snapshot,
        ranks: Sequence[int],
        keep: int,
        earlier: Draft | None,
    ) -> None:
        self.step = snapshot.step
        self.problem: str | None = None
        self.is_published = False
        self.written = threading.Event()
        """Set when this rank's own files are on the disk, or have failed."""
        self._path, self._ranks, self._keep, self._earlier = path, ranks, keep, earlier
        self._world_size, self._was_finite = snapshot.world_size, snapshot.was_finite
        self._is_cancelled = False
        self._deadline = math.inf  # For the others' files.
        part, share = snapshot.part, _share(snapshot, ranks)
        self._publishes = part.rank == ranks[0]
        skeletons = {n: s for n, s in part.skeletons.items() if self._publishes or n in part.own}
        self._part = part._replace(skeletons=skeletons, pieces=[part.pieces[i] for i in share])
        self.nbytes = sum(piece.nbytes for piece in self._part.pieces)
        # Fresh memory would cost more in page faults than the copy does.
        spare = earlier._take_copies() if earlier is not None else {}
        self._copies = {
            part.pieces[i].name: _copy(snapshot.blocks[i], spare.get(part.pieces[i].name))
            for i in share
        }
        self._thread = threading.Thread(target=self._run, name="gradcoord-checkpoint")
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    def cancel(self) -> None:
        self._is_cancelled = True

    def wait(self, patience: float) -> None:
        """For the end, but only so long for other ranks once this one has written."""
        self.written.wait()
        self._deadline = time.monotonic() + patience
        self._thread.join()

    def _take_copies(self) -> dict[str, Tensor]:
        copies: dict[str, Tensor] = {}
        if self.written.is_set():
            copies, self._copies = self._copies, copies
        return copies

    def _run(self) -> None:
        folder = self._path.parents[1]
        try:
            try:
                files.write_part(self._path, self._part, [*self._copies.values()], self._go_on)
            except Exception as error:
                self._fail(error, folder)
                return
            finally:
                self.written.set()
            if self._publishes:
                self._publish(folder)
        except Exception as error:
            self._fail(error, folder)
        finally:
            self._earlier = None
            if self._publishes:
                shutil.rmtree(self._path, ignore_errors=True)

    def _publish(self, folder: Path) -> None:
        pause = _POLL_S
        while not files.has_parts(self._path, len(self._ranks)):
            self._go_on()
            if time.monotonic() > self._deadline:
                raise ArgumentError("the other ranks' files did not come")
            time.sleep(pause := min(pause * 1.2, 0.2))
        is_finite, has_nan = files.write_index(self._path, self._ranks, self._world_size)
        if self._earlier is not None:
            self._earlier._thread.join()
        rules = _native.CheckpointFolder(os.fsencode(folder))
        draft = os.fsencode(self._path)
        # NaN elsewhere, as in batch statistics, casts the same doubt as in the last step.
        was_finite = False if has_nan and is_finite else self._was_finite
        if not rules.publish_step(draft, self.step, self._keep, is_finite, was_finite):
            _log.warning(
                "training has diverged: after step %d the parameters are not finite. They are "
                'not saved, and "%s" keeps the last good checkpoint',
                *(self.step, folder),
            )
        self.is_published = True

    def _go_on(self) -> None:
        if self._is_cancelled:
            raise _GivenUp

    def _fail(self, error: Exception, folder: Path) -> None:
        if not self._is_cancelled:
            name = _native.CheckpointFolder.step_name(self.step)
            self.problem = f'cannot write "{folder / name}" ({describe(error)})'
            _log.warning("%s. The state is still in memory", self.problem)


def _share(snapshot: Snapshot, ranks: Sequence[int]) -> list[int]:
    """The pieces that this rank writes. Those that all have whole are dealt out by size."""
    pieces, rank = snapshot.part.pieces, snapshot.part.rank
    loads, share = [(0, each) for each in ranks], []
    for index in sorted(range(len(pieces)), key=lambda i: (-pieces[i].nbytes, pieces[i].name)):
        piece = pieces[index]
        if piece.kind == "common" and piece.placements is None:
            load, writer = loads[0]
            heapq.heapreplace(loads, (load + piece.nbytes, writer))
            is_mine = writer == rank
        else:
            is_mine = piece.kind != "common" or not piece.is_spare or len(ranks) == 1
        if is_mine:
            share.append(index)
    return share


def _copy(block: Tensor, spare: Tensor | None) -> Tensor:
    if spare is None or (spare.shape, spare.dtype) != (block.shape, block.dtype):
        spare = torch.empty(block.shape, dtype=block.dtype, device="cpu")
    return spare.copy_(block)
