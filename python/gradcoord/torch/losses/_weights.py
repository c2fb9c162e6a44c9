"""Masks and sample weights, which every objective takes."""

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import check_mask, check_real, refuse_any
from gradcoord.torch.losses._terms import Terms


def valid_positions(valid: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor:
    if valid is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    return _spread("valid", check_mask("valid", valid, device), shape)


def refuse_bad_weights(name: str, weights: Tensor) -> None:
    refuse_any(name, weights, ~(weights.isfinite() & (weights >= 0)), "finite and not negative")


def valid_sample_weights(weights: Tensor | None, valid: Tensor) -> Tensor | None:
    """One weight for each position: 0 where it is not valid, whatever was there."""
    if weights is None:
        return None
    check_real("sample_weights", weights, valid.device)
    weights = masked(_spread("sample_weights", weights, valid.shape), valid)
    refuse_bad_weights("sample_weights", weights)
    return weights


def masked(tensor: Tensor, valid: Tensor) -> Tensor:
    """Zeros where `valid`, which covers the leading dimensions, is false.

    Inputs are masked, not only results: backward would multiply a NaN by zero, and keep it.
    """
    valid = valid.reshape(valid.shape + (1,) * (tensor.ndim - valid.ndim))
    return torch.where(valid, tensor, tensor.new_zeros(()))


def weighted_terms(
    values: Tensor, normalizers: Tensor | None, valid: Tensor, weights: Tensor | None
) -> Terms:
    values = masked(values, valid)
    normalizers = valid.to(values.dtype) if normalizers is None else masked(normalizers, valid)
    if weights is not None:
        values, normalizers = values * weights, normalizers * weights
    return Terms(values, normalizers, valid)


def _spread(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    # Aligned at the left, unlike broadcasting: a list with one entry a sample means just that.
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(
            f"`{name}` has shape {list(tensor.shape)}; expected {list(shape)}, or its leading "
            "dimensions"
        )
    return tensor.reshape(tensor.shape + (1,) * (len(shape) - tensor.ndim)).expand(shape)
