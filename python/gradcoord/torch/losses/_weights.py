"""Masks and sample weights, which every objective takes."""

import math
from collections.abc import Callable
from typing import TypedDict

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import MASK, REAL, Kind, check_tensor, refuse_any
from gradcoord.torch.losses._masks import masked
from gradcoord.torch.losses._terms import Terms, brief_terms


class Weighting(TypedDict, total=False):
    """The keywords of every objective. Both have the terms' shape, or its leading dimensions."""

    sample_weights: Tensor | None
    valid: Tensor | None


class Positions:
    """Which of a batch's terms are valid, and how much each weighs.

    Each has size 1 in the dimensions along which it was not given, and is None if it was not given
    at all. Where `counted` is false, a term is not valid whatever `valid` says.
    """

    def __init__(
        self,
        shape: torch.Size,
        device: torch.device,
        counted: Tensor | None = None,
        /,
        sample_weights: Tensor | None = None,
        valid: Tensor | None = None,
    ) -> None:
        self.valid = counted
        if valid is not None:
            self.valid = _both(counted, checked_valid(valid, shape, device))
        self.weights: Tensor | None = None  # 0 where it is not valid, whatever was there.
        if sample_weights is not None:
            weights = _aligned("sample_weights", sample_weights, REAL, shape, device)
            weights = weights.clone() if self.valid is None else masked(weights, self.valid)
            self.weights = checked_weights("sample_weights", weights)

    def terms(
        self,
        values_at: Callable[[Tensor | None], Tensor],
        normalizers: Tensor | None = None,
        has_share: Tensor | None = None,
    ) -> Terms:
        """`values_at(read)` gives the values. Where `read` is false they and the gradients are 0.

        A term with no weight, or no share of any class, is counted and not read.
        """
        valid, weights = self.valid, self.weights
        read = _both(valid, has_share)
        if weights is not None:
            weighs = weights.bool()
            if weights.requires_grad:  # Its derivative is the value, also at 0.
                with torch.no_grad():
                    weighs = weighs | values_at(read).isfinite()
            read = _both(read, weighs)
        values = values_at(read)
        if normalizers is not None and valid is not None:
            normalizers = masked(normalizers, valid)
        if weights is not None:
            values = values * weights
            normalizers = weights.to(values.dtype) if normalizers is None else normalizers * weights
        return brief_terms(values, normalizers, valid)


def checked_valid(valid: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    return _aligned("valid", valid, MASK, shape, device).to(torch.bool, copy=True)


def checked_weights(name: str, weights: Tensor) -> Tensor:
    """This waits for the device."""
    if weights.numel() > 0:
        least, most = weights.detach().aminmax()
        if not (least >= 0) & (most < math.inf):
            wrong = ~(weights.isfinite() & (weights >= 0))
            refuse_any(name, weights, wrong, "finite and not negative")
    return weights


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first & second


def _aligned(
    name: str, tensor: Tensor, kind: Kind, shape: torch.Size, device: torch.device
) -> Tensor:
    check_tensor(name, tensor, kind, device)
    # Aligned at the left, unlike broadcasting: a list with one entry a sample means just that.
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(
            f"`{name}` has shape {list(tensor.shape)}; expected {list(shape)}, or its leading "
            "dimensions"
        )
    return tensor.reshape(tensor.shape + (1,) * (len(shape) - tensor.ndim))
