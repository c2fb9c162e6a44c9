"""Puts a state into this epoch's objects, from a checkpoint or from the survivors' memory."""

from __future__ import annotations

import collections
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from gradcoord import ArgumentError, Job
from gradcoord._checks import wrong
from gradcoord.torch._elastic import generators
from gradcoord.torch._elastic.histories import HISTORIES
from gradcoord.torch._elastic.refusals import refuse_together
from gradcoord.torch._elastic.snapshot import Part, Piece, Snapshot, from_peer, is_complete
from gradcoord.torch._elastic.state import State
from gradcoord.torch._internals.groups import device_for
from gradcoord.torch._internals.saving import local_offsets
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor

_log = logging.getLogger("gradcoord")
Key = tuple[int, int]  # A former rank, and the index of one of its pieces.


class Source(Protocol):
    step: int
    world_size: int  # 0 if it is not known.
    parts: dict[int, Part]  # By former rank. Where they hold the same, the first is taken.
    keeps_blocks: bool  # If not, what `read` gives is the reader's to keep.

    def unpickle(self, skeleton: bytes, tensor: Callable[[str], object]) -> Any: ...  # noqa: ANN401

    def read(self, keys: Collection[Key]) -> Iterator[tuple[Key, Tensor]]:
        """Every rank calls it once, for the pieces that it needs."""


class Survivors:
    """The state in the memory of the epoch's holders. Every rank makes one."""

    keeps_blocks = True

    def __init__(self, job: Job, held: Snapshot | None) -> None:
        self._rank, self._held = job.rank, held
        offers = _gather(held and (held.epoch, held.step, held.world_size, held.part))
        epoch, self.step, self.world_size, _ = offers[job.holders[0]]
        # Another epoch may have split the same step in another way.
        offered = {r: o[3] for r, o in enumerate(offers) if o is not None and o[0] == epoch}
        self._holders = {part.rank: rank for rank, part in offered.items()}
        # What a rank has itself need not be sent.
        self.parts = {offered[r].rank: offered[r] for r in sorted(offered, key=job.rank.__ne__)}
        self.is_complete = is_complete(self.parts.values(), self.world_size)

    def unpickle(self, skeleton: bytes, tensor: Callable[[str], object]) -> Any:  # noqa: ANN401
        return from_peer(skeleton, tensor)

    def read(self, keys: Collection[Key]) -> Iterator[tuple[Key, Tensor]]:
        blocks = self._held.blocks if self._held else []
        lacking = {key for key in keys if self._holders[key[0]] != self._rank}
        yield from ((key, blocks[key[1]]) for key in keys if key not in lacking)
        device = device_for(None, torch.device("cpu"))
        for key in sorted(set().union(*_gather(lacking))):
            holder, piece = self._holders[key[0]], self.parts[key[0]].pieces[key[1]]
            if holder == self._rank:
                block = blocks[key[1]].to(device).contiguous()
            else:
                block = torch.empty(piece.sizes, dtype=piece.dtype, device=device)
            dist.broadcast(block.view(-1).view(torch.uint8), holder)  # Any engine moves bytes.
            if key in lacking:
                yield key, block


def _gather(value: object) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def restore(job: Job, state: State, source: Source) -> None:
    """Every rank calls it."""
    first = next(iter(source.parts.values()))
    saved, given = (sorted(each.keys() - {HISTORIES}) for each in (first.skeletons, state.objects))
    if saved != given:
        raise wrong("the state given to steps()", given, f"{saved}, as saved")
    own = {name for part in source.parts.values() for name in part.own}
    is_same_size = source.world_size == job.world_size
    divides = {name: each.divide for name, each in state.per_rank.items() if each.divide}
    undivided = [] if is_same_size else sorted(own - divides.keys())
    refuse_together(job, "sizes", _indivisible(undivided[0], job, source) if undivided else None)

    blanks = _Blanks(job.rank, source, state.templates())
    states: dict[str, Any] = {}
    to_divide: dict[str, list[Any]] = {}
    for name in state.objects:
        if name == HISTORIES and name not in first.skeletons:
            states[name] = []
        elif name in own and is_same_size:
            states[name] = blanks.state(name, job.rank)
        elif name in own:
            to_divide[name] = [blanks.state(name, r, whole=True) for r in range(source.world_size)]
        else:
            states[name] = blanks.state(name, None)
            if name in state.per_rank:
                _log.warning("`%s` was not saved for each rank, so all get rank 0's", name)
    blanks.fill()
    states |= {n: divides[n](former, job.rank, job.world_size) for n, former in to_divide.items()}
    state.load(states)
    saved_generators = {rank: part.generators for rank, part in source.parts.items()}
    generators.restore(job, saved_generators, source.world_size, source.step)


