"""A checkpoint on its way to the disk, behind the training."""

from __future__ import annotations

import heapq
import logging
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcoord import _checks, _native
from gradcoord._errors import describe
from gradcoord.torch._elastic import files
from gradcoord.torch._elastic.snapshot import Snapshot

_log = logging.getLogger("gradcoord")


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
        # Fresh memory would cost more in page faults than the copy does.
        spare = earlier._take_copies() if earlier is not None else {}
        self._copies = {
            part.pieces[i].name: _copy(snapshot.blocks[i], spare.get(part.pieces[i].name))
            for i in share
        }
        threading.Thread(target=self._run, name="gradcoord-checkpoint").start()

    def _take_copies(self) -> dict[str, Tensor]:
        copies: dict[str, Tensor] = {}
        if self._native.is_written:
            copies, self._copies = self._copies, copies
        return copies

    def _run(self) -> None:
        native = self._native
        try:
            files.write_part(native.path, self._part, [*self._copies.values()], self._go_on)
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


def _copy(block: Tensor, spare: Tensor | None) -> Tensor:
    if spare is None or (spare.shape, spare.dtype) != (block.shape, block.dtype):
        spare = torch.empty(block.shape, dtype=block.dtype, device="cpu")
    return spare.copy_(block)
