"""Masks and sample weights, which every objective takes."""

from collections.abc import Callable
from typing import TypedDict

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import MASK, REAL, Kind, check_tensor, refuse_any
from gradcoord.torch.losses._terms import Terms


class Weighting(TypedDict, total=False):
    """The keywords of every objective. Both have the terms' shape, or its leading dimensions."""

    sample_weights: Tensor | None
    valid: Tensor | None


class Positions:
    """Which of a batch's terms are valid, and how much each weighs.

    `counted` has the terms' shape. Where it is false, a term is not valid whatever `valid` says.
    """

    def __init__(
        self, counted: Tensor, /, sample_weights: Tensor | None = None, valid: Tensor | None = None
    ) -> None:
        self.valid = counted
        if valid is not None:
            self.valid = counted & checked_valid(valid, counted)
        self.weights: Tensor | None = None  # 0 where it is not valid, whatever was there.
        if sample_weights is not None:
            weights = _spread("sample_weights", sample_weights, REAL, counted)
            self.weights = checked_weights("sample_weights", masked(weights, self.valid))

    def terms(
        self,
        values_at: Callable[[Tensor], Tensor],
        normalizers: Tensor | None = None,
        has_share: Tensor | None = None,
    ) -> Terms:
        """`values_at(read)` gives all the values, but must read inputs only where `read` is true.

        A term with no weight, or no share of any class, is counted and not read.
        """
        valid = self.valid
        read = valid if has_share is None else valid & has_share
        if self.weights is not None:
            weighs = self.weights != 0
            if self.weights.requires_grad:  # Its derivative is the value, also at 0.
                with torch.no_grad():
                    weighs = weighs | values_at(read).isfinite()
            read = read & weighs
        values = masked(values_at(read), read)
        normalizers = valid.to(values.dtype) if normalizers is None else masked(normalizers, valid)
        if self.weights is not None:
            values, normalizers = values * self.weights, normalizers * self.weights
        return Terms(values, normalizers, valid)


def checked_valid(valid: Tensor, like: Tensor) -> Tensor:
    return _spread("valid", valid, MASK, like).bool()


def checked_weights(name: str, weights: Tensor) -> Tensor:
    refuse_any(name, weights, ~(weights.isfinite() & (weights >= 0)), "finite and not negative")
    return weights


def masked(tensor: Tensor, valid: Tensor) -> Tensor:
    """Zeros where `valid`, which covers the leading dimensions, is false.

    Inputs are masked, not only results: backward would multiply a NaN by zero, and keep it.
    """
    valid = valid.reshape(valid.shape + (1,) * (tensor.ndim - valid.ndim))
    return torch.where(valid, tensor, tensor.new_zeros(()))


def _spread(name: str, tensor: Tensor, kind: Kind, like: Tensor) -> Tensor:
    check_tensor(name, tensor, kind, like.device)
    shape = like.shape
    # Aligned at the left, unlike broadcasting: a list with one entry a sample means just that.
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(
            f"`{name}` has shape {list(tensor.shape)}; expected {list(shape)}, or its leading "
            "dimensions"
        )
    return tensor.reshape(tensor.shape + (1,) * (len(shape) - tensor.ndim)).expand(shape)
