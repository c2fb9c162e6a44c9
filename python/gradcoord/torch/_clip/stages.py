"""The `group` of `clip_grad_norm_`: one norm over members that hold different parameters.

A stage is one member, or the ranks of the meshes that hold its DTensors. Each finds its own norm
first. An error spreads along groups and meshes in turn, and nothing is scaled until it cannot come.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import gradcoord
from gradcoord.torch._clip.norms import Norm, combine
from gradcoord.torch._clip.peers import Peers
from gradcoord.torch._clip.scaling import Request

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TOLERANCE = 1e-2  # That of copies.


class Meshes(NamedTuple):
    """The ranks that make up this rank's stage."""

    peers: Peers
    identity: int  # The same on all of them, and not 0.


class Stages:
    """A block in which `total` is called once. An exception in it reaches the other members."""

    def __init__(self, group: object) -> None:
        self._peers = Peers(_members(group))
        self._is_awaited = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._is_awaited and isinstance(error, Exception):
            self._peers.tell(error)

    def total(
        self,
        request: Request,
        norm: Norm,
        dtypes: Collection[torch.dtype],
        meshes: Meshes | None = None,
    ) -> tuple[Norm, set[torch.dtype]]:
        """From this stage's norm and its gradients' types, those of all stages."""
        real = {each.to_real() if each.to_real() in _TYPES else torch.float32 for each in dtypes}
        row = [meshes.identity if meshes else 0, norm.scale, norm.powers]
        try:
            with self._round() as group:
                rows = group.all_gather([*row, *(each in real for each in _TYPES)], request.tag)
        except gradcoord.Error as error:
            if meshes:
                meshes.peers.tell(error)
            raise
        # A stage counts once, however many of its ranks are members.
        by_stage = {each[0] or -place: each[1:3] for place, each in enumerate(rows)}
        total = combine([Norm(norm.order, *each) for each in by_stage.values()], norm.order)
        if meshes:
            total = _agreed(meshes.peers, total, request.tag)
        identities, _, _, *held = zip(*rows, strict=True)
        if any(identities):
            with self._round() as group:
                group.barrier(request.tag)
        self._is_awaited = False
        types = {dtype for dtype, holders in zip(_TYPES, held, strict=True) if any(holders)}
        return total if types else Norm(norm.order, 0.0), types

    @contextlib.contextmanager
    def _round(self) -> Iterator[gradcoord.Group]:
        self._is_awaited = False  # If it fails, the others know.
        with self._peers as group:
            yield group
        self._is_awaited = True


def _agreed(peers: Peers, total: Norm, tag: str) -> Norm:
    """A stage's ranks may each be in another group, but must scale their shards alike."""
    with peers as group:
        highest, negated = group.all_reduce([total.value, -total.value], "max", tag)
    lowest = -negated
    if highest > lowest * (1 + _TOLERANCE):
        raise gradcoord.ReplicaError(
            f"the ranks of this stage's meshes got norms from {lowest} to {highest} over their "
            "`group`s. Each group must have a rank of every stage, and a stage of plain tensors "
            "must have the same gradients in each"
        )
    return total if highest == lowest else Norm(1, highest)


def _members(group: object) -> gradcoord.Group | tuple[int, ...]:
    if isinstance(group, gradcoord.Group):
        return group
    if isinstance(group, dist.ProcessGroup):
        return tuple(sorted(dist.get_process_group_ranks(group)))
    if isinstance(group, DeviceMesh) and group.ndim == 1 and group.get_coordinate() is not None:
        return tuple(sorted(group.mesh.tolist()))
    raise gradcoord.ArgumentError(
        f"`group` is {group!r}; it must be a ProcessGroup, a DeviceMesh of one dimension, or a "
        "gradcoord job or group, and this rank must be in it"
    )
