"""Python values as the extension takes them. What does not fit raises ArgumentError.

A size is checked before anything is copied, since a gradient given by mistake may fill the memory.
"""

import contextlib
import enum
import functools
import itertools
import math
import numbers
import os
import reprlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, TypeVar

from gradcoord import _native
from gradcoord._errors import ArgumentError

Number = SupportsFloat
"""A Python or NumPy number, or an array of one element."""

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_Choice = TypeVar("_Choice", bound=enum.Enum)
_LONGEST_WAIT_MS = 2**42
_LONGEST_SHOWN = 1000


class _Brief(reprlib.Repr):
    """reprlib would sort a whole dict, or spell out a whole `bytes`, before it cut the text."""

    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, int) and x.bit_length() > 8 * _LONGEST_SHOWN:
            return f"<int of {x.bit_length()} bits>"
        if not isinstance(x, str) and (size := _size(x)) > _LONGEST_SHOWN:
            return f"<{type(x).__name__} of {size} elements>"
        return super().repr1(x, level)


def _size(value: Any) -> int:  # noqa: ANN401
    """Its elements, as far as that is known without reading them."""
    try:
        return int(math.prod(value.shape) if hasattr(value, "shape") else len(value))
    except OverflowError:  # The length of a range.
        return sys.maxsize
    except Exception:
        return 0


def wrong(name: str, value: object, rule: str) -> ArgumentError:
    return ArgumentError(f"{name} is {_Brief().repr(value)}; it must be {rule}")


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
    if type(value) is int:
        result = value
    else:
        scalar = _scalar(value)
        if isinstance(scalar, float) and scalar.is_integer():
            scalar = int(scalar)
        if not isinstance(scalar, (int, numbers.Integral)):  # The first is far quicker.
            raise wrong(name, value, "a whole number")
        result = int(scalar)
    if not -(1 << bits - 1) <= result < 1 << bits - 1:
        raise wrong(name, value, f"a signed {bits}-bit integer")
    return result


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong(name, value, "a string")
    if len(value) > _native.longest_text:
        raise ArgumentError(
            f"{name} has {len(value)} characters; the limit is {_native.longest_text} bytes for a "
            "key's value, and less for a name"
        )
    if not value.isascii() and printable(value) != value:
        raise wrong(name, value, "valid Unicode")
    return value


def texts(name: str, values: list[Any]) -> list[str]:
    try:
        if sum(map(len, values)) <= _native.longest_text:
            "".join(values).encode()  # Far faster than looking at each.
            return values
    except (TypeError, UnicodeError):
        pass
    return [text(name, value) for value in values]


def octets(name: str, value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise wrong(name, value, "bytes")
    if (size := memoryview(value).nbytes) > _native.longest_text:
        raise ArgumentError(f"{name} has {size} bytes; the limit is {_native.longest_text}")
    return bytes(value)


def printable(value: object) -> str:
    return str(value)[: _native.longest_text].encode(errors="backslashreplace").decode()


def items(name: str, value: object, most: int | None = None, advice: str = "") -> list[Any]:
    """`advice` ends the error for more than `most` elements."""

    def too_many(count: object) -> ArgumentError:
        return ArgumentError(f"{name} has {count} elements; the limit is {most}{advice}")

    if isinstance(value, str | bytes | Mapping):
        raise wrong(name, value, "a list")
    if most is not None and (size := _size(value)) > most:
        raise too_many(size)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise wrong(name, value, "a list")
    if most is None:
        return list(value)
    listed = list(itertools.islice(value, most + 1))  # An iterator may have no end.
    if len(listed) > most:
        raise too_many(f"more than {most}")
    return listed


def numbers_of(name: str, values: object) -> list[float]:
    """One rank's values in a round."""
    listed = items(name, values, _native.most_values, ". Tensors belong on the tensor engine")
    with contextlib.suppress(OverflowError):  # The slow way names the value.
        if (kinds := set(map(type, listed))) <= {float, int, bool}:
            return listed if kinds == {float} else list(map(float, listed))
    return [number(f"{name}[{i}]", value) for i, value in enumerate(listed)]


def wholes_of(
    name: str, values: object, bits: int = 64, most: int | None = None, quote: str = ""
) -> list[int]:
    """In an error, `quote` surrounds the name and its index."""
    listed, bound = items(f"{quote}{name}{quote}", values, most), 1 << bits - 1
    if not listed or (
        set(map(type, listed)) == {int} and -bound <= min(listed) <= max(listed) < bound
    ):
        return listed
    return [whole(f"{quote}{name}[{i}]{quote}", value, bits) for i, value in enumerate(listed)]


@functools.cache
def _members(choices: type[_Choice]) -> dict[str, _Choice]:
    return dict(choices.__members__)


def choice(name: str, value: object, choices: type[_Choice]) -> _Choice:
    members: dict[str, _Choice] = _members(choices)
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
    if isinstance(value, str | bytes) and len(value) > _native.longest_text:
        raise ArgumentError(f"the path has {len(value)} characters, far too many")
    if not isinstance(value, str | bytes | os.PathLike) or b"\0" in os.fsencode(value):
        raise wrong("the path", value, "a file's name")
    return os.fsdecode(value)
