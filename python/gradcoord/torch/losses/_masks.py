"""Keeps what a position holds out of a loss and its gradients, even if that is NaN.

Masking a result is not enough: backward would multiply a NaN by zero, and keep it. Masking the
input is enough, but copies it in forward and its gradient in backward, which can cost more than the
loss. So in ordinary autograd the result and the gradient are zeroed where they lie.

A mask covers a tensor's leading dimensions, and may have size 1 in any of them.
"""

from typing import Any

import torch
from torch import Tensor

from gradcoord.torch._internals.autograd import is_ordinary, promise_like_torchs


def masked(tensor: Tensor, kept: Tensor) -> Tensor:
    """A copy with zeros where `kept` is false."""
    return torch.where(_aligned(kept, tensor), tensor, tensor.new_zeros(()))


def shielded(tensor: Tensor, read: Tensor | None) -> Tensor:
    """An input that gets no gradient where `read` is false. Its values there may stay.

    It must go to an operation whose backward makes a new gradient, since that is overwritten.
    """
    if read is None:
        return tensor
    if not is_ordinary():
        return masked(tensor, read)
    return _Shield.apply(tensor, _aligned(~read, tensor)) if tensor.requires_grad else tensor


def cleared(result: Tensor, kept: Tensor | None) -> Tensor:
    """Zeroes a new result where `kept` is false. No gradient may get from there to an input."""
    if kept is None:
        return result
    if not is_ordinary():
        return masked(result, kept)
    zeroed: Tensor = _Clear.apply(result, _aligned(~kept, result))
    return zeroed


def _aligned(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (tensor.ndim - mask.ndim))


class _Shield(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dropped: Tensor) -> Tensor:  # noqa: ANN401
        promise_like_torchs(ctx)
        ctx.save_for_backward(dropped)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:  # noqa: ANN401
        if gradient is None:
            return None, None
        fill = gradient.masked_fill if torch.is_grad_enabled() else gradient.masked_fill_
        return fill(ctx.saved_tensors[0], 0), None


class _Clear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, dropped: Tensor) -> Tensor:  # noqa: ANN401
        promise_like_torchs(ctx)
        ctx.save_for_backward(dropped)
        ctx.mark_dirty(result)
        return result.masked_fill_(dropped, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:  # noqa: ANN401
        if gradient is not None and torch.is_grad_enabled():  # For a second derivative.
            gradient = gradient.masked_fill(ctx.saved_tensors[0], 0)
        return gradient, None
