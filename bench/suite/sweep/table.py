"""The form of a row."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gradcoord

Work = Callable[[], Any]
Pair = tuple[Work, Work]
"""Ours and the plain way. Unless the plain way returns None, both must return the same numbers."""


class Place(NamedTuple):
    """What a row may use."""

    job: gradcoord.Job
    folder: Path


class Row(NamedTuple):
    calls: str
    peer: str
    unit: str
    small: int
    usual: int
    make: Callable[[int, Place], Pair]
    ranks: int


ROWS: list[Row] = []


def row(
    calls: str, peer: str, unit: str, small: int, usual: int, *, ranks: int = 1
) -> Callable[[Callable[[int, Place], Pair]], None]:
    """Adds a function that makes the work of any size. It also gets ten times the usual size."""
    return lambda make: ROWS.append(Row(calls, peer, unit, small, usual, make, ranks))
