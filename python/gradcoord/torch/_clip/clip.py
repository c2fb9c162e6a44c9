"""A drop-in for `torch.nn.utils.clip_grad_norm_`."""

import contextlib
import types
import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import gradcoord
from gradcoord.torch._clip.meshes import clip_over_meshes, counts
from gradcoord.torch._clip.plain import Plain
from gradcoord.torch._clip.scaling import PLAIN, Request
from gradcoord.torch._clip.stages import Stages
from gradcoord.torch._internals.engines import unsupported_engine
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
) -> Tensor:
    """Clips the gradients of `parameters` in place, and returns their norm before clipping.

    Arguments, warnings and errors are those of `torch.nn.utils.clip_grad_norm_`. The 2-norm of CPU
    and GPU gradients is exact and does not overflow: if it is too large for their type, it is
    returned in a wider one. A parameter that is listed twice counts once.

    With plain tensors this involves no other rank. With DTensors, every rank of their meshes must
    call it with the same parameters in the same order, with or without gradients; the meshes may
    differ, and plain tensors among them count as replicated.

    The members of `group` hold different parameters, as pipeline stages do. All call this, with or
    without gradients, and all get the norm over all of them and clip by it. A DeviceMesh must have
    one dimension.
    """
    with torch.no_grad(), contextlib.nullcontext() if group is None else Stages(group) as stages:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not listed and isinstance(parameters, types.GeneratorType) and group is None:
            warnings.warn(
                "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=2
            )
        _refuse_hidden_shards(listed)
        by_place = _once_each(listed)
        if not PLAIN.issuperset(map(type, listed)):
            if any(is_dtensor(each) and counts(each) for each in listed):
                return clip_over_meshes(by_place, max_norm, norm_type, error_if_nonfinite, stages)
            # Any DTensors are frozen, or on meshes that this rank is not in.
            by_place = {place: each for place, each in by_place.items() if not is_dtensor(each)}
        plain = Plain(by_place, Request(float(max_norm), float(norm_type), error_if_nonfinite))
        return plain.clip(foreach) if stages is None else plain.clip_with(stages)


def _refuse_hidden_shards(listed: list[Tensor]) -> None:
    is_alone = not dist.is_initialized() or dist.get_world_size() == 1
    if not is_alone and (engine := unsupported_engine(listed)):
        raise gradcoord.ArgumentError(
            f"clip_grad_norm_ does not support the parameters of {engine}, whose gradients on one "
            f"rank may be only a part of the whole. {_REMEDIES[engine]}"
        )


def _once_each(listed: list[Tensor]) -> dict[int, Tensor]:
    """Each parameter by its first place."""
    if len(set(map(id, listed))) == len(listed):
        return dict(enumerate(listed))
    first: dict[int, int] = {}
    return {i: each for i, each in enumerate(listed) if first.setdefault(id(each), i) == i}
