"""Failing together: gets a rank out of the tensor engine when a peer will never come."""

import contextlib
import datetime
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gradcoord import ArgumentError, Error, Group, Job
from gradcoord._errors import kind_and_text
from gradcoord.torch._job import default_job

# After a failure, a collective that stays unfinished this long is taken to wait for a failed rank.
_PATIENCE_S = 0.5
# Where torch records no collectives, a rank that stays in the block this long is taken to wait.
_BLIND_PATIENCE_S = 5.0
_POLL_S = 0.05
_UNUSED_TAG = 2**31 - 1

_breaking = threading.RLock()
_broken_groups: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
_aborted = threading.Event()  # torch's abort has been used, which also destroys the groups.
# A collective that failed stays unfinished in torch's record, which outlives its process group.
_forgotten: set[tuple[str, int]] = set()


def guard(group: Group | None = None) -> contextlib.AbstractContextManager[None]:
    """Makes a failure inside the block a failure on every rank of `group`, by default the job.

    An exception on one rank takes the place of that rank's next round. A peer that waits for it
    in a collective of torch.distributed is brought out, and raises the same error, with its own
    exception as the cause. The process groups are broken only if a rank does wait in one;
    `engine_intact` says whether that happened. Rounds inside the block should be `group`'s.
    """
    return guarded(checked_group(group), lambda error: f"raised {kind_and_text(error)}")


def engine_intact(group: Group | None = None) -> bool:
    """After a failure, whether every rank's process groups still work. It is one round."""
    group = checked_group(group)
    _settle()
    live = _process_groups()
    broken = any(each in _broken_groups for each in live) or (_aborted.is_set() and not live)
    return not group.all_reduce([float(broken)], "max", tag="engine_intact")[0]


def checked_group(group: Group | None) -> Group:
    if group is None:
        return default_job()
    if not isinstance(group, Group):
        raise ArgumentError(
            f"`group` is a {type(group).__name__}; it must be a gradcoord job or group, such as "
            "`gradcoord.torch.default_job()`"
        )
    return group


@contextlib.contextmanager
def guarded(group: Group, reason: Callable[[Exception], str]) -> Iterator[None]:
    """`guard`, with the words in which a rank's own exception is told to the others."""
    earlier = group._failure
    try:
        with _Lookout(group.job).watching():
            yield
    except Exception as error:
        try:
            if group._failure is not earlier and _stems_from(error, group._failure):
                raise
            try:
                group.abort(reason(error))
            except Error as failure:
                raise failure from error
        finally:
            # Not before the abort: peers must hear of the cause ahead of its symptom.
            _settle()
    except KeyboardInterrupt as interrupt:
        # The caller may catch it and live on, so peers cannot count on hearing of its death.
        told = vars(interrupt).setdefault("_gradcoord_told", [])  # Guards nest.
        if group not in told:
            told.append(group)
            with contextlib.suppress(Error):
                group.abort("it was interrupted")
        _settle()
        raise


def _stems_from(error: BaseException | None, origin: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if error is origin:
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


class _Lookout:
    """While the job has a failure that this rank has not fetched, looks for a blocked collective.

    One look is not enough: the rank may be computing, and enter the engine later.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with self._job.watch(self._start):
                if self._job._alarm is not None:
                    self._start(self._job._alarm)
                yield
        finally:
            with self._lock:
                self._stop.set()
            if self._thread is not None:
                self._thread.join()

    def _start(self, _: Error) -> None:
        with self._lock:
            if self._thread is None and not self._stop.is_set():
                self._thread = threading.Thread(
                    target=self._look, name="gradcoord-guard", daemon=True
                )
                self._thread.start()

    def _look(self) -> None:
        since: dict[object, float] = {}
        while not self._stop.wait(_POLL_S):
            if self._job._alarm is None:
                since = {}
                continue
            now = time.monotonic()
            unfinished = _unfinished()
            suspects = {None} if unfinished is None else unfinished
            since = {each: since.get(each, now) for each in suspects}
            patience = _BLIND_PATIENCE_S if unfinished is None else _PATIENCE_S
            if any(now - start >= patience for start in since.values()):
                _break_engine()
                since = {}


def _settle() -> None:
    """Breaks the engine if a collective is left over, which the next one would be mixed with."""
    deadline = time.monotonic() + _PATIENCE_S
    while _unfinished():
        if time.monotonic() >= deadline:
            return _break_engine()
        time.sleep(_POLL_S)


def _process_groups() -> list[dist.ProcessGroup]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    return list(dist.distributed_c10d._world.pg_map)


def _backends(process_group: dist.ProcessGroup) -> dict[str, Any]:
    backends = map(process_group._get_backend, process_group._device_types)
    return {backend.name(): backend for backend in backends}


def _records(process_groups: list[dist.ProcessGroup]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The active entries of torch's flight recorders, of which each back end has its own."""
    c10d: Any = torch._C._distributed_c10d
    names = {name for each in process_groups for name in _backends(each)}
    for name in names:
        dumps = {name: c10d._dump_fr_trace(True, False, True, name)}
        if "nccl" in name:
            dumps["native nccl"] = c10d._dump_nccl_trace(True, False, True)
        for recorder, dump in dumps.items():
            for entry in pickle.loads(dump).get("entries", ()):
                yield recorder, entry


def _recording() -> bool:
    if not hasattr(torch._C._distributed_c10d, "FlightRecorderHook"):
        return False
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return not size or int(size) > 0


def _unfinished() -> set[object] | None:
    """The collectives that this rank has begun and not seen succeed; None if torch cannot say."""
    with _breaking:
        live = [each for each in _process_groups() if each not in _broken_groups]
        if not live:
            return set()
        if not _recording():
            return None
        names = {each.group_name for each in live}
        return {
            (recorder, entry["record_id"])
            for recorder, entry in _records(live)
            if not entry["retired"]
            and entry["process_group"][0] in names
            and (recorder, entry["pg_id"]) not in _forgotten
        }


def _break_engine() -> None:
    """Makes every pending and later collective of this rank fail, in all its process groups."""
    with _breaking:
        live = _process_groups()
        names: set[str] = set()
        for process_group in live:
            backends = _backends(process_group)
            names.update(backends)
            if "gloo" in backends:
                interfaces = len(getattr(backends["gloo"].options, "_devices", ())) or 1
                _disconnect_gloo(process_group, interfaces)
            _broken_groups.add(process_group)
        if _recording():
            _forgotten.update((recorder, entry["pg_id"]) for recorder, entry in _records(live))
        if names - {"gloo"}:
            _aborted.set()
            # Aborts all communicators in one NCCL group call; one by one, they can deadlock.
            dist.distributed_c10d._abort_process_group()


def _disconnect_gloo(process_group: dist.ProcessGroup, interfaces: int) -> None:
    # Gloo's abort() does nothing. But when a receive times out, Gloo closes every connection of
    # that group and fails all that waits on them. Each interface has connections of its own,
    # chosen by the tag, and a receive from a peer that is already gone never gets to time out.
    peers = (peer for peer in range(process_group.size()) if peer != process_group.rank())
    for peer in peers:
        for tag in range(_UNUSED_TAG, _UNUSED_TAG - interfaces, -1):
            with contextlib.suppress(RuntimeError):
                receive = process_group.recv([torch.empty(1, device="cpu")], peer, tag)
                receive.wait(datetime.timedelta(milliseconds=1))
