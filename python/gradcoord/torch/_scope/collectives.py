"""The tensor traffic of a scope's collectives, each with its adjoint. Rows are dimension 0."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Gather(NamedTuple):
    """Concatenates the members' rows. The adjoint sums, and gives each member its own rows."""

    process_group: dist.ProcessGroup | None  # None in a process that has none.
    rank: int
    rows: Sequence[int]

    def forward(self, shard: Tensor) -> Tensor:
        if len(self.rows) == 1:
            return shard.clone()
        # The engines gather equal pieces only.
        slots = max(self.rows)
        padded = shard.new_empty((slots * len(self.rows), *shard.shape[1:]))
        if padded.numel() > 0:
            dist.all_gather_into_tensor(padded, _padded([shard], slots), group=self.process_group)
        if min(self.rows) == slots:
            return padded
        pieces = zip(torch.split(padded, slots), self.rows, strict=True)
        return torch.cat([piece[:rows] for piece, rows in pieces])

    def backward(self, gradient: Tensor) -> Tensor:
        pieces = torch.split(gradient, list(self.rows))
        if len(self.rows) == 1 or gradient.numel() == 0:
            return pieces[self.rank].clone()
        slots = max(self.rows)
        even = min(self.rows) == slots
        padded = _dense(gradient) if even else _padded(pieces, slots)
        own = gradient.new_empty((slots, *gradient.shape[1:]))
        dist.reduce_scatter_tensor(own, padded, dist.ReduceOp.SUM, group=self.process_group)
        return own[: self.rows[self.rank]]


class AllToAll(NamedTuple):
    """Sends each member a run of rows. The adjoint sends them back."""

    process_group: dist.ProcessGroup | None
    sent: Sequence[int]
    received: Sequence[int]

    def reversed(self) -> "AllToAll":
        return AllToAll(self.process_group, self.received, self.sent)

    def forward(self, rows: Tensor) -> Tensor:
        if len(self.sent) == 1:
            return rows.clone()
        arrived = rows.new_empty((sum(self.received), *rows.shape[1:]))
        # A rank with no rows must still take part, unless rows hold nothing on any rank.
        if 0 not in rows.shape[1:]:
            dist.all_to_all_single(
                arrived, _dense(rows), list(self.received), list(self.sent), self.process_group
            )
        return arrived

    def backward(self, gradient: Tensor) -> Tensor:
        return self.reversed().forward(gradient)


def _dense(tensor: Tensor) -> Tensor:
    # The engines read memory, and would miss a negation or conjugation that is only a flag.
    return tensor.resolve_conj().resolve_neg().contiguous()


def _padded(pieces: Sequence[Tensor], slots: int) -> Tensor:
    if len(pieces) == 1 and len(pieces[0]) == slots:
        return _dense(pieces[0])
    padded = pieces[0].new_zeros((slots * len(pieces), *pieces[0].shape[1:]))
    for index, piece in enumerate(pieces):
        padded[index * slots : index * slots + len(piece)] = piece
    return padded
