"""The job that gradcoord.torch uses when it is given none."""

import contextlib
import hashlib
import os
import threading
import weakref
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.constants import default_pg_timeout

from gradcoord import _native
from gradcoord._connect.joining import connect, join
from gradcoord._connect.mailbox import Mailbox
from gradcoord._connect.naming import default_options, name_after_group
from gradcoord._errors import JoinError
from gradcoord._job import Job, all_jobs
from gradcoord.torch._ranks import reporting
from gradcoord.torch._ranks.breaking import process_groups


def default_process_group() -> ProcessGroup | None:
    """torch's. Aborting NCCL drops it, but its jobs must go on until there is another."""
    return dist.group.WORLD if dist.is_initialized() else next(iter(process_groups()), None)


class _Jobs:
    """The jobs that were made under one default process group, or under none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.by_ranks: dict[tuple[int, ...] | None, Job] = {}  # None is for all ranks.
        self._under: object = None  # A weak reference: destroy_process_group must free the group.

    def get(self, ranks: tuple[int, ...] | None) -> Job:
        group = default_process_group()
        under = None if group is None else weakref.ref(group)
        with self._lock:
            if under != self._under:
                while self.by_ranks:
                    self.by_ranks.popitem()[1].close()
                self._under = under
            job = self.by_ranks.get(ranks)
            if job is None or job.closed:
                job = self.by_ranks[ranks] = _connect(group, ranks)
                reporting.attach(job)
            return job


_jobs = _Jobs()
_elastic: list[Job] = []


def default_job() -> Job:
    """This process's job over torch's default process group, or alone if there is none.

    The first call connects, so every rank makes it. So does the first after the job is closed or
    the process group is replaced. Inside `run_elastic` it is the elastic job.

    Ranks may come to that call 30 minutes apart. With GRADCOORD_ADDRESS set, it is the job that
    this process has already joined there, if there is one.
    """
    if _elastic:
        return _elastic[-1]
    return _joined_by_caller() or _jobs.get(None)


@contextlib.contextmanager
def as_default(job: Job) -> Iterator[None]:
    _elastic.append(job)
    try:
        yield
    finally:
        _elastic.remove(job)


def job_over(ranks: tuple[int, ...]) -> Job:
    """As default_job, for some of torch's ranks, ascending. Only they call it.

    A rank's number in the job is its place in `ranks`.
    """
    group = default_process_group()
    return default_job() if group is None or len(ranks) == group.size() else _jobs.get(ranks)


def _place() -> tuple[int, int]:
    group = default_process_group()
    return _native.launcher_place() if group is None else (group.rank(), group.size())


def _connect(group: ProcessGroup | None, ranks: tuple[int, ...] | None) -> Job:
    rank, world_size = _place()
    if world_size == 1:
        return connect(world_size=1)
    if group is None:
        raise JoinError(
            f"the launcher started {world_size} ranks, but torch has no process group. Call "
            "init_process_group first. To train alone, pass job=gradcoord.connect(world_size=1)"
        )
    options = default_options()
    name_after_group(options, group)
    options.job = options.job_name()
    if ranks is not None:
        options.job += f".ranks-{ranks[0]}-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:8]}"
        rank, world_size = ranks.index(rank), len(ranks)
    options.rank, options.world_size = rank, world_size
    # The caller chose no timeout, so ranks may come as far apart as torch would let them.
    patience_s = default_pg_timeout.total_seconds()
    mailbox = Mailbox(group.get_group_store(), f"job/{options.job}", rank, world_size, patience_s)
    if options.address:
        mailbox.exchange("here", lambda _: "")
    return join(options, lambda: mailbox)


def _joined_by_caller() -> Job | None:
    """The caller's own connection, whose rank the coordinator would not give twice."""
    defaults = _native.Options()
    if not defaults.address:
        return None
    wanted = (defaults.address, defaults.job, *_place())
    for job in list(all_jobs):
        name = job.name if job._is_named else ""
        same = (job.address, name, job.rank, job.world_size) == wanted
        if same and not job.closed and job is not _jobs.by_ranks.get(None):
            return job
    return None


def _forget() -> None:
    global _jobs
    _jobs = _Jobs()


os.register_at_fork(after_in_child=_forget)
