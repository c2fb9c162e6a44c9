"""Checks that torch has the names that gradcoord relies on."""

from typing import NoReturn

import torch

from gradcoord import ArgumentError

OLDEST, NEWEST = "2.11", "2.16"


def check_release() -> None:
    if torch.__version__ < f"{OLDEST}.dev0":
        _refuse("is too old")


def require(owner: object, names: str) -> None:
    """`names` are attributes of `owner`, or dotted paths to them, with spaces between."""
    for path in names.split():
        found = owner
        for name in path.split("."):
            if not hasattr(found, name):
                label = (found if hasattr(found, "__name__") else type(found)).__name__
                _refuse(f"has no {label}.{name}")
            found = getattr(found, name)


def has(owner: object, name: str, *, since: str) -> bool:
    """Whether `owner` has a name that came in release `since`. To lack it later is an error."""
    if hasattr(owner, name):
        return True
    if torch.__version__ >= since:
        require(owner, name)
    return False


def _refuse(problem: str) -> NoReturn:
    raise ArgumentError(
        f"torch {torch.__version__} {problem}. gradcoord needs a release of torch from {OLDEST} "
        f"to {NEWEST}"
    )
