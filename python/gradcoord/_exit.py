"""Closing jobs when the process ends, so that peers do not take it for dead."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import weakref
from typing import TYPE_CHECKING

from gradcoord import _host

if TYPE_CHECKING:
    from gradcoord._job import Job

jobs: "weakref.WeakSet[Job]" = weakref.WeakSet()
"""This process's, open or closed."""

_hooked_process = 0
_exiting = False


def close_at_exit(job: "Job") -> None:
    global _hooked_process
    jobs.add(job)
    if _hooked_process != os.getpid() and multiprocessing.parent_process() is not None:
        # A child that multiprocessing forked ends without running atexit's functions.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
        _hooked_process = os.getpid()


def is_on_exception() -> bool:
    """Whether the process is ending because of an exception that nothing caught."""
    return _exiting and getattr(sys, "last_value", None) is not None


@atexit.register
def _close_all() -> None:
    global _exiting
    _exiting = True
    for job in list(jobs):
        job.close()
    _host.stop_all()


os.register_at_fork(after_in_child=jobs.clear)
