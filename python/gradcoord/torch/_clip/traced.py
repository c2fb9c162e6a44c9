"""The clip of plain tensors as one operator, which `torch.compile` keeps whole in its graph."""

import torch
from torch import Tensor

from gradcoord.torch._clip.in_place import clip_in_place
from gradcoord.torch._clip.plain import Plain
from gradcoord.torch._clip.scaling import Request, fixed_dtype

_NAME = "gradcoord::clip_gradients_"

torch.library.define(
    _NAME,
    "(Tensor(a!)[] gradients, float max_norm, float norm_type, bool error_if_nonfinite) -> Tensor",
)


def clip_traced(
    listed: list[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor | None:
    """While the compiler traces. None unless the gradients are plain."""
    # The compiler tells tensors apart by identity, and checks that a later call's are as distinct.
    gradients = [each.grad for each in dict.fromkeys(listed) if each.grad is not None]
    for each in listed + gradients:
        if type(each) not in (Tensor, torch.nn.Parameter) or each.layout != torch.strided:
            return None
    if not gradients:
        return torch.tensor(0.0)
    with torch.no_grad():
        norm: Tensor = torch.ops.gradcoord.clip_gradients_(
            gradients, float(max_norm), float(norm_type), error_if_nonfinite
        )
    return norm


def _clip(gradients: list[Tensor], max_norm: float, order: float, strict: bool) -> Tensor:
    request = Request(max_norm, order, strict)
    norm = clip_in_place(gradients, request)
    if norm is None:
        holders = [each.detach() for each in gradients]
        for holder, gradient in zip(holders, gradients, strict=True):
            holder.grad = gradient
        norm = Plain(dict(enumerate(holders)), request).clip(None)
    return norm.to(fixed_dtype({each.dtype for each in gradients}))


def _describe(gradients: list[Tensor], *_: object) -> Tensor:
    return gradients[0].new_empty((), dtype=fixed_dtype({each.dtype for each in gradients}))


torch.library.impl(_NAME, "default", _clip)
torch.library.register_fake(_NAME, _describe)
