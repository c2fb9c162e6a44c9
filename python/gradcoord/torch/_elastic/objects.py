"""What `Epoch.steps` takes as state."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import io
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel

from gradcoord._checks import wrong

Divide = Callable[[list[Any], int, int], Any]
_ATOMS = {int, float, bool, str, bytes, type(None)}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...  # noqa: ANN401
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


@dataclasses.dataclass(frozen=True)
class PerRank:
    """Marks state that differs between ranks, such as a loader's, for `Epoch.steps`.

    Each rank's comes back to that rank. For another number of ranks, `divide(states, rank,
    world_size)` is given the state of every former rank, and returns this one's.
    """

    state: object
    divide: Divide | None = None

    def __post_init__(self) -> None:
        if self.divide is not None and not callable(self.divide):
            raise wrong("`divide`", self.divide, "a function of (states, rank, world_size)")


@dataclasses.dataclass(frozen=True)
class _Adapter:
    get: Callable[[], Any]
    put: Callable[[Any], object]

    def state_dict(self) -> Any:  # noqa: ANN401
        return self.get()

    def load_state_dict(self, state: Any, /) -> object:  # noqa: ANN401
        return self.put(state)


def flattened(
    name: str, value: object, mark: PerRank | None = None
) -> Iterator[tuple[str, Stateful, PerRank | None]]:
    """Each object by its dotted name, as for a list of optimizers, and the mark that it has."""
    if isinstance(value, PerRank):
        yield from flattened(name, value.state, value)
    elif _holds_object(members := _members(value)):
        for key, member in members.items():
            if member is not None:
                yield from flattened(f"{name}.{key}", member, mark)
    else:
        yield name, _as_stateful(name, value), mark


def copied(value: Any) -> Any:  # noqa: ANN401
    """As `deepcopy`, which is slow on numbers and refuses a tensor that has a graph."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return value[:] if _is_flat(value) else type(value)(map(copied, value))
    return copy.deepcopy(value)


def set_aside(value: Any) -> Callable[[], Any]:  # noqa: ANN401
    """What `value` is now, for a function to return later, if at all.

    Each step sets a sampler's state aside, and few read it. A pickle is the fastest deep copy of
    a million numbers, however they are nested. Tensors stay out of it, on their devices.
    """
    writer = _Writer(file := io.BytesIO())
    try:
        writer.dump(value)
    except Exception:  # Such as for a lambda, which a copy shares.
        kept = copied(value)
        return lambda: kept
    tensors = writer.tensors
    return lambda: _Reader(file.getvalue(), tensors).load()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: object) -> Any:  # noqa: ANN401
        """Unlike `persistent_id`, it is not called for each number."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        self.tensors.append(copied(value))
        return _Reader, (len(self.tensors) - 1,)  # Which takes its own name for the list.


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:  # noqa: ANN401
        is_tensor = (module, name) == (__name__, _Reader.__name__)
        return self._tensors.__getitem__ if is_tensor else super().find_class(module, name)


def _is_flat(values: Iterable[object]) -> bool:
    return set(map(type, values)) <= _ATOMS


def _has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _fields(value: Any) -> Any:  # noqa: ANN401
    """The attributes of a namespace or a dataclass, and anything else itself."""
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return vars(value) if is_record or is_namespace else value


def _members(value: object) -> Mapping[Any, Any]:
    if _has_state_dict(value):
        return {}
    value = _fields(value)
    if isinstance(value, list | tuple) and not _is_flat(value):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _holds_object(members: Mapping[Any, Any]) -> bool:
    return any(
        isinstance(each, PerRank)
        or _has_state_dict(each)
        or _generator(each) is not None
        or _holds_object(_members(each))
        for each in members.values()
    )


def _restore(old: Any, new: Any, filled: set[int]) -> Any:  # noqa: ANN401
    """`old` with the contents of `new`, since the caller may refer to it. Or else `new`."""
    if id(old) in filled:  # It stood in two places, which have since parted.
        return new
    target, source = _fields(old), _fields(new)
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        if (old.shape, old.dtype, old.layout) != (new.shape, new.dtype, new.layout):
            return new
        old.detach().copy_(new)
    elif isinstance(target, MutableMapping) and isinstance(source, Mapping):
        items = {key: _restore(target.get(key), item, filled) for key, item in source.items()}
        target.clear()
        for key, item in items.items():
            target[key] = item
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple):
        both = [_restore(a, b, filled) for a, b in zip(old, new, strict=False)]
        if isinstance(old, tuple):
            return old if len(old) == len(new) and all(map(operator.is_, old, both)) else new
        old[:] = [*both, *new[len(both) :]]
    else:
        return new
    filled.add(id(old))
    return old


def _as_stateful(name: str, value: Any) -> Stateful:  # noqa: ANN401
    if isinstance(value, DistributedDataParallel):
        value = value.module
    if _has_state_dict(value):
        stateful: Stateful = value
        return stateful
    if isinstance(fields := _fields(value), MutableMapping | list):
        plain = list if isinstance(fields, list) else dict
        return _Adapter(lambda: plain(fields), lambda state: _restore(fields, state, set()))
    if isinstance(value, torch.Tensor):
        return _Adapter(value.detach, lambda state: value.detach().copy_(state))
    if (generator := _generator(value)) is not None:
        return generator
    raise wrong(
        f"`{name}`",
        value,
        "something that can be restored in place: an object with state_dict() and "
        "load_state_dict(), a tensor, a generator, or numbers in a dict of their own, as in "
        f'{{"{name.rpartition(".")[2]}": 0}}',
    )


def _generator(value: object) -> Stateful | None:
    if isinstance(value, torch.Generator):
        return _Adapter(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _Adapter(value.getstate, value.setstate)
    if (numpy := sys.modules.get("numpy.random")) is not None:
        if isinstance(value, numpy.RandomState):
            return _Adapter(value.get_state, value.set_state)
        if isinstance(value, numpy.Generator):
            bits = value.bit_generator
            return _Adapter(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
