"""A drop-in for `torch.nn.utils.clip_grad_norm_`."""

import types
import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import gradcoord
from gradcoord.torch._clip.in_place import clip_in_place
from gradcoord.torch._clip.meshes import clip_over_meshes
from gradcoord.torch._clip.plain import Plain
from gradcoord.torch._clip.scaling import PLAIN, Request
from gradcoord.torch._clip.stages import Stages
from gradcoord.torch._clip.surveys import once_each, survey_of
from gradcoord.torch._clip.traced import clip_traced
from gradcoord.torch._internals.engines import unsupported_engine
from gradcoord.torch._internals.modules import not_compiled
from gradcoord.torch._internals.tensors import is_dtensor

_REMEDIES = {
    "FSDP1": "Call the root FSDP module's own clip_grad_norm_, or shard with fully_shard",
    "DeepSpeed ZeRO": "Set gradient_clipping in DeepSpeed's configuration",
    "ShardedTensor": "Use DTensors",
}


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: "dist.ProcessGroup | DeviceMesh | gradcoord.Group | None" = None,
    wait: bool = True,
) -> Tensor:
    """Clips the gradients of `parameters` in place, and returns their norm before clipping.

    Arguments, warnings and errors are those of `torch.nn.utils.clip_grad_norm_`. The 2-norm of CPU
    and GPU gradients is exact and does not overflow: if it is too large for their type, it is
    returned in a wider one. A parameter that is listed twice counts once.

    With plain tensors this involves no other rank, and does not wait for a GPU. `torch.compile` and
    a CUDA graph can then hold it. On a GPU and under the compiler the result's type is chosen
    before the norm is known: it is torch's, but float32 in place of float16.

    With DTensors, every rank of their meshes must call it with the same parameters in the same
    order, with or without gradients; the meshes may differ, and plain tensors among them count as
    replicated. With `wait=False` that call is queued too, once the ranks have agreed on their
    layout. It then leaves zero gradients if their norm is not finite, or after an error, which the
    next call raises.

    The members of `group` hold different parameters, as pipeline stages do. All call this, with or
    without gradients, and all get the norm over all of them and clip by it. A DeviceMesh must have
    one dimension.

    **Plain tensors.** The kernels read and scale dense gradients in place. They only read those
    that are sparse, have gaps or share memory. Other norm orders, other devices and tensor
    subclasses go to torch's own code, and if that gives 0 or infinity the norm is found again in
    float64. A subclass that wraps other tensors gets torch's code alone. The host does wait for a
    GPU unless all gradients are dense and on one device, the limit is positive, and there is no
    `error_if_nonfinite`, `group` or guard. A norm beyond the returned type is infinite, and the
    gradients are still clipped correctly. Each CUDA graph that captures the call keeps a few
    hundred bytes a tensor until the process ends.

    **DTensors.** The first call connects the meshes' ranks and declares their layout, and later
    ones take one round for the 2-norm or the infinity norm. The result is a replicated DTensor. A
    `Partial` gradient is reduced first, a missing shard counts as zeros, and a parameter on a mesh
    without this rank is left out. Lists that differ are a LayoutError, settings that differ an
    OrderError, and copies that differ a ReplicaError. An error reaches all those ranks before
    anything is scaled, and names a parameter by its place, as `parameters[3]`. If the meshes cover
    all ranks the round is one of `default_job()`, which you rejoin after an OrderError. With
    `wait=False` the parameters may change only on all ranks together. The compiler's graph breaks
    at the call, and a CUDA graph is refused.

    **Stages.** Each finds its own norm, and one more round combines those in float64, or three if a
    stage has DTensors. A stage of DTensors counts once, however many of its ranks are in `group`.
    Under DDP, give each replica of the pipeline its own group. If a stage fails, the others get an
    ArgumentError that quotes it.
    """
    if group is not None:
        staged = _clip_stage_untraced if torch.compiler.is_compiling() else _clip_stage
        return staged(parameters, max_norm, norm_type, error_if_nonfinite, group)
    listed = _listed(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn(
            "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=2
        )
    if not torch.compiler.is_compiling():
        return _clip(listed, max_norm, norm_type, error_if_nonfinite, foreach, wait=wait)
    _refuse_hidden_shards(listed)
    norm = clip_traced(listed, max_norm, norm_type, error_if_nonfinite)
    if norm is None:
        return _clip_untraced(listed, max_norm, norm_type, error_if_nonfinite, foreach, wait=wait)
    return norm


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _clip_stage(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    group: "dist.ProcessGroup | DeviceMesh | gradcoord.Group",
) -> Tensor:
    with Stages(group) as stages:
        return _clip(_listed(parameters), max_norm, norm_type, error_if_nonfinite, None, stages)


def _clip(
    listed: list[Tensor],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
    stages: Stages | None = None,
    *,
    wait: bool = True,
) -> Tensor:
    with torch.no_grad():
        _refuse_hidden_shards(listed)
        is_plain = PLAIN.issuperset(map(type, listed))
        if not is_plain and (survey := survey_of(listed)).meshes:
            return clip_over_meshes(
                listed, survey, max_norm, norm_type, error_if_nonfinite, stages, wait
            )
        request = Request(float(max_norm), float(norm_type), error_if_nonfinite)
        if is_plain and stages is None:
            gradients = [grad for each in listed if (grad := each.grad) is not None]
            if (norm := clip_in_place(gradients, request)) is not None:
                return norm
        by_place = {i: each for i, each in once_each(listed).items() if not is_dtensor(each)}
        plain = Plain(by_place, request)
        return plain.clip(foreach) if stages is None else plain.clip_with(stages)


_clip_untraced = not_compiled(_clip)
_clip_stage_untraced = not_compiled(_clip_stage)


def _refuse_hidden_shards(listed: list[Tensor]) -> None:
    is_alone = not dist.is_initialized() or dist.get_world_size() == 1
    if not is_alone and (engine := unsupported_engine(listed)):
        raise gradcoord.ArgumentError(
            f"clip_grad_norm_ does not support the parameters of {engine}, whose gradients on one "
            f"rank may be only a part of the whole. {_REMEDIES[engine]}"
        )
