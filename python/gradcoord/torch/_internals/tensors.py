"""Tensors and DTensors."""

from __future__ import annotations

import dataclasses
import gc
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import register_pytree_node

from gradcoord.torch._internals.names import require

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

# No DTensor exists before its module is imported, and importing it is slow.
_DTENSORS = "torch.distributed.tensor"
# The last spec that `replicated` made, which is slow. It keeps the mesh, and so its identity.
_scalar_specs: dict[tuple[int, object], Any] = {}
_PLAIN = (Tensor, Parameter)


def has_dtensors() -> bool:
    return _DTENSORS in sys.modules


def check() -> None:
    require(Tensor, "_version _values grad_dtype")
    if has_dtensors():
        require(
            sys.modules[_DTENSORS],
            "DTensor._local_tensor DTensor._spec placement_types._StridedShard",
        )


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    module = sys.modules.get(_DTENSORS)
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's elements, on the tensor's own memory and outside autograd."""
    if type(tensor) not in _PLAIN and is_dtensor(tensor):
        tensor = tensor._local_tensor
        # The result of a collective that nothing has read yet.
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.wait()  # type: ignore[attr-defined]
    return tensor.detach() if tensor.requires_grad else tensor


def version(tensor: Tensor) -> int:
    """Rises with each write in place."""
    # FSDP adds to the local tensor, and an optimizer zeroes the DTensor.
    if type(tensor) not in _PLAIN and is_dtensor(tensor):
        return tensor._version + tensor._local_tensor._version
    return tensor._version


def stored_values(tensor: Tensor) -> Tensor:
    """Of a sparse tensor, its values as they are, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor


def distribution(tensor: DTensor) -> object:
    """Equal for equal meshes, placements and shapes, and quick to compare."""
    return tensor._spec, tensor._local_tensor.shape


def specs_of(tensors: list[Any]) -> list[object]:
    """For each DTensor an object that stays the same while its mesh, placements and shape do."""
    kind = sys.modules[_DTENSORS].DTensor if has_dtensors() else ()
    return [each._spec for each in tensors if isinstance(each, kind)]


def locals_of(tensors: list[Any]) -> list[Tensor]:
    """Of DTensors, as they are: one may be a collective's result that nothing has waited for."""
    return [each._local_tensor for each in tensors]


def settled_locals(parameters: Iterable[Any], gradients: list[Any]) -> list[Tensor] | None:
    """Each gradient's local tensor, if each is plainly placed as its parameter is."""
    kind, found = sys.modules[_DTENSORS].DTensor, []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if type(gradient) is kind and type(parameter) is kind:
            own, usual = gradient._spec, parameter._spec
            if own is not usual and (
                own.mesh is not usual.mesh or own.placements != usual.placements
            ):
                return None
            found.append(gradient._local_tensor)
        elif isinstance(gradient, kind) or isinstance(parameter, kind):
            return None
        else:
            found.append(gradient)
    return found


def replicated(value: Tensor, mesh: DeviceMesh) -> DTensor:
    """Of a scalar that all the mesh's ranks have."""
    from torch.distributed.tensor import DTensor, Replicate

    spec = _scalar_specs.get((id(mesh), value.dtype))
    if spec is not None and value.device.type == mesh.device_type:
        return DTensor(value, spec, requires_grad=False)
    placements = [Replicate()] * mesh.ndim
    placed = DTensor.from_local(value, mesh, placements, run_check=False)
    _scalar_specs.clear()
    _scalar_specs[id(mesh), value.dtype] = placed._spec
    return placed


def placed_like(parameter: DTensor, local: Tensor) -> DTensor:
    """As `DTensor.from_local`, which would move an offloaded tensor to the mesh's device."""
    spec: Any = parameter._spec
    spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    placed: DTensor = sys.modules[_DTENSORS].DTensor(local, spec, requires_grad=False)
    return placed


def splitting_placements() -> tuple[type, ...]:
    """Those that give each element to one rank of a mesh dimension."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return Shard, _StridedShard


def forget_meshes(*, even_held: bool = False) -> None:
    """DTensor's caches take a new mesh for an equal old one, with its groups and its rank.

    With `even_held`, a mesh that is still in use lets go of its groups too. That searches the heap.
    """
    module = sys.modules.get(_DTENSORS)
    if module is None:
        return
    import torch.distributed.tensor.debug

    _scalar_specs.clear()
    for path in (
        "debug._clear_sharding_prop_cache",
        "_redistribute.clear_redistribute_planner_cache",
        "_redistribute._gen_transform_infos.cache_clear",
        "_collective_utils.MeshTopoInfo.build_from_mesh.cache_clear",
        "DTensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_cached.cache_clear",
    ):
        require(module, path)
        operator.attrgetter(path)(module)()
    # 2.11 never frees a mesh that an operation has seen, and so would keep its groups' sockets.
    if not even_held and torch.__version__ >= "2.16":
        return
    for mesh in gc.get_referrers(module.DeviceMesh):
        if type(mesh) is module.DeviceMesh and "_dim_group_names" in vars(mesh):
            require(mesh, "_pg_registry")
            mesh._pg_registry.clear()


def show_tensors(container: type) -> None:
    """Lets torch see into a dataclass that a module returns. FSDP2 in 2.11 cannot by itself."""
    fields = [field.name for field in dataclasses.fields(container)]

    def rebuild(values: Iterable[object], _: object) -> object:
        rebuilt: object = object.__new__(container)  # A tracer's values would fail its checks.
        vars(rebuilt).update(zip(fields, values, strict=True))
        return rebuilt

    register_pytree_node(
        container,
        lambda each: ([getattr(each, field) for field in fields], None),
        rebuild,
        serialized_type_name=f"gradcoord.{container.__name__}",
    )