def _indivisible(name: str, job: Job, source: Source) -> str:
    return (
        f"`{name}` is different on each of the {source.world_size} ranks that trained to step "
        f"{source.step}, and there are now {job.world_size}. Set min_workers and max_workers to "
        f"{source.world_size}, or say how to share it out with PerRank({name}, divide=...)"
    )


class _Blanks:
    """Tensors that are split as this epoch's are, and the pieces that will fill them."""

    def __init__(self, rank: int, source: Source, templates: Mapping[str, Tensor]) -> None:
        self._rank, self._source, self._templates = rank, source, templates
        self._keys: dict[str, list[Key]] = collections.defaultdict(list)
        for former, part in source.parts.items():
            for index, piece in enumerate(part.pieces):
                self._keys[piece.name].append((former, index))
        self._copies: dict[Key, list[tuple[Tensor, tuple[slice, ...]]]] = {}
        self._whole: dict[Key, Tensor] = {}  # A blank on the CPU that is exactly that piece.

    def state(self, name: str, former: int | None, *, whole: bool = False) -> Any:  # noqa: ANN401
        """An object's, as a former rank had it, or as any did."""
        parts = self._source.parts
        part = next(iter(parts.values())) if former is None else parts[former]
        tensor = functools.cache(lambda path: self._blank(path, former, whole=whole))
        return self._source.unpickle(part.skeletons[name], tensor)

    def fill(self) -> None:
        for key, block in self._source.read(self._copies):
            whole = self._whole.get(key)
            # Memory that was never touched has cost nothing, and a copy into it would.
            if whole is not None and len(self._copies[key]) == 1 and _is_like(block, whole):
                whole.set_(block)  # type: ignore[call-overload]
                continue
            for target, within in self._copies[key]:
                target.copy_(block[within])

    def _piece(self, key: Key) -> Piece:
        return self._source.parts[key[0]].pieces[key[1]]

    def _blank(self, name: str, former: int | None, *, whole: bool) -> Tensor:
        keys = self._keys[name]
        alone = [key for key in keys if key[0] == (self._rank if former is None else former)]
        if alone and self._piece(alone[0]).kind != "common":
            keys = alone
        piece = self._piece(keys[0])
        if whole and piece.kind == "own":  # Of a DTensor, that rank's block.
            blank, offsets = (
                torch.empty(piece.sizes, dtype=piece.dtype, device="cpu"),
                piece.offsets,
            )
        else:
            blank = self._like(piece)
            offsets = local_offsets(blank) if is_dtensor(blank) else (0,) * blank.dim()
        local = local_tensor(blank)
        distinct: dict[object, Key] = {}
        for key in keys:
            distinct.setdefault((self._piece(key).offsets, self._piece(key).sizes), key)
        covered = 0
        for key in distinct.values():
            piece = self._piece(key)
            edges = zip(offsets, local.shape, piece.offsets, piece.sizes, strict=True)
            overlap = [(max(a, b), min(a + m, b + n)) for a, m, b, n in edges]
            if count := math.prod(max(end - start, 0) for start, end in overlap):
                covered += count
                copy = local[_slices(overlap, offsets)], _slices(overlap, piece.offsets)
                self._copies.setdefault(key, []).append(copy)
                is_whole = count == local.numel() and local is blank and blank.is_cpu
                if is_whole and not self._source.keeps_blocks:
                    self._whole[key] = blank
        if covered != local.numel():
            raise ArgumentError(
                f'"{name}" is a rank\'s own, and was split in another way than it is now. Build '
                "the same meshes as before"
            )
        return blank

    def _like(self, piece: Piece) -> Tensor:
        templates, name, shape, dtype = self._templates, piece.name, piece.shape, piece.dtype
        like: Any = templates.get(name, templates.get(name.rpartition(".")[0]))
        if is_dtensor(like) and like.shape == shape and (shape or piece.placements):
            return torch.empty_like(like, dtype=dtype)
        if is_dtensor(like) and piece.placements:  # Such as an optimizer's statistics of each row.
            from torch.distributed.tensor import empty

            mesh = like.device_mesh
            return empty(shape, dtype=dtype, device_mesh=mesh, placements=piece.placements)
        # An optimizer moves its own, and keeps some on the CPU.
        device = templates[name].device if name in templates else "cpu"
        return torch.empty(shape, dtype=dtype, device="cpu" if piece.is_parameter else device)


def _is_like(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)


def _slices(box: list[tuple[int, int]], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(box, origin, strict=True))
