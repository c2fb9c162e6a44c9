"""Closing jobs when they are dropped or the process ends, so that peers do not take it for dead."""

import atexit
import dis
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from types import FrameType, TracebackType
from typing import Any

from gradcoord import _checks, _native
from gradcoord._errors import Error, causes, raised, source_of
from gradcoord._notices import Notices

jobs = weakref.WeakSet[Any]()
"""This process's, open or closed."""
os.register_at_fork(after_in_child=jobs.clear)


class Closer:
    """Closes a job. It is apart from it, so that it can run when the job is gone."""

    def __init__(self, job: object, native: _native.Job, notices: Notices, elastic: bool) -> None:
        self.closed = False
        self._native = native
        self._notices = notices
        self.is_elastic = elastic
        self._program = _outermost_frame()
        jobs.add(job)
        _hook_exceptions()
        weakref.finalize(job, self).atexit = False
        if multiprocessing.parent_process() is not None:
            # A child that multiprocessing forked ends without running atexit's functions.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def __call__(self, *, failing: bool | None = None, cause: BaseException | None = None) -> None:
        if self.is_elastic and not self.closed:
            if failing is None:
                failing = sys.exception() is not None or _was_cut_short(self._program)
            if failing:
                self._native.request_leave()  # So spares are not told that the work is done.
        self.closed = True
        self._program = None  # It keeps the script's globals alive.
        if (failure := _failure_in(cause)) is not None:
            # A trainer may wrap what it was told in an exception of its own.
            told = next((each for each in causes(failure) if isinstance(each, Error)), None)
            reason = _checks.printable(raised(failure))
            self._native.close_after(reason, type(told).__name__, source_of(failure))
        self._native.close()
        self._notices.stop()

    def at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None) if _was_cut_short(self._program) else None
        self(cause=sys.exception() or uncaught)

    def on_uncaught(self, error: BaseException) -> None:
        """A prompt or a toolkit calls the same hook, and goes on."""
        if _was_cut_short(self._program) and not (sys.flags.inspect or hasattr(sys, "ps1")):
            self(cause=error)


@functools.cache
def _hook_exceptions() -> None:
    """The exit may be long in coming, since it waits for the program's other threads."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        for job in list(jobs):
            job._close.on_uncaught(error)

    sys.excepthook = hook


def _failure_in(error: BaseException | None) -> BaseException | None:
    """Launchers catch an exception and exit. Other BaseExceptions only steer the program."""
    if isinstance(error, SystemExit) and error.code not in (0, None):
        error = error.__context__
    return error if isinstance(error, Exception | KeyboardInterrupt) else None


def _was_cut_short(program: FrameType | None) -> bool:
    """Whether the process is ending on `sys.exit`, or on an exception that nothing caught.

    Python hides the exit status from whatever runs at exit. But the main thread's outermost frame
    remembers its last instruction.
    """
    if program is None or program is _outermost_frame():
        return False
    return not dis.opname[program.f_code.co_code[program.f_lasti]].startswith("RETURN")


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    return frame


@atexit.register
def _close_all() -> None:
    for job in list(jobs):
        job._close.at_exit()
    _native.finish_hosting()
