"""Times phases on a GPU, whose host runs far ahead of it."""

import collections
import itertools
from collections.abc import Callable
from typing import Protocol, Self

import torch

from gradcoord._native import Phase
from gradcoord.torch._internals import groups

_MOST_MARKS = 8192  # In one step. A long evaluation may make any number.


class Event(Protocol):
    def query(self) -> bool: ...
    def elapsed_time(self, end_event: Self, /) -> float: ...


class DeviceClock:
    """Records an event at each change of phase, and reads them a step late, so nothing waits.

    The time between two events includes any in which the stream had nothing to do, so a slow data
    loader shows too.
    """

    def __init__(self, record: Callable[[], Event | None]) -> None:
        self._record = record
        self._phase = Phase.other
        self._depth = 0
        self._marks: list[tuple[Phase, Event | None]] = []
        self._last_step: list[tuple[Phase, Event | None]] = []

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """On the stream that is current there now."""
        stream = torch.cuda.current_stream(device)

        def record() -> Event | None:
            if groups.is_capturing():
                return None
            event: Event = stream.record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            return event

        return cls(record)

    def set_phase(self, phase: Phase) -> None:
        self._phase = phase
        self._mark()

    def enter_engine(self) -> None:
        self._depth += 1
        self._mark()

    def leave_engine(self) -> None:
        self._depth -= 1
        self._mark()

    def end_step(self) -> dict[Phase, float] | None:
        """The seconds of the step before this one, unless the device is further behind."""
        end = (self._marks[-1][0] if self._marks else self._phase), self._record()
        marks, self._last_step, self._marks = self._last_step, [*self._marks, end], [end]
        events = [event for _, event in marks if event is not None]
        if not 0 < len(events) == len(marks) <= _MOST_MARKS or not events[-1].query():
            return None
        seconds = collections.defaultdict[Phase, float](float)
        for (phase, _), (start, stop) in zip(marks, itertools.pairwise(events), strict=False):
            seconds[phase] += start.elapsed_time(stop) / 1000
        return dict(seconds)

    def _mark(self) -> None:
        now = Phase.engine if self._depth else self._phase
        if len(self._marks) < _MOST_MARKS and (not self._marks or self._marks[-1][0] != now):
            self._marks.append((now, self._record()))
