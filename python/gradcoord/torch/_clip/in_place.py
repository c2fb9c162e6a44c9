"""The usual clip of plain tensors: the kernels read and scale them where they are."""

import math

import torch
from torch import Tensor

import gradcoord
from gradcoord import _alone, _arrays, _native
from gradcoord.torch._clip.scaling import (
    PLAIN,
    Request,
    as_tensor,
    conclude,
    fixed_dtype,
    settings_for,
)
from gradcoord.torch._internals.groups import is_capturing
from gradcoord.torch._ranks.waits import is_watching, refuse_cut_short
from gradcoord.torch._scalars import Scalars


def clip_in_place(gradients: list[Tensor], request: Request) -> Tensor | None:
    """Returns the norm; or None, with nothing changed, unless they are real, dense and apart.

    It looks at no tensor from Python, as that would take most of the time.
    """
    takes_limit = request.limit is not None or request.max_norm == math.inf
    if not gradients or request.order != 2 or not takes_limit:
        return None
    try:
        names = _alone.positions(len(gradients))
        bound = _native.torch_gradients(names, gradients, True)
        if bound is None:
            if not PLAIN.issuperset(map(type, gradients)):
                return None
            bound = _arrays.bind_in_place(names, gradients, _native.Use.write, None)
        dtypes = {gradients[place].dtype for place in bound.samples()}
        if request.may_refuse_finite(dtypes):
            return None
        step, device, given = _alone.lone_step(), gradients[0].device, settings_for(request.limit)
        if _may_queue(gradients[0], request):
            scalars = Scalars(device)
            if step.clip_async(bound, given, scalars.words):
                torch.autograd.graph.increment_version(gradients)
                return scalars.norm.to(fixed_dtype(dtypes))
        if is_capturing():
            return None
        result = gradcoord.StepResult(*step.clip(bound, given))
    except gradcoord.ArgumentError as error:
        # A failed read pass names rank 0. After a failed write pass, some may be scaled.
        if " failed on cuda:" in str(error) and not error.ranks:
            raise
        return None
    if result.finite and result.factor != 1:
        torch.autograd.graph.increment_version(gradients)
    norm = as_tensor(conclude(gradients, request, result, written=True), dtypes, device)
    refuse_cut_short()
    return norm


def _may_queue(gradient: Tensor, request: Request) -> bool:
    """A guard must learn whether the sums before the clip were aborted, which takes a wait."""
    must_wait = request.error_if_nonfinite or (is_watching() and not is_capturing())
    return Scalars.is_queued(gradient.device) and not must_wait
