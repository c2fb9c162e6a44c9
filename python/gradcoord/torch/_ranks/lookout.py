"""Looks at a training thread that has gone quiet, and frees it if its job has failed meanwhile."""

import ctypes
import logging
import threading
import time
import weakref
from types import FrameType

import torch.distributed as dist
from torch import nn

from gradcoord import Error, Job, MembershipChanged, OrderError, StallError, _native
from gradcoord.torch._internals import groups, recorder, stacks
from gradcoord.torch._internals.recorder import Entry
from gradcoord.torch._ranks import breaking, waits

_log = logging.getLogger("gradcoord")


class Lookout:
    """One for each job, which it does not keep alive. Most of it runs on the job's notices' thread.

    It concerns itself with the engine only while torch's default process group is the one whose
    ranks are the job's.
    """

    def __init__(self, job: Job) -> None:
        self._job = weakref.ref(job)
        self._notices, self._reporter = job._notices, job._reporter
        self._world: weakref.ref[dist.ProcessGroup] | None = None
        self._modules: list[weakref.ref[nn.Module]] = []
        self._trained: list[weakref.ref[nn.Module]] = []
        self._barriers: list[set[int]] = [set(), set(), set()]  # By step; the last is this one's.
        self._is_routine = False  # The last barrier.
        self._step_ended_ns = 0
        self._last_look: object = None
        self._saw_none = False
        self._freed_for: Error | None = None
        self._notices.inspect, self._notices.on_data = self._inspect, self.note_modes
        self._notices.watch_always(self._on_failure)

    @property
    def is_closed(self) -> bool:
        return (job := self._job()) is None or job.closed

    @property
    def thread(self) -> int:
        return self._notices.native.thread

    def follow_process_group(self, job: Job) -> None:
        world = next(iter(groups.registered()), None)
        if world is not None and (world.rank(), world.size()) == (job.rank, job.world_size):
            self._world = weakref.ref(world)

    def note_step(self, modules: list[weakref.ref[nn.Module]]) -> None:
        self._modules, self._step_ended_ns = modules, time.time_ns()
        self._barriers = [*self._barriers[1:], set()]
        self.note_modes()

    def note_modes(self) -> None:
        """A module that is in training mode now, and later is not, is being evaluated."""
        # Not by its truth: a compiled module may refuse `len`, and an empty container is false.
        self._trained = [m for m in self._modules if getattr(m(), "training", False)]

    def note_barrier(self, site: int) -> None:
        """One that the last two steps had too is part of the step, and no wait for a long task."""
        self._is_routine = all(site in each for each in self._barriers[:-1])
        self._barriers[-1].add(site)

    def raise_if_freed(self, symptom: BaseException) -> None:
        if (error := self._freed_for) is not None and error is self._notices.alarm:
            raise error from symptom

    def _groups(self) -> list[dist.ProcessGroup]:
        live = breaking.unbroken_groups()
        return live if live and self._world is not None and live[0] is self._world() else []

    def _inspect(self, sighting: _native.Sighting, frames: list[FrameType]) -> None:
        sighting.phase = stacks.phase_of(frames)
        sighting.at_barrier = stacks.at_barrier(frames) and not self._is_routine
        if stacks.awaits_a_save(frames):
            sighting.phase = _native.Phase.checkpoint
        if not all(getattr(each(), "training", True) for each in self._trained):
            sighting.phase = _native.Phase.evaluation
        if not (live := self._groups()) or live[0].size() == 1:
            return
        entered = {each.group_name: groups.collectives_entered([each]) for each in live}
        sighting.entered = {name: count for name, count in entered.items() if count is not None}
        # The recorder takes milliseconds to read, so that is done only for a thread that stays put.
        earlier, self._last_look = self._last_look, (sighting.marks, sighting.place, entered)
        in_engine = self._reporter.in_engine()
        if earlier != self._last_look:
            self._saw_none = False
            if not in_engine:
                return
        entries = [] if self._saw_none else breaking.open_collectives(live)
        self._saw_none = not entries
        sighting.sees_waits = recorder.sees_all(live) or not stacks.in_wait(frames)
        is_blocked = in_engine or stacks.in_torch(frames)
        waited = self._awaited(entries, is_blocked=is_blocked, in_engine=in_engine)
        if waited:
            entry = min(waited, key=lambda each: each.entered_ns)
            group = next(each for each in live if each.group_name == entry.group_name)
            is_alone = all(each.group_name == entry.group_name for each in waited if not each.place)
            ranks = dist.get_process_group_ranks(group) if is_alone and group is not live[0] else []
            number = entry.place if is_alone and is_blocked else 0
            sighting.collective = _native.OpenCollective(
                entry.group_name, ranks, number, entry.call
            )
        elif not recorder.is_on():
            sighting.sees_waits = False

    def _awaited(self, entries: list[Entry], *, is_blocked: bool, in_engine: bool) -> list[Entry]:
        """Those that the training thread may be waiting for. On a GPU it can do so anywhere."""
        # Autograd's threads are not Python's own.
        beside = {
            each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")
        }
        beside.discard(self.thread)

        def counts(entry: Entry) -> bool:
            if entry.place:
                return is_blocked or entry.is_silent
            # Gloo's sends and receives stay open until someone waits for them.
            return entry.entered_ns > self._step_ended_ns and (in_engine or entry.is_silent)

        return [each for each in entries if each.thread not in beside and counts(each)]

    def _on_failure(self, error: Error) -> None:
        if isinstance(error, StallError | OrderError | MembershipChanged):
            threading.Thread(
                target=self._free, args=(error,), name="gradcoord-freeing", daemon=True
            ).start()

    def _free(self, error: Error) -> None:
        """Until the rank has heard of the failure. A guard or an open window does this itself."""
        suspects = waits.Suspects(self.thread, may_guess=False)
        while not self.is_closed and self._notices.unheard is error and self._groups():
            if waits.is_watching():
                suspects.clear()
            elif suspects.any_stuck():
                _log.error("%s: %s", type(error).__name__, error)
                self._freed_for = error
                if any(each.is_silent for each in breaking.open_collectives(self._groups())):
                    _raise_in(self.thread, error)
                breaking.break_engine()
            time.sleep(2 * waits.POLL_S)


def _raise_in(thread: int, error: Error) -> None:
    """An abort ends NCCL's wait with no exception, and what it leaves must not be used."""

    def __init__(self: Error) -> None:
        type(error).__init__(self, str(error), error.ranks)

    kind = type(
        type(error).__name__, (type(error),), {"__init__": __init__, "__module__": "gradcoord"}
    )
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))
