"""Breaking this rank's tensor engine, and what is known of it afterwards.

Gloo raises when it is broken. NCCL only ends its waits, and leaves buffers that were never summed.
So each break notes the collectives that it cut short, and nothing may be applied that follows one.
"""

import math
import threading
import time
import weakref

import torch
import torch.distributed as dist

from gradcoord.torch._internals import groups, recorder
from gradcoord.torch._internals.recorder import Entry

_lock = threading.RLock()
_broken: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
# The groups that torch dropped when it aborted them, until it has others.
_aborted: list[dist.ProcessGroup] = []
# The back ends and ids of broken groups, whose entries stay open.
_forgotten: set[tuple[str, int]] = set()
# When this rank entered each collective that a break cut short, and was last sure of all before.
_cut_short_ns: set[int] = set()
_confirmed_ns = 0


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
        # Before any wait ends: the thread that it frees asks at once.
        _broken.update(live)
        _note_cut_short(live)
        names = {each: groups.backends(each).keys() for each in live}
        for group in live:
            if "gloo" in names[group]:
                groups.disconnect_gloo(group)
        if any(each - {"gloo"} for each in names.values()):
            _aborted[:] = live
            groups.abort_all()
        _note_cut_short(live)
        _forgotten.update((each.backend, each.group_id) for each in recorder.open_entries(live))


def _note_cut_short(live: list[dist.ProcessGroup]) -> None:
    _cut_short_ns.update(entry.entered_ns for entry in open_collectives(live))
    if live and not recorder.is_on():
        _cut_short_ns.add(time.time_ns())


def has_cut_short(before_ns: float = math.inf) -> bool:
    """Whether a break has ended a collective that was entered since `note_confirmed`."""
    if not _cut_short_ns:
        return False
    with _lock:
        return any(_confirmed_ns < entered < before_ns for entered in _cut_short_ns)


def note_confirmed() -> None:
    """The stream has run dry, and a round has then shown that no rank's engine was broken."""
    global _confirmed_ns
    _confirmed_ns = time.time_ns()
    _cut_short_ns.clear()


def wait_for_stream() -> None:
    """Returns when the collectives that the current stream waits for are over, well or not."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        torch.cuda.current_stream().synchronize()
