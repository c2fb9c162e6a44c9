"""What `Epoch.steps` takes as state."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import random
import sys
import types
from collections.abc import Callable, MutableMapping
from typing import Any, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel

from gradcoord._checks import wrong

Divide = Callable[[list[Any], int, int], Any]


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


def _refill(mapping: MutableMapping[Any, Any], state: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(state)


def as_stateful(name: str, value: Any) -> Stateful:  # noqa: ANN401
    """Anything that can be restored in place."""
    if isinstance(value, DistributedDataParallel):
        value = value.module
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        stateful: Stateful = value
        return stateful
    if isinstance(value, types.SimpleNamespace | argparse.Namespace) or (
        dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    ):
        value = vars(value)
    if isinstance(value, MutableMapping):
        return _Adapter(lambda: dict(value), functools.partial(_refill, value))
    if isinstance(value, list):
        return _Adapter(value.copy, lambda state: value.__setitem__(slice(None), state))
    if isinstance(value, torch.Tensor):
        return _Adapter(value.detach, lambda state: value.detach().copy_(state))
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
    raise wrong(
        f"`{name}`",
        value,
        "something that can be restored in place: an object with state_dict() and "
        f'load_state_dict(), a tensor, a generator, or numbers in a dict, as in {{"{name}": 0}}',
    )
