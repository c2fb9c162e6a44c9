"""The first import of the server that ranks are forked from. Nothing else may import it.

The garbage collector would walk torch's modules again and again while they load, and then in each
rank, copying every page of them. So it is off in the server, and a rank collects only its own
objects.
"""

import gc
import os

_SERVER = os.getpid()


def _start_collecting():
    if os.getppid() == _SERVER:  # Not in a rank's own child.
        gc.freeze()
        gc.enable()


gc.disable()
os.register_at_fork(after_in_child=_start_collecting)
