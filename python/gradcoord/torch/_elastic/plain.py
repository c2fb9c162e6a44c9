"""Reads pickles of plain data, and calls nothing else that they name."""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import io
import pathlib
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch

from gradcoord.torch._internals.saving import safe_globals, storage_of


class NotPlain(pickle.UnpicklingError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"it holds a {name}, which is not plain data. If that is safe to load, name it to "
            "torch.serialization.add_safe_globals"
        )


class _NumpyType:
    """Stands for a dtype, since a real one can be made to read bytes as pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code

    def real(self) -> Any:  # noqa: ANN401
        import numpy

        dtype = numpy.dtype(self.code)
        if dtype.kind not in "biufcSU":
            raise NotPlain(f"NumPy array of {dtype}")
        return dtype


def _array(data: bytes, dtype: _NumpyType, shape: tuple[int, ...], order: Any) -> Any:  # noqa: ANN401
    import numpy

    return numpy.frombuffer(data, _NumpyType.real(dtype)).reshape(shape, order=order).copy("K")


@functools.cache
def _unfilled_array_type() -> Any:  # noqa: ANN401
    import numpy

    class Array(numpy.ndarray[Any, Any]):
        def __setstate__(self, state: Any) -> None:  # noqa: ANN401
            version, shape, dtype, *rest = state
            super().__setstate__((version, shape, _NumpyType.real(dtype), *rest))

        def __reduce_ex__(self, protocol: Any) -> Any:  # noqa: ANN401
            return numpy.asarray(self).__reduce_ex__(protocol)

    return Array


def _member(owner: object, name: str) -> enum.Enum:
    """Some releases of Python pickle a member of an enum as a call of `getattr`."""
    if not isinstance(owner, enum.EnumType):
        raise NotPlain("builtins.getattr")
    return owner[name]


def _storage(data: bytes) -> object:
    """As `pickle` has it: five pickles, a length, and the elements. torch has no safe reader."""
    file, ids = io.BytesIO(data), list[Any]()
    for _ in range(5):
        _reader(file, ids.append).load()
    return storage_of(file.read()[8:], getattr(ids[0][1], "dtype", torch.uint8))


_CONTAINERS = (list, dict, tuple, frozenset, collections.deque, collections.defaultdict)
_VALUES = (int, float, str, bool, range, slice, types.SimpleNamespace, pathlib.PosixPath)
_TIMES = (datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone)
_ADMITTED: dict[str, Any] = {
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in _CONTAINERS + _VALUES + _TIMES},
    "builtins.getattr": _member,
    "torch.storage._load_from_bytes": _storage,
    "numpy.dtype": _NumpyType,
    "numpy.ndarray": None,
    "numpy.core.numeric._frombuffer": _array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C")[()],
    "numpy.core.multiarray._reconstruct": lambda *_: _unfilled_array_type()(0),
}


def loads(data: bytes, persistent_load: Callable[[str], object] | None = None) -> Any:  # noqa: ANN401
    return _reader(io.BytesIO(data), persistent_load).load()


def _reader(file: io.BytesIO, persistent_load: Callable[[str], object] | None) -> pickle.Unpickler:
    admitted = _ADMITTED | {
        name: each for name, each in safe_globals().items() if name not in _ADMITTED
    }

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:  # noqa: ANN401
            path = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
            if path not in admitted:
                raise NotPlain(path)
            return admitted[path]

    reader = Reader(file)
    if persistent_load is not None:
        reader.persistent_load = persistent_load  # type: ignore[method-assign]
    return reader


class Record:
    """An object of any class, as its attributes and none of its code."""

    def __init__(self, *arguments: Any) -> None:  # noqa: ANN401
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.fields = state


def load_records(data: bytes) -> Any:  # noqa: ANN401
    """For torch's own metadata, whose classes differ between its releases."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:  # noqa: ANN401
            return torch.Size if (module, name) == ("torch", "Size") else Record

    return Reader(io.BytesIO(data)).load()
