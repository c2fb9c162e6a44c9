"""Ends a worker that Gloo will not let go.

If a peer goes after it has asked for data and before that is written, Gloo forgets the send. Only
the group's timeout then ends the wait, 30 minutes by default, and nothing can interrupt it.
"""

import contextlib
import logging
import os
import sys
import threading
from types import FrameType

from gradcoord.torch._internals import groups, recorder
from gradcoord.torch._ranks import breaking

_log = logging.getLogger("gradcoord")
_PATIENCE_S = 1.5


def exit_if_stuck(thread: int, freed: threading.Event) -> None:
    """After the engine was broken, watches `thread` until `freed` is set."""
    while not freed.wait(_PATIENCE_S / 3):
        backends = [groups.backends(each) for each in breaking.process_groups()]
        # A barrier fails at once, unless an earlier collective has not ended.
        barriers = []
        for each in backends:
            with contextlib.suppress(KeyError, RuntimeError):
                barriers.append(each["gloo"].barrier())
        # It does not wait for a send. Other engines may take long to abort.
        call: FrameType | None = None
        if all(each.keys() == {"gloo"} for each in backends):
            call = recorder.waiting_call(thread)
        del backends
        if freed.wait(_PATIENCE_S):
            return
        is_in_call = call is not None and call is recorder.waiting_call(thread)
        if is_in_call or not all(each.is_completed() for each in barriers):
            _log.error(
                "Gloo lost a send to a worker that has gone, and its wait cannot be interrupted. "
                "This worker exits so that the others can go on; start it again"
            )
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            os._exit(os.EX_TEMPFAIL)
