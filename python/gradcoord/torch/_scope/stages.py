"""Which of model, objective or collective failed. It travels in the words of the abort."""

import contextlib
import re
from collections.abc import Iterator
from typing import Literal

from gradcoord import ArgumentError, Group
from gradcoord._errors import kind_and_text
from gradcoord.torch._ranks.guards import guarded

Stage = Literal["model", "objective", "collective"]

# A reason that names no stage comes from a plain guard inside the scope, such as a Stepper's.
_REASON = re.compile(r": (?:the (model|objective|collective) )?raised ")
_MARK = "_gradcoord_stage"


class ScopeError(ArgumentError):
    """A failure inside a scope. `ranks` and `stage` say where, and are the same on every rank.

    `stage` is "objective" for `Scope.objective` and `Scope.complete`, "collective" for one of the
    scope's collectives, and otherwise "model". On the rank at fault, `__cause__` is the original
    exception.
    """

    __module__ = "gradcoord.torch"
    stage: Stage


@contextlib.contextmanager
def in_stage(stage: Stage) -> Iterator[None]:
    """Marks an exception with the stage that it left."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_MARK, stage)  # The innermost stage holds.
        raise


@contextlib.contextmanager
def guarding_stages(group: Group) -> Iterator[None]:
    """A guard that tells the other ranks an exception's stage, and raises a ScopeError."""
    try:
        with guarded(group, _reason):
            yield
    except ArgumentError as error:
        message = str(error)
        if not isinstance(error, ScopeError) and (found := _REASON.search(message)):
            stage = found[1] or "model"
            told = f"{message[: found.start()]}: the {stage} raised {message[found.end() :]}"
            make_scope_error(error, stage, told)
        raise


def _reason(error: Exception) -> str:
    return f"the {vars(error).pop(_MARK, 'model')} raised {kind_and_text(error)}"


def make_scope_error(error: ArgumentError, stage: str, message: str) -> None:
    # In place: a guard further out knows by the object that this rank's call has been spent.
    error.__class__ = ScopeError
    error.args = (message,)
    vars(error)["stage"] = stage
