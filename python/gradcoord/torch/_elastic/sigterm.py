"""Puts SIGTERM off until the state is safe, and then lets it have its usual effects."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gradcoord import _native

_preempted: int | None = None  # The process whose last run was, since a fork copies this.


def was_preempted() -> bool:
    """Whether this process's last `run_elastic` left on SIGTERM, before training had finished."""
    return _preempted == os.getpid()


def note_outcome(*, preempted: bool) -> None:
    global _preempted
    _preempted = os.getpid() if preempted else None


@atexit.register
def _tell_scheduler() -> None:
    """Status 0 would say that the work is done. Any other is kept."""
    if was_preempted():
        _native.exit_as_terminated()


@contextlib.contextmanager
def deferring(on_signal: Callable[[], None]) -> Iterator[None]:
    """In the block SIGTERM calls `on_signal`. The program's own handler runs after it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process, frames = os.getpid(), list[FrameType | None]()

    def handle(_: int, frame: FrameType | None) -> None:
        if os.getpid() != process:  # A forked child has no step to finish.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        if not frames:
            frames.append(frame)
            _excuse_children(undo)
        on_signal()

    earlier = signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.ExitStack() as undo:
            undo.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
            signal.signal(signal.SIGTERM, handle)
            yield
    finally:
        if frames and callable(earlier):
            earlier(signal.SIGTERM, frames[0])


def _excuse_children(undo: contextlib.ExitStack) -> None:
    """The signal also ends a DataLoader's workers, at which torch raises, even inside an update."""
    torchs = signal.getsignal(signal.SIGCHLD)
    if callable(torchs):

        def quietly(*arguments: Any) -> None:  # noqa: ANN401
            with contextlib.suppress(RuntimeError):
                torchs(*arguments)

        signal.signal(signal.SIGCHLD, quietly)
        undo.callback(signal.signal, signal.SIGCHLD, torchs)
