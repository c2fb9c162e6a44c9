"""What a window holds besides gradients, and the statistics of the steps so far."""

from __future__ import annotations

import dataclasses
import math

from gradcoord import AccumulatorStats, ArgumentError, Error, LossTotals, StepResult
from gradcoord.torch._reading import Reading


@dataclasses.dataclass
class Window:
    """One step's microbatches on this rank."""

    scale: float
    microbatches: int = 0
    totals: LossTotals = dataclasses.field(default_factory=LossTotals)
    unread: list[Reading] = dataclasses.field(default_factory=list)
    # Why this rank will fail the step's round. Until then it keeps its peers' engine going.
    problem: Error | None = None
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
                self.problem = self.problem or error
        if self.problem is not None:
            raise self.problem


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
