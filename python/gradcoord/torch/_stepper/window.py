"""What a window holds besides gradients."""

from __future__ import annotations

import dataclasses

from gradcoord import ArgumentError, Error, LossTotals
from gradcoord.torch._stepper.reading import Reading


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
