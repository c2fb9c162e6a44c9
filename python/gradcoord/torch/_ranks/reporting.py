"""Tells this process's jobs which phase it is in, and when it waits in the engine.

A process has one training thread, so each word goes to every job that torch's side has used.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcoord import Job
from gradcoord._native import Phase, Reporter
from gradcoord._progress import InPhase
from gradcoord.torch._internals import autograd, groups, stacks
from gradcoord.torch._ranks.device_clock import DeviceClock
from gradcoord.torch._ranks.lookout import Lookout

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_lookouts: dict[Reporter, Lookout] = {}
_reporters: tuple[Reporter, ...] = ()  # Replaced whole, since autograd's threads read it.
_clock: DeviceClock | None = None


def attach(job: Job) -> Lookout:
    """From now on the job hears of this thread. Again after its epoch or process group changes."""
    _hook_torch()
    if (lookout := _lookouts.get(job._reporter)) is None:
        lookout = _lookouts[job._reporter] = Lookout(job)
        weakref.finalize(job, _drop_closed).atexit = False
        _drop_closed()
    job._notices.follow_this_thread(insist=True)
    lookout.follow_process_group(job)
    return lookout


def _drop_closed() -> None:
    global _reporters
    for reporter, lookout in list(_lookouts.items()):
        if lookout.is_closed:
            _lookouts.pop(reporter, None)
    _reporters = tuple(_lookouts)


def time_on(card: torch.device) -> None:
    """From now on phases are timed on its current stream, and not by the host."""
    global _clock
    _clock = DeviceClock.of(card)


def end_step(reporter: Reporter) -> None:
    """Before a step's round. On a GPU the read pass begins by waiting for the engine's sums."""
    phase(Phase.other if _clock is None else Phase.engine)
    if _clock is not None:
        reporter.set_work(_clock.end_step())


def phase(now: Phase) -> Phase:
    """Returns the one before."""
    before = now
    if InPhase.held:
        _mark()
        return before
    for reporter in _reporters:
        before = reporter.set_phase(now)
    for lookout in list(_lookouts.values()) if now is Phase.data else ():
        lookout.note_modes()
    if _clock is not None:
        _clock.set_phase(now)
    return before


@contextlib.contextmanager
def in_phase(now: Phase) -> Iterator[None]:
    before = phase(now)
    try:
        yield
    finally:
        phase(before)


def wait_out_backward() -> None:
    """From a hook, when backward has nothing left to do but wait for other ranks."""
    if autograd.in_backward():
        phase(Phase.engine)
        autograd.after_backward(lambda: phase(Phase.other))


def before_forward(_module: nn.Module | None = None, _arguments: object = None) -> None:
    """A forward without gradients is an evaluation's or a helper's, and only shows life."""
    if torch.compiler.is_compiling():
        return
    if torch.is_grad_enabled():
        phase(Phase.forward)
    else:
        _mark()


def _mark() -> None:
    for reporter in _reporters:
        reporter.mark()


def waiting(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps a call that may wait for other ranks. If the job's failure ends it, it raises that."""

    @functools.wraps(call)
    def in_engine(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling() or not _is_training_thread():
            return call(*arguments, **keywords)
        if (site := stacks.barrier_site()) is not None:
            for lookout in list(_lookouts.values()):
                lookout.note_barrier(site)
        reporters, clock = _reporters, _clock
        for reporter in reporters:
            reporter.enter_engine()
        if clock is not None:
            clock.enter_engine()
        try:
            return call(*arguments, **keywords)
        except RuntimeError as symptom:
            for lookout in list(_lookouts.values()):
                lookout.raise_if_freed(symptom)
            raise
        finally:
            for reporter in reporters:
                reporter.leave_engine()
            if clock is not None:
                clock.leave_engine()

    return in_engine


def _is_training_thread() -> bool:
    """Or one that runs its backward. Others, such as a checkpoint's, wait beside the training."""
    thread = threading.get_ident()
    return any(each.thread == thread for each in list(_lookouts.values())) or autograd.in_backward()


def _on_optimizer(now: Phase) -> None:
    if not torch.compiler.is_compiling():
        phase(now)


@functools.cache
def _hook_torch() -> None:
    groups.wrap_waits(waiting)
    register_optimizer_step_pre_hook(lambda *_: _on_optimizer(Phase.optimizer))
    register_optimizer_step_post_hook(lambda *_: _on_optimizer(Phase.other))


def _forget() -> None:
    global _clock
    _clock = None
    _lookouts.clear()
    _drop_closed()


os.register_at_fork(after_in_child=_forget)
