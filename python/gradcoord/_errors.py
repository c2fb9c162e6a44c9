"""The errors, as docs/reference/errors.md describes them."""

import re
from collections.abc import Iterable

from gradcoord import _native


class Error(Exception):
    """Any failure of gradcoord's. `ranks` lists the job's ranks at fault, ascending."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        # Whatever a name or a path has put in it, a message is only text.
        super().__init__(_native.printable(str(message).encode(errors="backslashreplace")))
        self.ranks: list[int] = list(ranks)
        """The job's ranks at fault, ascending."""


class ArgumentError(Error):
    """One rank's bad argument or gradient, or its abort. The next call works."""


class LayoutError(Error):
    """A declaration that does not hold. The next call works."""


class ReplicaError(Error):
    """Copies of a partition that differ. The next call works."""


class BalanceError(Error):
    """Gradients that are not what backward produced. The next call works."""


class OrderError(Error):
    """Calls that differ between ranks, a deadlock, or a rank that left early. Rejoin."""


class StallError(Error):
    """A live rank hung while the others waited for it. Rejoin."""


class MembershipChanged(Error):
    """A rank died, fell silent or rejoined, or an elastic job's members changed. Rejoin."""


class JoinError(Error):
    """This process cannot take that rank of that job."""


class JobFinished(Error):
    """The members of an elastic job have finished it, and this process is not needed."""


class AuthError(Error):
    """The token is missing, malformed or wrong."""


class Unavailable(Error):
    """No coordinator, epoch or key in time. A pending round's outcome is unknown."""


# Those after which the job's next round works.
PASSING = (ArgumentError, LayoutError, ReplicaError, BalanceError)


def describe(error: BaseException) -> str:
    """A local failure as the reason that other ranks are given."""
    return str(error) if isinstance(error, ArgumentError) else kind_and_text(error)


def kind_and_text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:  # The peers must hear of the failure whatever its __str__ does.
        text = ""
    return type(error).__name__ + (f": {text}" if text else "")


def what_differs(error: ReplicaError) -> str:
    """The coordinator's finding, without its advice, which is for gradients."""
    return "copies of " + str(error).partition(", copies of ")[2].partition(". ")[0]


def causes(error: BaseException | None, *, implicit: bool = False) -> list[BaseException]:
    """`error`, what it was raised from, and so on. With `implicit`, also what it interrupted."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ or (error.__context__ if implicit else None)
    return list(chain.values())


def raised(error: BaseException) -> str:
    """For other ranks. What it was raised from comes first, since a long message is cut short."""
    first = causes(error)[-1]
    if first is error or isinstance(error, Error):
        text = kind_and_text(error)
    else:
        text = f"{kind_and_text(first)}, and from it {kind_and_text(error)}"
    return "raised " + re.sub(r"\s*\n(?:\s|[-=]{8,})*", " ", text[:4096]).rstrip()


def source_of(error: BaseException) -> _native.FailureSource:
    """Gloo's errors are plain RuntimeErrors, which only their words tell from others."""
    error = causes(error)[-1]
    text = kind_and_text(error)
    is_engines = type(error).__name__ in ("DistBackendError", "DistNetworkError") or (
        isinstance(error, RuntimeError) and "gloo/transport/" in text
    )
    if not is_engines:
        return _native.FailureSource.own
    timed_out = re.search(r"Timed out waiting \d\d+ms for (send|recv)|operation timeout", text)
    return _native.FailureSource.engine_timeout if timed_out else _native.FailureSource.engine


# Tracebacks then show the names that users catch.
for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = "gradcoord"
