"""Closing jobs when they are dropped or the process ends, so that peers do not take it for dead."""

import atexit
import dis
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from gradcoord import _native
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
        self._elastic = elastic
        self._program = _outermost_frame() if elastic else None
        jobs.add(job)
        weakref.finalize(job, self).atexit = False
        if multiprocessing.parent_process() is not None:
            # A child that multiprocessing forked ends without running atexit's functions.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def __call__(self, *, failing: bool | None = None) -> None:
        if self._elastic and not self.closed:
            if failing is None:
                failing = sys.exception() is not None or _was_cut_short(self._program)
            if failing:
                self._native.request_leave()  # So spares are not told that the work is done.
        self.closed = True
        self._program = None  # It keeps the script's globals alive.
        self._native.close()
        self._notices.stop()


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
        job.close()
    _native.finish_hosting()
