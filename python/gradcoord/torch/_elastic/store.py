"""A torch.distributed store on the keys of a job's epoch, so that no rank hosts it."""

import datetime
import hashlib
import os
import threading
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from gradcoord import ArgumentError, Job, Unavailable
from gradcoord.torch._internals.groups import Store

# A job takes one call at a time, so a long wait is cut up to let other threads through.
_SLICE_S = 0.25
_LONGEST_KEY = 200
_MARK_BYTES = 8


class EpochStore(Store):
    """It starts empty in each epoch, and a failure of the job ends its waits.

    A job's key is set once, so each of the store's is a series of versions: whoever sets the next
    one has changed it. A version begins with a random mark, which tells two writers apart.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._lock = threading.Lock()
        self.closed = False
        self._latest: dict[str, tuple[int, bytes]] = {}

    def close(self) -> None:
        """Before the job rejoins or closes: torch's threads may outlive the epoch."""
        with self._lock:
            self.closed = True

    def set(self, key: str, value: str | bytes) -> None:
        self._change(key, lambda _: _bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        self._catch_up(key)
        return self._latest[key][1]

    def add(self, key: str, value: int) -> int:
        return int(self._change(key, lambda old: b"%d" % (int(old or 0) + value)))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        self._catch_up(key)
        wanted = _bytes(expected)
        value = self._change(key, lambda old: _bytes(desired) if (old or b"") == wanted else None)
        return value if key in self._latest else wanted

    def check(self, keys: Sequence[str]) -> bool:
        return not self.closed and all(key in self._latest or self._advance(key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        if timeout is None:
            timeout = self.timeout  # type: ignore[attr-defined]
        seconds = timeout.total_seconds()
        deadline = time.monotonic() + (seconds or float("inf"))  # To torch, 0 is no limit.
        for key in keys:
            while key not in self._latest:
                left = deadline - time.monotonic()
                if not self._advance(key, max(0.0, min(left, _SLICE_S))) and left <= 0:
                    raise dist.DistStoreError(f"no rank set the key {key!r} within {seconds:g} s")

    def clone(self) -> "EpochStore":
        return self

    def _change(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes:
        """Applies `change` to the newest value, at once for all ranks. None leaves it."""
        while True:
            version, old = self._latest.get(key, (0, None))
            if (new := change(old)) is None:
                return old or b""
            try:
                with self._lock:
                    self._refuse_if_closed()
                    self._job.set_key(_name(key, version + 1), os.urandom(_MARK_BYTES) + new)
                    self._latest[key] = (version + 1, new)
                return new
            except ArgumentError:
                self._catch_up(key)
                if self._latest.get(key, (0, None))[0] == version:
                    raise  # Nobody came first, so it is over a limit.

    def _catch_up(self, key: str) -> None:
        while self._advance(key):
            pass

    def _advance(self, key: str, timeout_s: float = 0.0) -> bool:
        """Reads the key's next version, if there is one in time."""
        with self._lock:
            self._refuse_if_closed()
            version = self._latest.get(key, (0, None))[0] + 1
            try:
                value = self._job.get_key(_name(key, version), timeout_s)
            except Unavailable:
                self._job._notices.deliver()
                if self._job.closed or isinstance(self._job._notices.alarm, Unavailable):
                    raise
                return False
            self._latest[key] = (version, value[_MARK_BYTES:])
            return True

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise dist.DistStoreError("this store ended with its epoch")


def _name(key: str, version: int) -> str:
    if len(key.encode()) > _LONGEST_KEY:
        key = hashlib.sha256(key.encode()).hexdigest()
    return f"torch/{key}#{version}"


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
