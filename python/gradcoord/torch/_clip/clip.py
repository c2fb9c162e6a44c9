"""A drop-in for `torch.nn.utils.clip_grad_norm_`."""

import types
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

import gradcoord
from gradcoord.torch._clip.meshes import clip_over_meshes, counts
from gradcoord.torch._clip.scaling import PLAIN, Request, as_tensor, conclude, is_readable, readable
from gradcoord.torch._internals.groups import is_capturing
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._ranks.guards import complete_collectives
from gradcoord.torch._ranks.waits import is_watching, refuse_cut_short


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips the gradients of `parameters` in place, and returns their norm before clipping.

    Arguments, warnings and errors are those of `torch.nn.utils.clip_grad_norm_`. The 2-norm of CPU
    and GPU gradients is exact and does not overflow: if it is too large for their type, it is
    returned in a wider one.

    With plain tensors this involves no other rank. With DTensors, every rank of their meshes must
    call it with the same parameters in the same order, with or without gradients; the meshes may
    differ, and plain tensors among them count as replicated. For a norm across pipeline stages or
    hand-placed experts, use a `Stepper`.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn(
            "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=2
        )
    with torch.no_grad():
        if not PLAIN.issuperset(map(type, listed)):
            if any(is_dtensor(each) and counts(each) for each in listed):
                return clip_over_meshes(listed, max_norm, norm_type, error_if_nonfinite)
            # Any DTensors are frozen, or on meshes that this rank is not in.
            listed = [each for each in listed if not is_dtensor(each)]
        gradients = [gradient for each in listed if (gradient := each.grad) is not None]
        request = Request(float(max_norm), float(norm_type), error_if_nonfinite)
        if gradients and request.order == 2 and PLAIN.issuperset(map(type, gradients)):
            norm = _clip_exactly(gradients, request)
            if norm is not None:
                refuse_cut_short()
                return norm
        norm = torch.nn.utils.get_total_norm(gradients, norm_type, error_if_nonfinite, foreach)
        torch.nn.utils.clip_grads_with_norm_(listed, max_norm, norm, foreach)
        if is_watching():
            complete_collectives()
        return norm


def _clip_exactly(gradients: list[Tensor], request: Request) -> Tensor | None:
    """Returns None, having changed nothing, if the kernels cannot read these gradients."""
    if is_capturing():
        return None
    dtypes = {gradient.dtype for gradient in gradients}
    written = request.lets_kernels_write(dtypes)
    try:
        # The kernels check each tensor far faster than a loop here would.
        result = gradcoord.clip(gradients, request.limit, write=written)
    except gradcoord.ArgumentError as error:
        # A failed read pass names rank 0. After a failed write pass, some may be scaled already.
        if " failed on cuda:" in str(error) and not error.ranks:
            raise
        if not all(map(is_readable, gradients)):
            return None
        written = False
        result = gradcoord.clip([readable(each) for each in gradients], request.limit, write=False)
    return as_tensor(conclude(gradients, request, result, written), dtypes, gradients[0].device)
