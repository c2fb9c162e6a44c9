"""One rank's membership of a job."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Self

from gradcoord import _checks, _native
from gradcoord._connect import shutdown
from gradcoord._connect.host import Host
from gradcoord._errors import Error
from gradcoord._group import Group
from gradcoord._notices import Notices

all_jobs: "weakref.WeakSet[Job]" = weakref.WeakSet()
"""This process's, open or closed."""
os.register_at_fork(after_in_child=all_jobs.clear)


class Job(Group):
    """What `connect` returns. It is also the group of all the job's ranks.

    Any thread may call it, but a rank is in one round at a time. It closes when nothing refers to
    it, or at exit. A forked child cannot use it, and does not disturb it.
    """

    def __init__(
        self,
        native: _native.Job,
        notices: Notices,
        host: Host | None,
        *,
        address: str,
        name: str,
        elastic: bool,
    ) -> None:
        rank, world_size = native.place()
        super().__init__(None, native, range(world_size), rank)
        notices.rank = rank
        self.address = address
        """The coordinator's HOST:PORT, or several with commas between them."""
        self.name = name
        self._membership = native
        self._notices = notices
        self._groups: weakref.WeakValueDictionary[tuple[int, str], Group]
        self._groups = weakref.WeakValueDictionary()
        self._close = _Closer(native, notices, host, elastic)
        weakref.finalize(self, self._close).atexit = False
        all_jobs.add(self)
        shutdown.close_at_exit(self)

    @property
    def job(self) -> "Job":
        return self

    @property
    def epoch(self) -> int:
        """From 1; it rises with each rejoin."""
        return self._membership.epoch()

    @property
    def holders(self) -> list[int]:
        """The ranks that came to this epoch with the newest state. If none, use a checkpoint."""
        return self._membership.holders()

    @property
    def progress(self) -> int:
        """What the holders gave to `rejoin`."""
        return self._membership.progress()

    @property
    def ending(self) -> bool:
        """Whether members are to change. All learn it from one step, which did commit.

        Apply that step, save what must be saved, and rejoin or close.
        """
        return self._membership.ending()

    @property
    def leave_requested(self) -> bool:
        return self._membership.leave_requested()

    @property
    def newcomers(self) -> int:
        """Workers that an elastic job would admit at its next boundary, as of a heartbeat."""
        return self._membership.newcomers()

    @property
    def local_address(self) -> str:
        """An IP address at which the epoch's other ranks can reach this one.

        It is loopback while all share one host, so ask again in each epoch. Unavailable if no
        address leads to the other hosts.
        """
        return self._membership.local_address()

    @property
    def closed(self) -> bool:
        return self._close.closed

    def group(self, name: str, ranks: Iterable[int]) -> Group:
        """Opens a group with its own order of rounds, until the epoch ends.

        Each of `ranks` calls this with the same list. Asking again is not a round.
        """
        members = sorted(_checks.wholes_of("ranks", ranks, 32))
        native = self._membership.open_group(_checks.text("the group's name", name), members)
        group = Group(self, native, members, members.index(self.rank))
        return self._groups.setdefault((self.epoch, name), group)

    def set_key(self, key: str, value: bytes | str) -> None:
        """Sets a key of the epoch's store, once. Setting the same value again is harmless."""
        if not isinstance(value, bytes | bytearray | memoryview):
            value = _checks.text("the value", value).encode()
        self._membership.set_key(_checks.text("the key", key), bytes(value))

    def get_key(self, key: str, timeout: float = 60.0) -> bytes:
        """Waits for a rank to set the key; Unavailable after `timeout` seconds."""
        return self._membership.get_key(
            _checks.text("the key", key), _checks.milliseconds("timeout", timeout)
        )

    def watch(self, callback: Callable[[Error], object]) -> contextlib.AbstractContextManager[None]:
        """Within the block, calls `callback(error)` on a failure that finds this rank busy.

        Use it to break the tensor engine's connections. It may run on any thread, must return
        promptly, and must not call the job. The rank's next call raises the same error.
        """
        return self._notices.watch(callback)

    def rejoin(self, progress: int | None = None) -> None:
        """Returns when the next epoch has formed. Make groups and layouts again.

        Give `progress`, the steps applied, if this process holds the job's state or its shard. In
        an elastic job `rank` and `world_size` change, so no other thread may use it meanwhile.
        """
        if progress is not None and (progress := _checks.whole("progress", progress)) < 0:
            raise _checks.wrong("progress", progress, "a number of steps, or None")
        self._membership.rejoin(progress)
        self._notices.deliver()
        self._notices.alarm = None
        rank, world_size = self._membership.place()
        self._notices.rank = self._rank = rank
        self._ranks = range(world_size)

    def request_leave(self) -> None:
        """Ends the epoch at its next boundary, where this process should close the job.

        Closing then does not tell spares that the job has finished. A signal handler may call it.
        """
        self._membership.request_leave()

    def close(self) -> None:
        """Leaves the job. Ranks that then wait on this one get an OrderError.

        In an elastic job they get MembershipChanged. Spares get JobFinished once all members have
        closed it, except after `request_leave`, on an exception or on `sys.exit`.
        """
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        self._close(failing=kind is not None)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"at {self.address}"
        return f"<gradcoord.Job {self.name!r}: rank {self.rank} of {self.world_size}, {state}>"

    @property
    def _alarm(self) -> Error | None:
        return self._notices.alarm


class _Closer:
    """Apart from the job, so that it can run when the job is gone, and late in an exit."""

    def __init__(
        self, native: _native.Job, notices: Notices, host: Host | None, elastic: bool
    ) -> None:
        self._program = shutdown.Program() if elastic else None
        self.closed = False
        self._process = os.getpid()
        self._native = native
        self._notices = notices
        self._host = host

    def __call__(self, *, failing: bool | None = None) -> None:
        self.closed = True
        program, self._program = self._program, None  # It keeps the script's globals alive.
        if os.getpid() != self._process:
            return
        if program is not None:
            if failing is None:
                failing = sys.exception() is not None or program.was_cut_short()
            if failing:
                self._native.request_leave()
        self._native.close()
        self._notices.stop()
        host, self._host = self._host, None
        if host is not None:
            host.retire()
