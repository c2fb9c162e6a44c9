"""What an elastic loop carries from one epoch to the next."""

from __future__ import annotations

import copy
import dataclasses
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradcoord._checks import wrong
from gradcoord.torch._internals.groups import device_for
from gradcoord.torch._internals.modules import saved_buffers
from gradcoord.torch._internals.tensors import is_dtensor, version


class Stateful(Protocol):
    def state_dict(self) -> Any: ...  # noqa: ANN401
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


class Entry(NamedTuple):
    """A tensor, less its elements. A DTensor has placements."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: tuple[Any, ...] | None


@dataclasses.dataclass
class Snapshot:
    """State dictionaries after `step` steps: a pickle, and the tensors that it leaves out."""

    step: int
    skeleton: bytes
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, step: int, states: dict[str, Any]) -> Snapshot:
        """It shares the tensors' memory."""
        tensors = dict(_named_tensors("", states))
        names = {id(tensor): name for name, tensor in tensors.items()}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return names.get(id(value))

        Pickler(file := io.BytesIO()).dump(states)
        return cls(step, file.getvalue(), tensors)

    def states(self) -> dict[str, Any]:
        tensors = self.tensors

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Tensor:
                return tensors[name]

        states: dict[str, Any] = Unpickler(io.BytesIO(self.skeleton)).load()
        return states

    def entries(self) -> list[Entry]:
        return [
            Entry(
                name,
                tuple(tensor.shape),
                tensor.dtype,
                tensor.placements if is_dtensor(tensor) else None,
            )
            for name, tensor in self.tensors.items()
        ]


def _named_tensors(path: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if is_dtensor(value) or (type(value) is Tensor and value.layout == torch.strided):
            yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{path}.{key}" if path else str(key), item)


def broadcast(snapshot: Snapshot | None, source: int) -> Snapshot:
    """Every rank calls it. Those that have a snapshot keep it, and the rest get `source`'s."""
    header: list[Any] = [snapshot and (snapshot.step, snapshot.skeleton, snapshot.entries())]
    dist.broadcast_object_list(header, source)
    step, skeleton, entries = header[0]
    device = device_for(None, torch.device("cpu"))
    received = {}
    for name, shape, dtype, _ in entries:
        if snapshot is not None and dist.get_rank() == source:
            tensor = snapshot.tensors[name].to(device).contiguous()
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
        if tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), source)  # Any engine moves bytes.
        if snapshot is None:
            received[name] = tensor.cpu()
    return snapshot or Snapshot(step, skeleton, received)


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value


class State:
    """The caller's objects, and enough of their past to undo a step that has updated nothing."""

    def __init__(self, objects: Mapping[str, Stateful]) -> None:
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise wrong(f"`{name}`", each, "an object with state_dict() and load_state_dict()")
        self._objects: dict[str, Stateful] = {
            name: each.module if isinstance(each, DistributedDataParallel) else each
            for name, each in objects.items()
        }
        self.modules = [each for each in self._objects.values() if isinstance(each, nn.Module)]
        self.optimizers = {n: o for n, o in self._objects.items() if isinstance(o, Optimizer)}
        self.is_sharded = any(map(is_dtensor, self.view(0).tensors.values())) or any(
            is_dtensor(parameter) for _, parameter in self._optimized()
        )
        self._buffers = [
            place
            for root in self.modules
            for module in root.modules()
            for place in saved_buffers(module)
        ]
        # With an optimizer, its step tells that an update has begun.
        self._updated_by_hand = (
            [] if self.optimizers else [p for each in self.modules for p in each.parameters()]
        )
        self._versions: list[int] = []
        self._marked: list[tuple[dict[str, Any], str, Any]] = []
        self._marked_states: dict[str, Any] = {}

    def view(self, step: int) -> Snapshot:
        return Snapshot.of(step, {name: each.state_dict() for name, each in self._objects.items()})

    def load(self, snapshot: Snapshot) -> None:
        states = snapshot.states()
        if states.keys() != self._objects.keys():
            raise wrong(
                "the state given to steps()", sorted(self._objects), f"{sorted(states)}, as saved"
            )
        for name, each in self._objects.items():
            each.load_state_dict(states[name])
        # A model that outlived the last epoch has the gradients of the step that is now repeated.
        for _, parameter in self._optimized():
            parameter.grad = None
        for module in self.modules:
            module.zero_grad()

    def mark(self) -> None:
        """Between two steps: copies what may change before an optimizer's update."""
        if self.is_sharded:
            return
        self._versions = list(map(version, self._updated_by_hand))
        settings = [
            (group, key)
            for optimizer in self.optimizers.values()
            for group in optimizer.param_groups
            for key in group.keys() - {"params", "param_names"}
        ]
        self._marked = [(owner, key, _copy(owner[key])) for owner, key in self._buffers + settings]
        self._marked_states = {
            name: copy.deepcopy(each.state_dict())
            for name, each in self._objects.items()
            if not isinstance(each, nn.Module | Optimizer)
        }

    def was_updated_by_hand(self) -> bool:
        """Whether a parameter that no optimizer has was written since `mark`."""
        return self._versions != list(map(version, self._updated_by_hand))

    def as_marked(self, step: int) -> Snapshot:
        """A copy on the CPU, so that the objects can be freed. It leaves them unfit for use."""
        for owner, key, value in self._marked:
            owner[key] = value
        states = {
            name: self._marked_states[name] if name in self._marked_states else each.state_dict()
            for name, each in self._objects.items()
        }
        snapshot = Snapshot.of(step, states)
        snapshot.tensors = {n: t.detach().to("cpu", copy=True) for n, t in snapshot.tensors.items()}
        return snapshot

    def blanks(self, entries: list[Entry]) -> dict[str, Tensor]:
        """Tensors to read a checkpoint into, split as this epoch's parameters are."""
        present, optimized = self.view(0).tensors, dict(self._optimized())
        blanks = {}
        for name, shape, dtype, placements in entries:
            like: Any = present.get(name, optimized.get(name.rpartition(".")[0]))
            is_split = like is not None and is_dtensor(like)
            if is_split and like.shape == shape and (shape or placements):
                blanks[name] = torch.empty_like(like, dtype=dtype)
            elif is_split and placements:  # Such as an optimizer's statistics of each row.
                from torch.distributed.tensor import empty

                mesh = like.device_mesh
                blanks[name] = empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
            else:
                blanks[name] = torch.empty(shape, dtype=dtype, device="cpu")
        return blanks

    def _optimized(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter, after the name under which an optimizer keeps its state."""
        for name, optimizer in self.optimizers.items():
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            yield from ((f"{name}.state.{i}", p) for i, p in enumerate(parameters))
