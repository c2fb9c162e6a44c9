"""The caller's objects in an elastic loop, and snapshots of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcoord import Job
from gradcoord.torch._elastic import generators
from gradcoord.torch._elastic.objects import copied, flattened, set_aside
from gradcoord.torch._elastic.snapshot import Kind, Part, Piece, Snapshot, leaves, skeleton_of
from gradcoord.torch._internals.modules import saved_buffers
from gradcoord.torch._internals.saving import local_offsets
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, version
from gradcoord.torch._placements import mesh_ranks
from gradcoord.torch._ranks import holding
from gradcoord.torch._stepper.optimizers import parameters_of


class Held(NamedTuple):
    """A tensor in an object's state."""

    tensor: Tensor
    kind: Kind
    is_parameter: bool


class View(NamedTuple):
    """An object's state, on the object's memory."""

    state: Any
    is_own: bool
    tensors: dict[str, Held]


def _is_dense(value: object) -> bool:
    if type(value) in (Tensor, nn.Parameter):
        return (
            isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized
        )
    return is_dtensor(value)


def _memory(tensor: Tensor) -> object:
    """Equal for a parameter or buffer and what `state_dict` gives for it."""
    local = local_tensor(tensor)
    return local.untyped_storage(), local.storage_offset()


def _parameters(each: object) -> list[Tensor]:
    if isinstance(each, Optimizer):
        return parameters_of(each)
    return list(each.parameters()) if isinstance(each, nn.Module) else []


class State:
    """The caller's objects, and enough of their past to undo a step that has updated nothing."""

    def __init__(self, job: Job, given: Mapping[str, object]) -> None:
        self._place = job.epoch, job.rank, job.world_size
        found = [each for name in sorted(given) for each in flattened(name, given[name])]
        self.objects = {name: each for name, each, _ in found}
        self.per_rank = {name: mark for name, _, mark in found if mark is not None}
        self.modules = [each for each in self.objects.values() if isinstance(each, nn.Module)]
        self.optimizers = {n: o for n, o in self.objects.items() if isinstance(o, Optimizer)}
        self.is_sharded = any(map(is_dtensor, self.templates().values()))
        self._buffers = [
            place
            for root in self.modules
            for module in root.modules()
            for place in saved_buffers(module)
        ]
        self._parameters = list({p: 0 for each in self.objects.values() for p in _parameters(each)})
        self._versions: list[int] = []
        self._marked: list[tuple[dict[str, Any], str, Any]] = []
        self._marked_states: dict[str, Callable[[], Any]] = {}
        self.marked_generators: dict[str, Any] = {}

    def views(self, *, marked: bool = False) -> dict[str, View]:
        with self._as_marked() if marked else contextlib.nullcontext():
            known = self._marked_states if marked else {}
            return {
                name: self._view(name, known[name]() if name in known else each.state_dict())
                for name, each in self.objects.items()
            }

    def snapshot(self, step: int, views: Mapping[str, View]) -> Snapshot:
        """It shares the tensors' memory, and has the generators as they were at `mark`."""
        epoch, rank, world_size = self._place
        held = {name: each for view in views.values() for name, each in view.tensors.items()}
        skeletons = {
            name: skeleton_of(view.state, {id(t.tensor): n for n, t in view.tensors.items()})
            for name, view in views.items()
        }
        own = [name for name, view in views.items() if view.is_own]
        pieces = [_piece(name, each) for name, each in held.items()]
        part = Part(rank, skeletons, own, generators.encode(self.marked_generators), pieces)
        blocks = [local_tensor(each.tensor) for each in held.values()]
        return Snapshot(step, epoch, world_size, part, blocks)

    def templates(self) -> dict[str, Tensor]:
        """By name, each tensor, and each parameter for which an optimizer will keep tensors."""
        found = {n: t.tensor for view in self.views().values() for n, t in view.tensors.items()}
        for name, optimizer in self.optimizers.items():
            for index, parameter in enumerate(_parameters(optimizer)):
                found[f"{name}.state.{holding.common_name(parameter) or index}"] = parameter
                found.setdefault(f"{name}.state.{index}", parameter)
        return found

    def load(self, states: Mapping[str, Any]) -> None:
        for name, each in self.objects.items():
            each.load_state_dict(states[name])
        # A model that outlived the last epoch has the gradients of the step that is now repeated.
        for optimizer in self.optimizers.values():
            for parameter in _parameters(optimizer):
                parameter.grad = None
        for module in self.modules:
            module.zero_grad()

    def mark(self) -> None:
        """Between two steps: copies what may change before an optimizer's update."""
        self._versions = self.versions()
        settings = [
            (group, key)
            for optimizer in self.optimizers.values()
            for group in optimizer.param_groups
            for key in group.keys() - {"params", "param_names"}
        ]
        self._marked = [(owner, key, copied(owner[key])) for owner, key in self._buffers + settings]
        self._marked_states = {
            name: set_aside(each.state_dict())
            for name, each in self.objects.items()
            if not isinstance(each, nn.Module | Optimizer)
        }
        self.marked_generators = generators.current()

    def versions(self) -> list[int]:
        return list(map(version, self._parameters))

    def was_written(self) -> bool:
        """Whether a parameter was, since `mark`."""
        return self._versions != self.versions()

    @contextlib.contextmanager
    def _as_marked(self) -> Iterator[None]:
        present = [(owner, key, owner[key]) for owner, key, _ in self._marked]
        for owner, key, value in self._marked:
            owner[key] = value
        try:
            yield
        finally:
            for owner, key, value in present:
                owner[key] = value

    def _view(self, name: str, state: object) -> View:
        each = self.objects[name]
        parameters = _parameters(each)
        is_own = name in self.per_rank or any(map(holding.is_of_uneven_model, parameters))
        by_memory: dict[object, Tensor | None] = {}  # None for a buffer.
        if isinstance(each, nn.Module):
            by_memory |= {_memory(b): None for b in each.buffers() if _is_dense(b)}
            by_memory |= {_memory(p): p for p in parameters if _is_dense(p)}
        tensors: dict[str, Held] = {}
        for path, tensor in leaves(name, state, floats=False):
            if not _is_dense(tensor):
                continue
            memory = _memory(tensor) if by_memory else None
            parameter = by_memory.get(memory)
            is_parameter = parameter is not None
            if is_own and isinstance(each, Optimizer):
                # The ranks number their parameters differently.
                index, _, field = path.removeprefix(f"{name}.state.").partition(".")
                parameter = parameters[int(index)] if index.isdecimal() else None
                if parameter is not None and (common := holding.common_name(parameter)):
                    path = f"{name}.state.{common}.{field}"
            kind: Kind = "common"
            if name in self.per_rank or (
                is_own and (parameter is None or not holding.common_name(parameter))
            ):
                kind = "own"
            elif memory in by_memory and not is_parameter and not is_dtensor(tensor):
                kind = "local"
            while path in tensors:  # The keys 1 and "1" give the same.
                path += "'"
            tensors[path] = Held(tensor, kind, is_parameter)
        return View(state, is_own, tensors)


def _piece(name: str, held: Held) -> Piece:
    tensor, kind, is_parameter = held
    shape = tuple(tensor.shape)
    piece = Piece(
        name, kind, shape, tensor.dtype, (0,) * len(shape), shape, None, False, is_parameter
    )
    if not is_dtensor(tensor):
        return piece
    where = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return piece._replace(
        offsets=local_offsets(tensor),
        sizes=tuple(local_tensor(tensor).shape),
        placements=tuple(tensor.placements),
        is_spare=0 not in mesh_ranks(tensor) or any(p.is_replicate() and i for p, i in where),
    )
