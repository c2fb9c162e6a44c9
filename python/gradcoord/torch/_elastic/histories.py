"""The histories by which an epoch's Steppers skip spikes, as a part of its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradcoord import Job

HISTORIES = "histories of spikes"
"""Their name in a state. One that was saved with no `skip` lacks it."""

_NONE: Mapping[str, Any] = {"steps": 0, "norms": [], "skipped": []}


class Histories:
    """Those of the Steppers that were made since the epoch began. Every rank makes one.

    A Stepper takes over its process's last history. That is ahead of a state that was rolled back,
    and its small late norms would make spikes of the early steps.
    """

    def __init__(self, job: Job) -> None:
        self._begun, job._judged = job._judged or [], None
        # That of a part of the ranks differs between them, and the next epoch has other parts.
        self.common = [layout for layout, _ in self._begun if layout.group is job]

    def forget(self) -> None:
        """What was taken over, but not what the caller has loaded since."""
        for layout, taken_over in self._begun:
            if layout.state_dict() == taken_over:
                layout.load_state_dict(_NONE)

    def state_dict(self) -> list[dict[str, Any]]:
        return [layout.state_dict() for layout in self.common]

    def load_state_dict(self, states: Sequence[Mapping[str, Any]], /) -> None:
        for layout, state in zip(self.common, states, strict=False):
            layout.load_state_dict(state)
