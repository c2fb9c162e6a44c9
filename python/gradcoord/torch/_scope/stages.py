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
    """A failure inside a scope. `ranks` and `stage` say where, and are the same on every rank."""

    __module__ = "gradcoord.torch"
    stage: Stage


class Stages:
    """Marks exceptions with the stage that they left, and tells that to the other ranks."""

    def __init__(self, group: Group) -> None:
        self.group = group

    @contextlib.contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            vars(error).setdefault(_MARK, stage)  # The innermost stage holds.
            raise

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            with guarded(self.group, _reason):
                yield
        except ArgumentError as error:
            message = str(error)
            if not isinstance(error, ScopeError) and (found := _REASON.search(message)):
                stage = found[1] or "model"
                told = f"{message[: found.start()]}: the {stage} raised {message[found.end() :]}"
                _make_scope_error(error, stage, told)
            raise


def blame_objective(error: ArgumentError) -> None:
    """For a round that every rank knows to be the objective's."""
    _make_scope_error(error, "objective", f"the objective is wrong: {error}")


def _reason(error: Exception) -> str:
    return f"the {vars(error).pop(_MARK, 'model')} raised {kind_and_text(error)}"


def _make_scope_error(error: ArgumentError, stage: str, message: str) -> None:
    # In place: a guard further out knows by the object that this rank's call has been spent.
    error.__class__ = ScopeError
    error.args = (message,)
    vars(error)["stage"] = stage
