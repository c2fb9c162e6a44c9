"""Which ranks report the same loss."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable

from gradcoord import Group, LayoutError, LossTotals
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._stepper.parameters import Named

# Parts of a loss can be equal by chance in the first step, as under a head that starts at zero.
_CHECKED_STEPS = 3
_TOLERANCE = 1e-6


def model_parallel_ranks(
    parameters: Iterable[Named], rank: int, data_ranks: Collection[int]
) -> tuple[list[int], str | None]:
    """The ranks that work on one batch with this one, and a parameter that shows it.

    They lie along the mesh dimensions over which neither FSDP nor DDP sums any parameter.
    """
    others = set(data_ranks) - {rank}
    spans: dict[frozenset[int], str] = {frozenset([rank]): ""}
    mixed: str | None = None
    meshes = {p.parameter.device_mesh: p.name for p in parameters if is_dtensor(p.parameter)}
    for mesh, name in meshes.items():
        here = mesh.get_coordinate()
        if here is None:
            continue
        index: list[int | slice] = list(here)
        for dimension in range(mesh.ndim):
            along: list[int | slice] = [
                slice(None) if d == dimension else at for d, at in enumerate(here)
            ]
            line = mesh.mesh[tuple(along)].tolist()
            if others.isdisjoint(line):
                index[dimension] = slice(None)
            elif not set(line).issubset(data_ranks):
                mixed = name
        spans.setdefault(frozenset(mesh.mesh[tuple(index)].flatten().tolist()), name)
    widest = max(spans, key=len)
    unclear = next((name for span, name in spans.items() if not span <= widest), None)
    if unclear := unclear or (mixed if len(widest) == 1 else None):
        raise LayoutError(
            f'the mesh of parameter "{unclear}" does not show which ranks work on the same batch. '
            "Give `loss_replicas`: how many ranks report each loss"
        )
    return sorted(widest), spans[widest] or None


class LossCopies:
    """Counts a derived set of copies once, and checks in the first steps that they are copies.

    Placements cannot show whether a loss was gathered or left in parts along the sequence.
    """

    def __init__(
        self, group: Group, leaders: list[int], example: str | None, unsummed: bool
    ) -> None:
        # For each member, the first member that reports its loss.
        self._leaders = leaders
        self._group = group
        self._example = example
        self._unsummed = unsummed
        has_copies = len(set(leaders)) < len(leaders)
        self._checks_left = _CHECKED_STEPS if has_copies or unsummed else 0

    def contribution(self, totals: LossTotals) -> LossTotals:
        """This rank's share of the step's totals. It is a round while checks are left."""
        if self._checks_left:
            self._check(totals)
        is_leader = self._leaders[self._group.rank] == self._group.rank
        return totals if is_leader else LossTotals()

    def _check(self, totals: LossTotals) -> None:
        group = self._group
        mine = [totals.loss_sum, totals.weight, float(totals.count)]
        rows = group.all_gather(mine, tag="loss copies")
        odd = [m for m, leader in enumerate(self._leaders) if not _same(rows[m], rows[leader])]
        if odd:
            first, leader = odd[0], self._leaders[odd[0]]
            problem = (
                f"rank {group.ranks[leader]} and rank {group.ranks[first]} share the mesh of "
                f'parameter "{self._example}", but report different losses: [loss_sum, weight, '
                f"count] is {rows[leader]} and {rows[first]}. Give tensor-parallel ranks the same "
                "batch. If each reports its own part of the loss, as when the output stays split "
                "along the sequence, pass loss_replicas=1"
            )
            if group.rank in odd:
                group.refuse_layout(problem)
            return
        weighted = [tuple(rows[m]) for m in set(self._leaders) if rows[m][1] > 0]
        self._checks_left -= bool(weighted)
        losses = [row for row in weighted if row[0] != 0 and math.isfinite(row[0])]
        if self._unsummed and len(set(losses)) < len(losses):
            self._unsummed = False
            warnings.warn(
                "ranks that no engine connects report the same loss, and each is counted. If they "
                "work on one batch, pass `loss_replicas`; if not, pass loss_replicas=1",
                stacklevel=5,
            )


def _same(row: list[float], other: list[float]) -> bool:
    return all(
        math.isclose(a, b, rel_tol=_TOLERANCE) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(row, other, strict=True)
    )
