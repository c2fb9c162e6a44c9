"""A checkpoint on its way to the disk, behind the training."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import mmap
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcoord import _checks, _native
from gradcoord._errors import describe
from gradcoord.torch._elastic import files
from gradcoord.torch._elastic.snapshot import Snapshot

_log = logging.getLogger("gradcoord")
_ALIGNMENT = 64


class _GivenUp(Exception):
    pass


class Draft:
    """Copies this rank's share of a state, and writes it on a thread that makes no round."""

    def __init__(
        self, native: _native.Draft, snapshot: Snapshot, ranks: Sequence[int], earlier: Draft | None
    ) -> None:
        self._native, self._ranks = native, ranks
        self._world_size, self._was_finite = snapshot.world_size, snapshot.was_finite
        part, share = snapshot.part, _share(snapshot, ranks)
        is_first = part.rank == ranks[0]
        skeletons = {n: s for n, s in part.skeletons.items() if is_first or n in part.own}
        self._part = part._replace(skeletons=skeletons, pieces=[part.pieces[i] for i in share])
        self.nbytes = sum(piece.nbytes for piece in self._part.pieces)
        blocks = [snapshot.blocks[i] for i in share]
        rooms = (-(-block.nbytes // _ALIGNMENT) * _ALIGNMENT for block in blocks)
        *starts, end = itertools.accumulate(rooms, initial=0)
        # Fresh memory would cost more in page faults than the copy does.
        spare = earlier._take_memory() if earlier is not None else None
        memory = spare if spare is not None and len(spare) >= end else _allocate(end)
        self._memory: mmap.mmap | None = memory
        self._copies = [_copy(b, memory, start) for b, start in zip(blocks, starts, strict=True)]
        threading.Thread(target=self._run, name="gradcoord-checkpoint").start()

    def _take_memory(self) -> mmap.mmap | None:
        if not self._native.is_written:
            return None
        memory, self._memory, self._copies = self._memory, None, []
        return memory

    def _run(self) -> None:
        native = self._native
        try:
            files.write_part(native.path, self._part, self._copies, self._go_on)
            if native.await_parts(files.SEALED_PARTS, len(self._ranks)):
                self._publish()
        except Exception as error:
            if warning := native.fail(_checks.printable(describe(error))):
                _log.warning("%s", warning)
        finally:
            native.end()

    def _publish(self) -> None:
        native = self._native
        is_finite, has_nan = files.write_index(native.path, self._ranks, self._world_size)
        if not native.publish(is_finite, has_nan, self._was_finite):
            _log.warning(
                "training has diverged: after step %d the parameters are not finite. They are "
                'not saved, and "%s" keeps the last good checkpoint',
                *(native.step, native.path.parents[1]),
            )

    def _go_on(self) -> None:
        if self._native.is_cancelled:
            raise _GivenUp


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


def _allocate(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _copy(block: Tensor, memory: mmap.mmap, start: int) -> Tensor:
    """It has a storage of its own, or `torch.save` would write all the memory."""
    if block.numel() == 0:
        return torch.empty(block.shape, dtype=block.dtype, device="cpu")
    room = torch.frombuffer(memory, dtype=block.dtype, count=block.numel(), offset=start)
    return room.view(block.shape).copy_(block)
