"""A coordinator inside this process, for a job that was given no address."""

import os
import threading
import time

from gradcoord import _native

# How long the other ranks get to leave: within close(), and at exit. Meanwhile it goes on serving.
_CLOSE_WAIT_S = 1.0
_EXIT_WAIT_S = 5.0

_retiring: set["Host"] = set()
os.register_at_fork(after_in_child=_retiring.clear)


class Host:
    def __init__(self, listen: str, token: str) -> None:
        self._server = _native.Server(f"{listen}:0", token)
        self._stopping = threading.Lock()
        self.port = int(self._server.address().rpartition(":")[2])

    def stop(self) -> None:
        with self._stopping:  # So that the process does not exit while another thread is in here.
            self._server.stop()
        _retiring.discard(self)

    def retire(self) -> None:
        """Stops once every rank has left, since some may still have rounds of their own."""
        _retiring.add(self)
        if self._wait_until_unused(time.monotonic() + _CLOSE_WAIT_S):
            self.stop()
            return
        try:
            threading.Thread(target=self._stop_later, name="gradcoord-host", daemon=True).start()
        except RuntimeError:
            return  # No thread can start during exit, when stop_all takes over.

    def _stop_later(self) -> None:
        self._wait_until_unused(float("inf"))
        self.stop()

    def _wait_until_unused(self, deadline: float) -> bool:
        pause = 0.001
        while self._server.workers() > 0:
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 2, 0.1)
        return True


def stop_all() -> None:
    deadline = time.monotonic() + _EXIT_WAIT_S
    for host in list(_retiring):
        host._wait_until_unused(deadline)
        host.stop()
