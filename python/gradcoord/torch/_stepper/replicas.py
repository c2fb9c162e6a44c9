"""How closely the copies of a partition must agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from torch import Tensor

from gradcoord import Layout, ReplicaError, StepResult
from gradcoord._errors import what_differs
from gradcoord._settings import ReplicaCheck

PARAMETERS_DIFFER = "the parameters differ between ranks before the first update"

_USUAL_TOLERANCE = 1e-2
_CLOSE_TOLERANCE = 1e-5
_CHECKED_STEPS = 3
_LARGEST_PARAMETER = 1e3


@dataclasses.dataclass
class Replicas:
    """Copies that only the caller can have summed are equal afterwards.

    Unsummed ones can be close, as a bias's are on large batches, so the usual tolerance won't do.
    """

    names: list[str]  # This rank's.
    any_unsummed: bool
    # Whether ranks also compute some copies apart, which kernels may round differently.
    any_computed_apart: bool
    _checks_left: int = 0
    _has_checked_parameters: bool = False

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
            result = _measure(layout, unsummed, "error", _CLOSE_TOLERANCE)
            self._checks_left -= result.finite and result.norm > 0

    def check_parameters(
        self,
        layout: Layout,
        values: Callable[[], Mapping[str, Tensor]],
        check: ReplicaCheck,
        tolerance: float,
    ) -> None:
        """A round in the first step. Any sooner, the caller might still load or broadcast them."""
        if self._has_checked_parameters or check == "off" or layout.group.world_size == 1:
            return
        try:
            result = _measure(layout, given := values(), check, tolerance)
            # A mask's elements stop the comparison, or drown the others. All ranks see the same.
            if not (result.vetoed_by or (result.finite and result.maximum <= _LARGEST_PARAMETER)):
                unmasked = {name: _unmasked(each) for name, each in given.items()}
                result = _measure(layout, unmasked, check, tolerance)
        except ReplicaError as error:
            found = what_differs(error)
            error.args = (
                f"{PARAMETERS_DIFFER}: {found}. "
                "Give them the same values, by one seed, checkpoint or broadcast; or if each rank "
                "has its own, as with experts, name it in `distinct`.",
            )
            raise
        self._has_checked_parameters = not result.vetoed_by


def _unmasked(values: Tensor) -> Tensor:
    """With its sign in place of each element that is huge or not finite."""
    is_usual = values.abs() <= _LARGEST_PARAMETER
    return values if is_usual.all() else values.where(is_usual, values.nan_to_num(1.0).sign())


def _measure(
    layout: Layout, values: Mapping[str, Tensor], check: ReplicaCheck, tolerance: float
) -> StepResult:
    result = layout.measure(values, replica_check=check, replica_tolerance=tolerance)
    if layout.group.job.rank in result.vetoed_by:  # It was meant for the step.
        layout.veto_next_step()
    return result
