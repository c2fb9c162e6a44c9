"""Watches for a rank that waits in the engine for a peer that has failed, and brings it out."""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from gradcoord import Error, Job, _native
from gradcoord.torch._internals import recorder
from gradcoord.torch._ranks import breaking

# After a failure, a collective is stuck once it has been seen open for this long,
_PATIENCE_S = 0.25
# and is this old, or on NCCL as old as its recorder's lag.
_GLOO_AGE_S = 0.5
# Where a wait may go unrecorded, a rank that stays in the block this long is taken to wait.
_BLIND_PATIENCE_S = 5.0
POLL_S = 0.025

_watched: list[Job] = []


@contextlib.contextmanager
def watching(job: Job, *, is_guard: bool = True) -> Iterator[None]:
    """Within the block, breaks the engine if the job has failed and a collective is stuck."""
    waiter, stop = threading.get_ident(), threading.Event()
    watchers: list[threading.Thread] = []

    def look() -> None:
        # One look is not enough: the rank may be computing, and enter the engine later.
        suspects = Suspects(waiter)
        while not stop.wait(POLL_S):
            if job._notices.alarm is None:  # The rank has fetched the failure.
                suspects.clear()
            elif suspects.any_stuck():
                breaking.break_engine()

    def start(_: Error) -> None:
        if not watchers:  # If two calls race, a second watcher does no harm.
            watcher = threading.Thread(target=look, name="gradcoord-guard", daemon=True)
            watcher.start()
            watchers.append(watcher)

    listed = _watched if is_guard else []
    listed.append(job)
    try:
        with job.watch(start):
            if job._notices.alarm is not None:
                start(job._notices.alarm)
            yield
    finally:
        listed.remove(job)
        stop.set()
        # The collector may close a block on any thread, which may hold what a watcher wants.
        for watcher in () if isinstance(sys.exception(), GeneratorExit) else watchers:
            watcher.join()


class Queued:
    """Watches as `watching` does, for a step that was just queued, until it has been waited for."""

    def __init__(self, job: Job, step: _native.PendingStep) -> None:
        self.step = step
        self._undo = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._undo.close)
        if job.world_size == 1 or step.ready():
            return
        self._undo.enter_context(watching(job, is_guard=False))
        breaking.queued_steps.add(step)
        self._undo.callback(breaking.queued_steps.discard, step)
        if breaking.cut_short() and breaking.is_broken():  # Before it was listed.
            step.cancel(breaking.CUT_SHORT)

    def wait(self) -> tuple[Any, ...]:
        try:
            return self.step.wait()
        finally:
            self.close()


def is_watching() -> bool:
    return bool(_watched)


def refuse_cut_short(*, has_failed: bool = False) -> None:
    """In such a block, after a wait for the stream: if a break ended it, raises as Gloo would.

    A round that `has_failed` has taken the job's alarm with it.
    """
    has_failed = has_failed or any(job._notices.alarm for job in _watched)
    if has_failed and breaking.cut_short() and breaking.is_broken():
        raise dist.DistBackendError(breaking.CUT_SHORT)


def settle() -> None:
    """Breaks the engine if a collective is left over, which the next one would be mixed with."""
    suspects, caught_up = Suspects(None), time.monotonic() + breaking.RECORDER_LAG_S
    while (is_stuck := suspects.any_stuck()) or suspects:
        # If the stream waits for none of them, an old one may only just have finished.
        may_be_stale = any(isinstance(each, recorder.Entry) and each.is_silent for each in suspects)
        if is_stuck and not (
            may_be_stale and time.monotonic() < caught_up and breaking.is_stream_idle()
        ):
            return breaking.break_engine()
        time.sleep(POLL_S)


class Suspects(dict[object, float]):
    """What this rank may be waiting in, each with the time at which it counts as stuck."""

    def __init__(self, thread: int | None, *, may_guess: bool = True) -> None:
        self._may_guess = may_guess
        self._thread = thread

    def any_stuck(self) -> bool:
        """Looks again."""
        live, now = breaking.unbroken_groups(), time.monotonic()
        patience: dict[object, float] = {}
        for entry in breaking.open_collectives(live):
            age_s = max(time.time_ns() - entry.entered_ns, 0) / 1e9
            old_s = breaking.RECORDER_LAG_S if entry.is_silent else _GLOO_AGE_S
            patience[entry] = max(_PATIENCE_S, old_s - age_s)
        if live and self._thread is not None and not recorder.sees_all(live):
            if self._may_guess:
                patience[None] = _BLIND_PATIENCE_S
            if (call := recorder.waiting_call(self._thread)) is not None:
                patience[call] = _GLOO_AGE_S
        due = {each: self.get(each, now + wait_s) for each, wait_s in patience.items()}
        self.clear()
        self.update(due)
        return any(now >= each for each in due.values())
