"""From torch's tensors to the core's terms: a shard to declare, and a buffer to read and scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import torch

import gradcoord
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, splitting_placements

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Order = list[int] | None  # Of a tensor's dimensions in memory. None is row-major.


def mesh_ranks(tensor: DTensor) -> list[int]:
    """The ranks of a DTensor's mesh, as the default process group numbers them."""
    ranks: list[int] = tensor.device_mesh.mesh.flatten().tolist()
    return ranks


def sharded_dimensions(name: str, parameter: DTensor) -> list[int]:
    """The mesh dimensions that split a parameter. The others replicate it."""
    from torch.distributed.tensor.placement_types import Replicate

    # Exact types: a subclass may place its elements in any way.
    for placement in parameter.placements:
        if type(placement) not in (Replicate, *splitting_placements()):
            raise gradcoord.LayoutError(
                f'parameter "{name}" has the placement {placement!r}, which does not say who owns '
                "each element. Only Replicate, Shard and _StridedShard do"
            )
    return [i for i, each in enumerate(parameter.placements) if type(each) is not Replicate]


def shard_of(
    name: str, parameter: torch.Tensor, holders: Collection[int], *, frozen: bool = False
) -> gradcoord.Shard:
    """This rank's shard of a parameter, of which each of `holders` holds a part or a copy.

    `holders` are ranks of the default process group. Each has a copy of a plain tensor. A
    DTensor's mesh is among them, and meshes like it cover the rest.

    Raises a LayoutError on this rank alone: pass its text to `Group.refuse_layout`.
    """
    parts = (2,) if parameter.is_complex() else ()  # As view_as_real shows them.
    shape = (*parameter.shape, *parts)
    if not is_dtensor(parameter):
        return gradcoord.Shard(name, shape, replicas=len(holders), frozen=frozen)
    mesh = parameter.device_mesh
    ranks = mesh_ranks(parameter)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise gradcoord.LayoutError(
            f'parameter "{name}" is on a mesh of the ranks {ranks}, which this rank is not in'
        )
    if len(holders) % len(ranks) != 0 or not set(ranks).issubset(holders):
        raise gradcoord.LayoutError(
            f'parameter "{name}" is on a mesh of the ranks {ranks}, but the ranks that hold it, '
            f"{sorted(holders)}, are not a whole number of such meshes"
        )
    shard_rank, shard_world = 0, 1
    for dimension in sharded_dimensions(name, parameter):
        shard_rank = shard_rank * mesh.size(dimension) + coordinate[dimension]
        shard_world *= mesh.size(dimension)
    return gradcoord.Shard(
        name,
        shape,
        shard_rank=shard_rank,
        shard_world=shard_world,
        replicas=len(holders) // shard_world,
        elements=local_tensor(parameter).numel() * math.prod(parts),
        frozen=frozen,
    )


def is_unsettled(name: str, parameter: torch.Tensor) -> bool:
    """Whether `parameter.grad`, which must exist, has other placements than the parameter."""
    gradient = parameter.grad
    if not is_dtensor(parameter):
        if not is_dtensor(gradient):
            return False
    elif is_dtensor(gradient) and gradient.device_mesh == parameter.device_mesh:
        return bool(gradient.placements != parameter.placements)
    raise gradcoord.LayoutError(f'the gradient of "{name}" is not on its parameter\'s mesh')


def settle_gradient(name: str, parameter: torch.Tensor) -> torch.Tensor | None:
    """Gives `parameter.grad` the parameter's placements, and returns it.

    A Partial gradient is reduced, which is a collective on its mesh.
    """
    gradient = parameter.grad
    if is_dtensor(gradient) and is_unsettled(name, parameter) and is_dtensor(parameter):
        with torch.no_grad():
            parameter.grad = gradient.redistribute(placements=parameter.placements)
    return parameter.grad


class Buffer(NamedTuple):
    """A gradient as the core takes it."""

    values: torch.Tensor
    # Set if `values` is a copy: call it after the core has written.
    write_back: Callable[[], object] | None = None
    # Set if it is sparse: on the CPU, the rows that `values` has, and the length of one.
    rows: tuple[torch.Tensor, int] | None = None


def gradient_buffer(name: str, parameter: torch.Tensor, order: Order) -> Buffer | None:
    """The local elements of `parameter.grad`, as `shard_of(name, parameter)` counts them.

    It settles the gradient first, so the ranks of a mesh must call it in the same order.
    """
    gradient = settle_gradient(name, parameter)
    if gradient is None:
        return None
    local = local_tensor(gradient)
    if local.layout is not torch.strided:
        return _sparse_buffer(name, parameter, local)
    if not is_dense(local) and 0 in local.stride():
        # Elements of an expanded tensor share memory, so it cannot be written.
        parameter.grad = gradient.detach().clone(memory_format=torch.contiguous_format)
        local = local_tensor(parameter.grad)
    return buffer_of(local, order)


def buffer_of(local: torch.Tensor, order: Order) -> Buffer:
    view = local if order is None else local.permute(order)
    values = row_major(view, None)
    if values.data_ptr() == view.data_ptr():
        return Buffer(values)
    copy = torch.view_as_complex(values) if view.is_complex() else values
    return Buffer(values, lambda: view.copy_(copy))


def order_of(tensor: torch.Tensor) -> Order:
    """The order of its dimensions in memory."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or not is_dense(tensor):
        return None
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def row_major(values: torch.Tensor, order: Order) -> torch.Tensor:
    """Contiguous real numbers, with the dimensions in that order. It copies only if it must."""
    if order is not None:
        values = values.permute(order)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj().resolve_neg().contiguous())
    return (values.resolve_neg() if values.is_neg() else values).contiguous()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their memory, in any order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _sparse_buffer(name: str, parameter: torch.Tensor, local: torch.Tensor) -> Buffer:
    if local.layout is not torch.sparse_coo or is_dtensor(parameter):
        raise gradcoord.ArgumentError(
            f'the gradient of "{name}" has the layout {local.layout}. It must be strided, or '
            "sparse_coo on a plain parameter"
        )
    # The gradient stays sparse, which optimizers such as SparseAdam need.
    sparse = parameter.grad = local.coalesce()
    rows = sparse.indices().new_zeros(len(sparse.values()))
    for size, indices in zip(sparse.shape, sparse.indices(), strict=False):
        rows = rows * size + indices
    length = math.prod(sparse.shape[sparse.sparse_dim() :]) * (1 + sparse.is_complex())
    return buffer_of(sparse.values(), None)._replace(rows=(rows.cpu(), length))
