"""Closing jobs when the process ends, so that peers do not take it for dead."""

import atexit
import dis
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Protocol

from gradcoord._connect import host


class _Closeable(Protocol):
    def close(self) -> None: ...


_jobs: weakref.WeakSet[_Closeable] = weakref.WeakSet()
_hooked_process = 0


def close_at_exit(job: _Closeable) -> None:
    global _hooked_process
    _jobs.add(job)
    if _hooked_process != os.getpid() and multiprocessing.parent_process() is not None:
        # A child that multiprocessing forked ends without running atexit's functions.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
        _hooked_process = os.getpid()


class Program:
    """Tells a program that ran to its end from one that was cut short.

    Python hides the exit status from whatever runs at exit. But the main thread's outermost frame
    remembers its last instruction.
    """

    def __init__(self) -> None:
        self._frame = _outermost_frame()

    def was_cut_short(self) -> bool:
        """Whether the process is ending on `sys.exit`, or on an exception that nothing caught."""
        frame = self._frame
        if frame is None or frame is _outermost_frame():
            return False
        return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    return frame


@atexit.register
def _close_all() -> None:
    for job in list(_jobs):
        job.close()
    host.stop_all()


os.register_at_fork(after_in_child=_jobs.clear)
