"""A state between two steps, apart from the objects that held it."""

from __future__ import annotations

import dataclasses
import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["common", "local", "own"]
"""A common tensor is the same on all ranks, or split among them. A local one is a module's buffer:
it may differ, but any rank's will do. A rank's own is of use to no other."""


class Piece(NamedTuple):
    """One rank's block of a tensor, less its elements."""

    name: str
    kind: Kind
    shape: tuple[int, ...]  # Of the whole.
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    placements: tuple[Any, ...] | None = None  # A DTensor's.
    is_spare: bool = False  # A DTensor's block that a lower rank has too.
    is_parameter: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


class Part(NamedTuple):
    """What one rank has of a state."""

    rank: int
    skeletons: dict[str, bytes]  # Each object's state_dict, pickled with names for its tensors.
    own: list[str]  # The objects that differ between ranks.
    generators: dict[str, bytes]
    pieces: list[Piece]


@dataclasses.dataclass
class Snapshot:
    step: int
    epoch: int
    world_size: int
    part: Part
    blocks: list[Tensor]  # The elements of each piece.
    was_finite: bool | None = None  # The last step's gradient, if that is known.

    def on_host(self) -> Snapshot:
        """A copy in CPU memory."""
        return dataclasses.replace(self, blocks=[b.to("cpu", copy=True) for b in self.blocks])


def is_complete(parts: Iterable[Part], world_size: int) -> bool:
    """Whether parts of one state, made by `world_size` ranks, lack nothing that is needed."""
    parts = list(parts)
    if any(part.own for part in parts) and len(parts) < world_size:
        return False
    missing: dict[str, int] = {}
    blocks = {(p.name, p.offsets, p.sizes): p for part in parts for p in part.pieces}
    for piece in blocks.values():
        if piece.kind == "common":
            before = missing.get(piece.name, math.prod(piece.shape))
            missing[piece.name] = before - math.prod(piece.sizes)
    return bool(parts) and not any(missing.values())


def leaves(path: str, value: object, *, floats: bool = True) -> Iterator[tuple[str, Any]]:
    """What is in nested dictionaries and lists, by dotted name.

    A list of integers or words is one leaf. Without `floats`, so is any that holds only
    numbers, however they are nested.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(f"{path}.{key}", item, floats=floats)
    elif isinstance(value, list | tuple) and not _is_leaf(value, floats):
        for index, item in enumerate(value):
            yield from leaves(f"{path}.{index}", item, floats=floats)
    else:
        yield path, value


def _is_leaf(values: Iterable[Any], floats: bool) -> bool:
    kinds = set(map(type, values))
    if floats:
        return kinds <= {int, str, bool}
    if kinds and kinds <= {list, tuple}:
        return _is_leaf(list(itertools.chain.from_iterable(values)), floats)
    return kinds <= {int, str, bool, float, type(None)}


def skeleton_of(state: object, names: Mapping[int, str]) -> bytes:
    """`names` has, by `id`, the objects to leave out."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return names.get(id(value))

    (Pickler if names else pickle.Pickler)(file := io.BytesIO(), 5).dump(state)
    return file.getvalue()


def from_peer(skeleton: bytes, tensor: Callable[[str], object]) -> Any:  # noqa: ANN401
    """A skeleton that never was on a disk may hold any class."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return tensor(name)

    return Unpickler(io.BytesIO(skeleton)).load()
