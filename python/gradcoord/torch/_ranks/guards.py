"""Failing together: a failure on one rank is a failure on all, also on those inside the engine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradcoord import ArgumentError, Error, Group
from gradcoord._errors import causes, raised, source_of
from gradcoord.torch import _internals
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._ranks import breaking, reporting, waits
from gradcoord.torch._ranks.jobs import default_job


def guard(group: Group | None = None) -> contextlib.AbstractContextManager[None]:
    """Makes a failure inside the block a failure on every rank of `group`, by default the job.

    An exception on one rank takes the place of that rank's next round. A peer that waits for it
    in a collective of torch.distributed is brought out, and raises the same error, with its own
    exception as the cause. The process groups are broken only if a rank does wait in one;
    `engine_intact` says whether that happened. Rounds inside the block should be `group`'s.

    NCCL's collectives are only queued, so on a GPU the block waits for the current stream before
    an optimizer's step and at its end, and raises there if one was aborted.

    The same wait comes before `clip_grad_norm_`. An update by hand with neither before it may be
    applied before the block raises.

    Guards nest. A rank that finishes the block without a round gets the error from its next call. A
    KeyboardInterrupt aborts too, and stays what it is on its own rank. A rank's death brings its
    peers out with MembershipChanged.

    torch's flight recorder tells whether a collective is stuck. Where it cannot, the engine is
    broken if a rank is still in the block 5 s after it heard of the failure. Gloo is broken by
    letting a receive time out, since its `abort` does nothing. That does not end a `recv` with no
    `src`, or a `monitored_barrier`. NCCL is aborted, which drops all of torch's process groups.
    Nothing can abort a communicator that is still forming.
    """
    return _guarding_updates(checked_group(group))


def engine_intact(group: Group | None = None) -> bool:
    """After a failure, whether every rank's process groups still work. It is one round.

    After an error that needs a rejoin, call it after `job.rejoin()`. If it is false, call
    `destroy_process_group` if torch is still initialised, and `init_process_group` on a fresh
    store, since the old one holds stale addresses. A job from `connect` outlives the engine, and
    `default_job` connects again by itself. A gradient may be half summed.
    """
    group = checked_group(group)
    waits.settle()
    return not group.all_reduce([float(breaking.is_broken())], "max", tag="engine_intact")[0]


def checked_group(group: Group | None) -> Group:
    _internals.check()
    if group is None:
        group = default_job()
    if not isinstance(group, Group):
        raise ArgumentError(
            f"`group` is a {type(group).__name__}; it must be a gradcoord job or group, such as "
            "`gradcoord.torch.default_job()` or its `group(name, ranks)`"
        )
    reporting.attach(group.job)
    return group


def complete_collectives() -> None:
    """Inside `guarded`: waits for those that are queued, and raises if one was aborted."""
    breaking.wait_for_stream()
    waits.refuse_cut_short()


def confirm_collectives(group: Group, tag: str) -> None:
    """As `complete_collectives`, on every rank: a peer's abort can spoil this rank's sum too."""
    complete_collectives()
    group.barrier(tag)
    breaking.note_confirmed()


@not_compiled
def _before_update(
    _: object, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    complete_collectives()
    closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
    if not callable(closure):
        return None

    def completed() -> object:  # It runs a backward of its own, inside the optimizer's step.
        loss = closure()
        complete_collectives()
        return loss

    if "closure" in keywords:
        return arguments, keywords | {"closure": completed}
    return (arguments[0], completed, *arguments[2:]), keywords


@contextlib.contextmanager
def _guarding_updates(group: Group) -> Iterator[None]:
    with guarded(group), register_optimizer_step_pre_hook(_before_update):
        yield
        complete_collectives()


def guarded_unless_alone(group: Group) -> contextlib.AbstractContextManager[None]:
    """A lone process keeps its own exception, such as the one that shows a lack of memory."""
    return guarded(group) if group.world_size > 1 else contextlib.nullcontext()


@contextlib.contextmanager
def guarded(
    group: Group,
    reason: Callable[[Exception], str] = raised,
) -> Iterator[None]:
    """`guard`, but it never waits for a device. `reason` words an exception for the other ranks."""
    earlier = group._last_failure()
    try:
        with waits.watching(group.job):
            yield
    except Exception as error:
        try:
            if (last := group._last_failure()) is not earlier and last in causes(error):
                raise
            try:
                group._abort(reason(error), source_of(error))
            except Error as failure:
                raise failure from error
        finally:
            # Not before the abort: peers must hear of the cause ahead of its symptom.
            waits.settle()
    except KeyboardInterrupt as interrupt:
        # The caller may catch it and live on, so peers cannot count on hearing of its death.
        told = vars(interrupt).setdefault("_gradcoord_told", [])  # Guards nest.
        if group not in told:
            told.append(group)
            with contextlib.suppress(Error):
                group.abort("it was interrupted")
        waits.settle()
        raise
