"""`clip_grad_norm_` for plain tensors: by the kernels if they can, and otherwise by torch."""

import contextlib
import math

import torch
from torch import Tensor

import gradcoord
from gradcoord import _arrays
from gradcoord.torch._clip import norms
from gradcoord.torch._clip.in_place import clip_in_place
from gradcoord.torch._clip.scaling import (
    PLAIN,
    Request,
    as_real,
    as_tensor,
    conclude,
    is_readable,
    readable,
    refuse_freed,
)
from gradcoord.torch._clip.stages import Stages
from gradcoord.torch._internals.groups import is_capturing
from gradcoord.torch._ranks.guards import complete_collectives
from gradcoord.torch._ranks.waits import is_watching, refuse_cut_short


class Plain:
    """One call's gradients. `parameters` has each parameter once, by its place in the list."""

    def __init__(self, parameters: dict[int, Tensor], request: Request) -> None:
        self._parameters = parameters
        self._request = request
        self._gradients = [grad for each in parameters.values() if (grad := each.grad) is not None]
        self._dtypes = {gradient.dtype for gradient in self._gradients}
        self._is_complex = any(dtype.is_complex for dtype in self._dtypes)

    def clip(self, foreach: bool | None) -> Tensor:
        request = self._request
        if self._is_complex and PLAIN.issuperset(map(type, self._gradients)):
            self._refuse_freed()
            gradients = [as_real(each) for each in self._gradients]
        else:
            gradients = self._gradients
        if (norm := clip_in_place(gradients, request)) is not None:
            return norm
        result = self._measure() if request.order == 2 else None
        if result is None:
            return self._clip_by_torch(foreach)
        norm = self._as_tensor(conclude(self._gradients, request, result), self._dtypes)
        refuse_cut_short()
        return norm

    def clip_with(self, stages: Stages) -> Tensor:
        request, order = self._request, self._request.order
        result = self._measure() if order in (2, math.inf) else None
        own = norms.from_step(result, order, self._is_complex) or self._norm_by_torch()
        refuse_cut_short()
        total, dtypes = stages.total(request, own, self._dtypes)
        return self._as_tensor(conclude(self._gradients, request, total), dtypes)

    def _measure(self) -> gradcoord.StepResult | None:
        """None if the kernels cannot read the gradients."""
        gradients, limit = self._gradients, self._request.limit
        if not gradients or not PLAIN.issuperset(map(type, gradients)) or is_capturing():
            return None
        # The kernels check each tensor far faster than a loop here would.
        with contextlib.suppress(gradcoord.ArgumentError):
            return gradcoord.clip(gradients, limit, write=False)
        self._refuse_freed()
        if not all(map(is_readable, gradients)):
            return None
        return gradcoord.clip([readable(each) for each in gradients], limit, write=False)

    def _clip_by_torch(self, foreach: bool | None) -> Tensor:
        self._refuse_freed()
        request, gradients = self._request, self._gradients
        kinds = set(map(type, gradients))
        can_look = kinds and all(map(_arrays.has_memory, kinds)) and not gradients[0].is_meta
        can_look = can_look and not is_capturing()
        torch_checks = request.error_if_nonfinite and not can_look
        norm = torch.nn.utils.get_total_norm(gradients, request.order, torch_checks, foreach)
        # Those are also what torch's sum gives when it underflows or overflows.
        is_suspect = can_look and norm.item() in (0, math.inf)
        if is_suspect and 0 < (wide := self._norm_by_torch()).scale < math.inf and wide.value > 0:
            norm = self._as_tensor(conclude(gradients, request, wide), self._dtypes)
        else:
            if can_look:
                request.check(norm)
            parameters = list(self._parameters.values())
            torch.nn.utils.clip_grads_with_norm_(parameters, request.max_norm, norm, foreach)
        if is_watching():
            complete_collectives()
        return norm

    def _norm_by_torch(self) -> norms.Norm:
        self._refuse_freed()
        order = self._request.order
        each = norms.by_torch(dict(enumerate(self._gradients)), order)
        return norms.combine(each.values(), order)

    def _refuse_freed(self) -> None:
        if not _arrays.all_fit(self._gradients):
            for place, parameter in self._parameters.items():
                if parameter.grad is not None:
                    refuse_freed(f"parameters[{place}]", parameter.grad)

    def _as_tensor(self, norm: float, dtypes: set[torch.dtype]) -> Tensor:
        first = next(iter(self._gradients or self._parameters.values()), None)
        return as_tensor(norm, dtypes, None if first is None else first.device)
