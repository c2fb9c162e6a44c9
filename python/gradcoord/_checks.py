"""Python values as the extension takes them. What does not fit raises ArgumentError."""

import enum
import math
import numbers
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from gradcoord._errors import ArgumentError

Number = SupportsFloat
"""A Python or NumPy number, or an array of one element."""

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_Choice = TypeVar("_Choice", bound=enum.Enum)
_LONGEST_WAIT_MS = 2**42


def wrong(name: str, value: object, rule: str) -> ArgumentError:
    return ArgumentError(f"{name} is {reprlib.repr(value)}; it must be {rule}")


def _scalar(value: Any) -> object:  # noqa: ANN401
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return value.item()
    return value


def number(name: str, value: object) -> float:
    if type(value) is float:
        return value
    scalar = _scalar(value)
    if not isinstance(scalar, numbers.Real):
        raise wrong(name, value, "one real number")
    try:
        return float(scalar)
    except OverflowError:
        raise wrong(name, value, "within the range of float64") from None


def whole(name: str, value: object, bits: int = 64) -> int:
    scalar = value if type(value) is int else _scalar(value)
    if isinstance(scalar, float) and scalar.is_integer():
        scalar = int(scalar)
    if not isinstance(scalar, numbers.Integral):
        raise wrong(name, value, "a whole number")
    result = int(scalar)
    if not -(1 << bits - 1) <= result < 1 << bits - 1:
        raise wrong(name, value, f"a signed {bits}-bit integer")
    return result


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong(name, value, "a string")
    if not value.isascii() and printable(value) != value:
        raise wrong(name, value, "valid Unicode")
    return value


def texts(name: str, values: list[Any]) -> list[str]:
    try:
        "".join(values).encode()  # Far faster than looking at each.
    except (TypeError, UnicodeError):
        return [text(name, value) for value in values]
    return values


def printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def items(name: str, value: object) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise wrong(name, value, "a list")
    return list(value)


def numbers_of(name: str, values: object) -> list[float]:
    return [number(f"{name}[{i}]", value) for i, value in enumerate(items(name, values))]


def wholes_of(name: str, values: Iterable[SupportsIndex], bits: int) -> list[int]:
    return [whole(f"{name}[{i}]", value, bits) for i, value in enumerate(items(name, values))]


def choice(name: str, value: object, choices: type[_Choice]) -> _Choice:
    members = choices.__members__
    if isinstance(value, str) and value in members:
        return members[value]
    *first, last = (f'"{member}"' for member in members)
    raise wrong(name, value, f"{', '.join(first)} or {last}")


def milliseconds(name: str, seconds: object) -> int:
    value = number(name, seconds)
    if not value >= 0:
        raise wrong(name, seconds, "a number of seconds, and not negative")
    return math.ceil(min(value * 1000, _LONGEST_WAIT_MS))


def file_name(value: Path) -> str:
    if not isinstance(value, str | bytes | os.PathLike) or b"\0" in os.fsencode(value):
        raise wrong("the path", value, "a file's name")
    return os.fsdecode(value)
