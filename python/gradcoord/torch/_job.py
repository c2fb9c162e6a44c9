"""The job that gradcoord.torch uses when it is given none."""

import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable

from gradcoord import _exit, _native
from gradcoord._connect import (
    TIMEOUT_S,
    connect,
    default_name,
    default_process_group,
    join,
    variable,
)
from gradcoord._errors import JoinError
from gradcoord._job import Job
from gradcoord._messengers import OverStore


class _Jobs:
    """The jobs that were made under one default process group, or under none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_ranks: dict[tuple[int, ...] | None, Job] = {}
        self._group: weakref.ref[object] | None = None  # destroy_process_group must free it.

    def get(self, ranks: tuple[int, ...] | None, make: Callable[[], Job]) -> Job:
        group = default_process_group()
        with self._lock:
            if (self._group is not None) if group is None else not self._is_under(group):
                while self._by_ranks:
                    self._by_ranks.popitem()[1].close()
                self._group = None if group is None else weakref.ref(group)
            job = self._by_ranks.get(ranks)
            if job is None or job.closed:
                job = self._by_ranks[ranks] = make()
            return job

    def _is_under(self, group: object) -> bool:
        return self._group is not None and self._group() is group


_jobs = _Jobs()


def default_job() -> Job:
    """This process's job over torch's default process group, or alone if there is none.

    The first call connects, so every rank makes it. So does the first after the job is closed or
    the process group is replaced.
    """
    return _jobs.get(None, _connect_all)


def job_over(ranks: tuple[int, ...]) -> Job:
    """As default_job, for some of torch's ranks, ascending. Only they call it.

    A rank's number in the job is its place in `ranks`.
    """
    group = default_process_group()
    if group is None or len(ranks) == group.size():
        return default_job()
    rank = ranks.index(group.rank())

    def make() -> Job:
        digest = hashlib.sha256(repr(ranks).encode()).hexdigest()[:8]
        name = f"{default_name()}.ranks-{ranks[0]}-{digest}"
        messenger = functools.partial(OverStore, name, rank, len(ranks), TIMEOUT_S)
        timeout_ms = int(TIMEOUT_S * 1000)
        return join(variable("ADDRESS"), name, rank, len(ranks), None, timeout_ms, messenger)

    return _jobs.get(ranks, make)


def _connect_all() -> Job:
    group = default_process_group()
    place = _native.launcher_place() if group is None else (group.rank(), group.size())
    if group is None and place[1] > 1:
        raise JoinError(
            f"the launcher started {place[1]} ranks, but torch has no process group. Call "
            "init_process_group first. To train alone, pass job=gradcoord.connect(world_size=1)"
        )
    return _already_joined(place) or connect()


def _already_joined(place: tuple[int, int]) -> Job | None:
    """The caller's own connection, whose rank the coordinator would not give twice."""
    wanted = (variable("ADDRESS"), default_name(), *place)
    for job in list(_exit.jobs):
        if not job.closed and (job.address, job.name, job.rank, job.world_size) == wanted:
            return job
    return None


def _forget() -> None:
    global _jobs
    _jobs = _Jobs()


os.register_at_fork(after_in_child=_forget)
