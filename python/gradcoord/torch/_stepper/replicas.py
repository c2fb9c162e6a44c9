"""How closely the copies of a partition must agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from gradcoord import Layout

_USUAL_TOLERANCE = 1e-2
_CLOSE_TOLERANCE = 1e-5
_CHECKED_STEPS = 3


@dataclasses.dataclass
class Replicas:
    """Copies that only the caller can have summed are equal afterwards.

    Experts that were not declared look like such copies, and large ones have nearly equal norms.
    """

    names: list[str]  # This rank's.
    any_unsummed: bool
    # Whether ranks also compute some copies apart, which kernels may round differently.
    any_computed_apart: bool
    _checks_left: int = 0

    def tolerance(self, given: float | None, check: str) -> float:
        """Settles the tolerance of each step."""
        if given is not None:
            return given
        if self.any_unsummed and not self.any_computed_apart:
            return 0.0
        self._checks_left = _CHECKED_STEPS if self.any_unsummed and check == "error" else 0
        return _USUAL_TOLERANCE

    def check(self, layout: Layout, buffers: Mapping[str, Tensor]) -> None:
        """A round in the first steps, if the step's own tolerance has to be wide."""
        if self._checks_left:
            unsummed = {name: buffers[name] for name in self.names if name in buffers}
            result = layout.measure(unsummed, replica_tolerance=_CLOSE_TOLERANCE)
            self._checks_left -= result.finite and result.norm > 0
            if layout.group.job.rank in result.vetoed_by:  # It was meant for the step.
                layout.veto_next_step()
