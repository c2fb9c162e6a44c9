"""Breaking this rank's tensor engine, and what is known of it afterwards.

Gloo raises when it is broken. NCCL only ends its waits, and leaves buffers that were never summed.
So each break notes the collectives that it cut short, and nothing may be applied that follows one.
"""

import threading
import time
import weakref

import torch.distributed as dist

from gradcoord import _native
from gradcoord.torch._internals import groups, recorder
from gradcoord.torch._internals.recorder import Entry

# NCCL's recorder learns that a collective has finished up to a second late.
RECORDER_LAG_S = 1.25

_lock = threading.RLock()
_broken: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
# The groups that torch dropped when it aborted them, until it has others.
_aborted: list[dist.ProcessGroup] = []
# The back ends and ids of broken groups, whose entries stay open.
_forgotten: set[tuple[str, int]] = set()
# The collectives that a break has cut short.
_cut_short: set[Entry] = set()
# When this rank was last sure of all its collectives, and when it last built on them for good.
_confirmed_ns = _committed_ns = 0
# Steps that wait on a stream, perhaps behind a collective.
queued_steps: set[_native.PendingStep] = set()
CUT_SHORT = "a collective was aborted, because the job has failed"


def process_groups() -> list[dist.ProcessGroup]:
    """This rank's, broken or not, with the default group first."""
    with _lock:
        if live := groups.registered():
            _aborted.clear()
        return live or list(_aborted)


def forget_aborted() -> None:
    with _lock:
        _aborted.clear()


def is_broken() -> bool:
    with _lock:
        return any(each in _broken for each in process_groups())


def unbroken_groups() -> list[dist.ProcessGroup]:
    with _lock:
        return [each for each in process_groups() if each not in _broken]


def open_collectives(among: list[dist.ProcessGroup]) -> list[Entry]:
    """Those that this rank has entered and not seen succeed, and that no break has ended."""
    with _lock:
        names = {each.group_name for each in among}
        return [
            entry
            for entry in recorder.open_entries(among)
            if entry.group_name in names and (entry.backend, entry.group_id) not in _forgotten
        ]


def break_engine() -> None:
    """Ends every pending collective of this rank, and makes later ones fail, in all its groups."""
    with _lock:
        live = groups.registered()
        _await_committed(live)
        # Before any wait ends: the thread that it frees asks at once.
        _broken.update(live)
        _note_cut_short(live)
        for step in queued_steps.copy():
            step.cancel(CUT_SHORT)
        names = {each: groups.backends(each).keys() for each in live}
        for group in live:
            if "gloo" in names[group]:
                groups.disconnect_gloo(group)
        if any(each - {"gloo"} for each in names.values()):
            _aborted[:] = live
            groups.abort_all()
        _note_cut_short(live)
        _forgotten.update((each.backend, each.group_id) for each in recorder.open_entries(live))


def _await_committed(live: list[dist.ProcessGroup]) -> None:
    """State is lost if one of these is cut short, so the recorder gets time to catch up."""
    deadline = time.monotonic() + RECORDER_LAG_S
    while time.monotonic() < deadline and any(
        each.is_silent and _confirmed_ns < each.entered_ns < _committed_ns
        for each in open_collectives(live)
    ):
        time.sleep(0.025)


def _note_cut_short(live: list[dist.ProcessGroup]) -> None:
    _cut_short.update(open_collectives(live))
    for group in () if recorder.is_on() else live:  # Any of them may be in one.
        _cut_short.update(Entry(name, "", 0, 0, time.time_ns()) for name in groups.backends(group))


def cut_short() -> list[Entry]:
    """The collectives that a break has ended, of those entered since `note_confirmed`."""
    if not _cut_short:
        return []
    with _lock:
        return [each for each in _cut_short if each.entered_ns > _confirmed_ns]


def spoilt_a_commit() -> bool:
    return any(each.entered_ns < _committed_ns for each in cut_short())


def note_confirmed() -> None:
    """The stream has run dry, and a round has then shown that no rank's engine was broken."""
    global _confirmed_ns
    _confirmed_ns = time.time_ns()
    _cut_short.clear()


def note_committed() -> None:
    """State that outlives a failure now depends on every collective so far, finished or not."""
    global _committed_ns
    _committed_ns = time.time_ns()


def wait_for_stream() -> None:
    """Returns when the collectives that this thread's streams wait for are over, well or not."""
    for stream in groups.streams():
        stream.synchronize()


def is_stream_idle() -> bool:
    return all(stream.query() for stream in groups.streams())
