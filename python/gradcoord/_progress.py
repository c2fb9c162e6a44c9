"""What a rank tells the coordinator of its training thread: its own word, and looks at it."""

import faulthandler
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Literal

from gradcoord import _native

Phase = Literal[
    "data", "forward", "backward", "engine", "optimizer", "evaluation", "compilation",
    "checkpoint", "other",
]  # fmt: skip
Inspect = Callable[[_native.Sighting, list[FrameType]], None]
"""Adds to a sighting what it knows of the engine. The frames are innermost first."""

_LONG = (_native.Phase.evaluation, _native.Phase.compilation, _native.Phase.checkpoint)
_TOLD_FRAMES = 48
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class InPhase:
    """What `Job.phase` returns. As a block, it goes back to the phase before when it ends."""

    __slots__ = ("_before", "_holds", "_reporter")
    held = 0
    """Open blocks of a phase that may be long. Nothing that runs inside one changes the phase."""

    def __init__(self, reporter: _native.Reporter | None, phase: _native.Phase) -> None:
        self._reporter = reporter
        self._holds = reporter is not None and phase in _LONG
        self._before = phase if reporter is None else reporter.set_phase(phase)

    def __enter__(self) -> None:
        InPhase.held += self._holds

    def __exit__(self, *_: object) -> None:
        InPhase.held -= self._holds
        if self._reporter is not None:
            self._reporter.set_phase(self._before)


def prepare_for_locked_interpreter() -> None:
    _native.prepare_stack_dump(lambda signal, file: faulthandler.register(signal, file))


def look(reporter: _native.Reporter, thread: int, inspect: Inspect | None) -> None:
    marks = reporter.marks()
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    lines = [(each.f_code, each.f_lineno) for each in frames]
    stack = "\n".join(
        f'File "{_short(code.co_filename)}", line {line} in {code.co_name}'
        for code, line in lines[:_TOLD_FRAMES]
    )
    # A loop that spins in one function is in one place, whichever of its lines it is on.
    place = hash((*(code for code, _ in lines[:1]), *lines[1:])) % 2**64
    sighting = _native.Sighting(marks, stack.encode(errors="backslashreplace").decode(), place)
    try:
        if inspect is not None:
            inspect(sighting, frames)
    finally:
        reporter.saw(sighting)


def _short(path: str) -> str:
    """Only the program's own files keep their whole paths."""
    return path.rpartition(f"-packages{os.sep}")[2].removeprefix(_STANDARD_LIBRARY)
