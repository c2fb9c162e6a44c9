"""Checks of the losses' arguments. A failure is the caller's alone: no round is involved."""

import operator
from typing import SupportsIndex

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch._internals.tensors import is_dtensor


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Returns `value` if it is a dense tensor of this rank's own, on `device`."""
    if not isinstance(value, Tensor):
        raise ArgumentError(f"`{name}` is a {type(value).__name__}; it must be a tensor")
    if is_dtensor(value):
        raise ArgumentError(
            f"`{name}` is a DTensor; pass `{name}.to_local()` if it is split by rows or "
            f"replicated, and `{name}.full_tensor()` otherwise"
        )
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentError(f"`{name}` is sparse or nested; it must be a dense tensor")
    if device is not None and value.device != device:
        raise ArgumentError(f"`{name}` is on {value.device}; expected {device}")
    return value


def check_floats(name: str, value: object, device: torch.device | None = None) -> Tensor:
    tensor = check_tensor(name, value, device)
    if not tensor.is_floating_point():
        raise ArgumentError(f"`{name}` is {tensor.dtype}; it must be floating point")
    return tensor


def check_hidden(hidden: Tensor) -> Tensor:
    if check_floats("hidden", hidden).ndim < 2:
        raise ArgumentError(
            f"`hidden` has shape {list(hidden.shape)}; expected [tokens, width] or "
            "[rows, tokens, width]"
        )
    return hidden


def check_real(name: str, value: object, device: torch.device) -> Tensor:
    tensor = check_tensor(name, value, device)
    if tensor.is_complex():
        raise ArgumentError(f"`{name}` is {tensor.dtype}; it must be real")
    return tensor


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise ArgumentError(f"`{name}` has shape {list(tensor.shape)}; expected {list(shape)}")
    return tensor


def check_mask(name: str, value: object, device: torch.device) -> Tensor:
    """Returns a mask as booleans. Tokenizers give theirs as integers."""
    mask = check_tensor(name, value, device)
    if mask.dtype == torch.bool:
        return mask
    if not is_integer(mask):
        # It could as well be weights, or an additive mask in which 0 means visible.
        raise ArgumentError(f"`{name}` is {mask.dtype}; it must be boolean or integer")
    return mask != 0


def check_number(name: str, value: float | Tensor) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ArgumentError(f"`{name}` is {value!r}; it must be one number") from None


def check_integer(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"`{name}` is {value!r}; it must be an integer") from None


def refuse_any(name: str, tensor: Tensor, wrong: Tensor, rule: str) -> None:
    """Raises for the first element that is `wrong`. This waits for the device."""
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        place = f"{name}{index}" if index else name
        raise ArgumentError(f"`{place}` is {tensor[tuple(index)].item()}; it must be {rule}")


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    wide = any(isinstance(tensor, Tensor) and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32
