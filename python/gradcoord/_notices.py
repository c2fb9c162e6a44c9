"""Failures and warnings that reach a rank between calls, or while it waits."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator

from gradcoord import _native, _progress
from gradcoord._errors import PASSING, Error

_log = logging.getLogger("gradcoord")


class Notices:
    """Passes a job's notices on, from a thread of its own that runs until `stop`."""

    def __init__(self) -> None:
        self.native = _native.Notices()
        self.alarm: Error | None = None
        """A failure that this rank has been told of, and has not yet carried on from."""
        self.unheard: Error | None = None
        """The same, until a round has raised it or another."""
        self.rank: int | None = None
        self.reporter: _native.Reporter | None = None
        self.inspect: _progress.Inspect | None = None
        self.on_data: Callable[[], None] = lambda: None
        self._trainer: threading.Thread | None = None
        self._must_look = False
        self._process = os.getpid()
        self._lock = threading.RLock()  # Held while callbacks run.
        self._callbacks: list[Callable[[Error], object]] = []
        self._stopping = False
        _progress.prepare_for_locked_interpreter()
        self._thread = threading.Thread(target=self._run, name="gradcoord-notices", daemon=True)
        self._thread.start()

    @property
    def is_own(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._process

    def follow_this_thread(self, *, insist: bool) -> bool:
        """Takes it for the one that trains, unless another is. Returns whether it is that one."""
        trainer, this = self._trainer, threading.current_thread()
        if trainer is not this:
            if not insist and trainer is not None and trainer.is_alive():
                return False
            self._trainer, self.native.thread = this, threading.get_ident()
        return os.getpid() == self._process

    def stop(self) -> None:
        self._stopping = True
        self.native.wake()

    @contextlib.contextmanager
    def watch(self, callback: Callable[[Error], object]) -> Iterator[None]:
        with self._lock:
            self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)

    def watch_always(self, callback: Callable[[Error], object]) -> None:
        with self._lock:
            self._callbacks.append(callback)

    def round_failed(self, error: Error) -> None:
        """Delivers what is queued, so that no callback comes after the call that failed."""
        self.deliver()
        self.unheard = None
        if isinstance(error, PASSING):
            self.alarm = None

    def deliver(self) -> None:
        if not self.is_own:
            return
        with self._lock:
            for notice in self.native.take():
                if notice is None:
                    self._must_look = True
                    if threading.current_thread() is not self._thread:
                        self.native.wake()
                elif isinstance(notice, _native.Failure):
                    self._fail(notice.exception())
                elif isinstance(notice, str):
                    _log.warning("%s", notice)
                elif notice.first_waiting_rank == self.rank:
                    _log.warning("%s", notice.message)

    def _fail(self, error: Error) -> None:
        self.alarm = self.unheard = error
        for callback in list(self._callbacks):
            try:
                callback(error)
            except Exception:
                _log.exception("a callback given to watch() raised")

    def _run(self) -> None:
        while not self._stopping:
            os.eventfd_read(self.native.descriptor())
            self.deliver()
            if self._must_look and self.reporter is not None and not self._stopping:
                self._must_look = False
                try:
                    _progress.look(self.reporter, self.native.thread, self.inspect)
                except Exception:  # As when a process group is destroyed meanwhile.
                    _log.debug("a look at the training thread failed", exc_info=True)
        self.inspect = None
