"""What a window holds besides gradients, and how ranks keep their microbatches in step."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from gradcoord import AccumulatorStats, ArgumentError, Group, LossTotals, StepResult
from gradcoord.torch._reading import Reading

Batch = TypeVar("Batch")


@dataclasses.dataclass
class Window:
    """One step's microbatches on this rank."""

    scale: float
    microbatches: int = 0
    totals: LossTotals = dataclasses.field(default_factory=LossTotals)
    unread: list[Reading] = dataclasses.field(default_factory=list)
    # Why this rank will fail the step's round. Until then it keeps its peers' engine going.
    problem: str | None = None
    has_gradients: bool = False

    def add(self, totals: LossTotals) -> None:
        """Adds all of them or nothing."""
        both = LossTotals()
        both.merge(self.totals)
        both.merge(totals)
        if both.count >= 2**63:
            raise ArgumentError(f"the window's count would be {both.count}, which exceeds 64 bits")
        self.totals = both

    def settle(self) -> None:
        """Reads what was left on a device, and raises what was put off."""
        while self.unread:
            try:
                self.add(self.unread.pop(0).read())
            except ArgumentError as error:
                self.problem = self.problem or str(error)
        if self.problem is not None:
            raise ArgumentError(self.problem)


@dataclasses.dataclass
class Statistics:
    updates: int = 0
    microbatches: int = 0
    clips: int = 0
    finite: int = 0
    mean_norm: float = 0.0
    max_norm: float = 0.0

    def add(self, result: StepResult) -> None:
        self.updates += 1
        self.clips += result.clipped
        if math.isfinite(result.norm):
            self.finite += 1
            self.mean_norm += (result.norm - self.mean_norm) / self.finite
            self.max_norm = max(self.max_norm, result.norm)

    def public(self) -> AccumulatorStats:
        return AccumulatorStats(
            self.updates, self.microbatches, self.clips, self.mean_norm, self.max_norm
        )


def look_ahead(batches: Iterable[Batch]) -> Iterator[tuple[Batch, bool]]:
    """Each batch, and whether it is the last."""
    ahead: collections.deque[Batch] = collections.deque()
    for batch in batches:
        ahead.append(batch)
        del batch
        if len(ahead) == 2:
            yield ahead.popleft(), False
    if ahead:
        yield ahead.popleft(), True


class Lockstep:
    """Compares the ranks' windows before they enter collectives that would not pair up.

    Lists take one round. If any rank has an iterator, each microbatch takes one.
    """

    def __init__(self, group: Group, batches: Iterable[object]) -> None:
        self._group = group
        self._length = len(batches) if isinstance(batches, Sequence) else None
        self._done = 0
        self.is_agreed = False

    def enter(self, *, last: bool) -> None:
        self._compare(1 if last else 2)
        self._done += 1

    def leave(self) -> None:
        """For a window that is empty, or was left before its last microbatch."""
        self._length = None
        self._compare(0)

    def _compare(self, left: int) -> None:
        """`left` is 0, 1, or 2 for any more."""
        if self.is_agreed:
            return
        group = self._group
        rows = group.all_gather([left, -1 if self._length is None else self._length], tag="window")
        self.is_agreed = all(length >= 0 for _, length in rows)
        if self.is_agreed:
            claims = [f"{length:.0f}" for _, length in rows]
        else:
            done = self._done
            claims = [f"{done + n:.0f}" if n < 2 else f"more than {done + 1}" for n, _ in rows]
        (usual, most), *others = collections.Counter(claims).most_common()
        if not others:
            return
        mine = claims[group.rank]
        if mine != usual or others[0][1] == most:
            member = claims.index(usual if mine != usual else others[0][0])
            group.abort(
                f"the window has {mine} microbatches here, but {claims[member]} on rank "
                f"{group.ranks[member]}. Each holds collectives, so all ranks need equally many: "
                "pad a short window with microbatches of weight 0"
            )
        group.barrier()  # The round that the odd ranks fail.
